// What the balancer's pinned maps hold. lbctl/datapath/layout.py mirrors it, and a test compares
// the two. This is a stored format. Fields of `state` and `counters` may be added, moved or
// dropped, since they are carried over by name; any other change needs a new LAYOUT_VERSION.
#pragma once

#include "flow_table.h"

enum limits {
	LAYOUT_VERSION = 1,
	SERVICE_IDS = 1 << 13,
	MEMBER_IDS = 1 << MEMBER_BITS,
	FRONTEND_SLOTS = 1 << 18,
	FRONTEND_PROBES = 16,
	CHUNK_BYTES = 1 << 22,
	CHUNKS = 1 << 10,
	TABLE_ALIGNMENT = 64,
	CAPTURE_ON = 1 << 16,
	CAPTURE_LEASE_TICKS = 3,
	CAPTURE_BYTES = 2048,
};

// Every packet ends in exactly one of these.
enum verdict {
	VERDICT_PASSED,
	VERDICT_FORWARDED,
	VERDICT_FRAGMENTED,
	VERDICT_PING_ANSWERED,
	VERDICT_DROP_MALFORMED,
	VERDICT_DROP_NO_BACKEND,
	VERDICT_DROP_NO_NEXT_HOP,
	VERDICT_DROP_TOO_BIG,
	VERDICT_DROP_FRAGMENT_BEFORE_FIRST,
	VERDICT_DROP_TOO_MANY_HEADERS,
	VERDICT_DROP_NO_HEADROOM,
	VERDICT_SLOTS = 32,
};

// Things that happen on the way to a verdict.
enum event {
	EVENT_FLOW_MISS,
	EVENT_FLOW_MOVED,
	EVENT_FLOW_EVICTED,
	EVENT_UNCONFIRMED_FLOW_EVICTED,
	EVENT_ICMP_ERROR_FORWARDED,
	EVENT_TOO_BIG_SENT,
	EVENT_TOO_BIG_RATE_LIMITED,
	EVENT_FRAGMENTING_FAILED,
	EVENT_CAPTURE_LOST,
	EVENT_FLOW_HIT,
	EVENT_FLOW_TABLE_FULL,
	EVENT_SYN_NOT_REMEMBERED,
	EVENT_SLOTS = 32,
};

// A VIP, protocol and port. Each VIP also has an entry with protocol and port zero.
struct frontend {
	struct address vip;
	u32 selector; // see frontend_selector(); zero in an empty slot
	u32 service;
	u64 reserved;
};

// How a member's packets leave. The first two are all that the common path handles.
enum exit {
	EXIT_NONE, // no next hop
	EXIT_IPV4,
	EXIT_IPV6,
	EXIT_GENERAL,
};

// One backend of one service: a cache line with all that forwarding to it needs. The daemon
// rewrites it under traffic, one aligned word of eight bytes at a time.
struct member {
	struct address address;
	struct address source;
	u16 next_hop_mac[3];
	u16 room; // the longest IP packet that fits once encapsulated
	u16 own_mac[3];
	u16 vlan;
	u32 ifindex; // zero for the balancer's own interface
	u8 exit;
	bool ipv6;
	u16 reserved;
	u16 keeps_flows_of; // `service` while flows may stay, else zero
	u16 service;        // zero in a free record
	u8 protocol;
	bool listed; // false once the backend is out of the configuration
	u16 unused;
};

// A Maglev table's header. `members` member IDs (u32) follow it, then the slots (u16), each an
// index into those IDs. A table is never changed: a new one takes its place.
struct table {
	u64 seed;
	u64 digest; // of all that the table was built from
	u32 slots;
	u32 members;
};

struct chunk {
	u8 bytes[CHUNK_BYTES + TABLE_ALIGNMENT]; // slack: any masked offset can be read from
};

struct traffic {
	u64 packets;
	u64 bytes;
};

// For the daemon alone, which recovers its bookkeeping from here.
struct service_record {
	char name[64];
	struct traffic retired; // of members whose IDs were taken back
};

struct settings {
	u64 frontend_index;            // first slot in the low half, hash mask in the high half
	u64 clock_scale;               // ticks per jiffy, times 2^32
	struct address source_mask[2]; // by family: the bits of the outer source that vary
	struct flow_timeouts timeouts;
	u32 icmp_budget; // per CPU and ICMP window
	u32 capturing; // zero, or CAPTURE_ON and the tick at which the capture ends unless renewed
	u64 handover_cookie;
	u64 ifindex;
};

// Zero matches anything, in all but `verdicts`.
struct capture_filter {
	struct address client;
	struct address client_mask;
	struct address backend;
	u32 verdicts; // a bit for each
	u32 service;
	u32 version; // of the client's address
	u32 one_in;
	u32 bytes;
	u32 unused;
};

// The frame follows, as it arrived.
struct capture_record {
	u64 nanoseconds;
	u32 verdict;
	u32 service;
	u32 member;
	u32 frame_bytes;
};

struct state {
	u64 layout_version;
	struct flow_secret secret;
	struct settings settings;
	struct capture_filter capture;
	u32 tables[SERVICE_IDS];     // where each service's table is, in units of TABLE_ALIGNMENT
	u64 changed_at[SERVICE_IDS]; // CLOCK_MONOTONIC when it was last replaced, or zero
	struct member members[MEMBER_IDS] __attribute__((aligned(64)));
	struct frontend frontends[FRONTEND_SLOTS];
	struct service_record services[SERVICE_IDS];
};

struct service_counters {
	u64 flows;
	u64 drops;
};

// One for each CPU.
struct counters {
	u64 verdicts[VERDICT_SLOTS];
	u64 events[EVENT_SLOTS];
	u64 icmp_window;
	u64 icmp_spent;
	u64 flood_tick;
	s64 flood_score;
	struct service_counters services[SERVICE_IDS] __attribute__((aligned(64)));
	struct traffic members[MEMBER_IDS];
};

// A router's word that one of our encapsulated packets was too big.
struct mtu_report {
	struct address source;
	struct address backend;
	u32 mtu;
	u32 ipv6;
};

// For native/flows.c: one family's connection table as the daemon has mapped it, and a flow in it.
struct flow_view {
	const struct state *state;
	u8 *buckets;
	u32 mask;
	u32 now;
	bool ipv6;
};

struct flow_row {
	struct flow flow;
	u32 member;
	u16 state;
	u16 idle_ticks;
};
