// The packets' use of the connection table: following an entry, and making one.
#pragma once

#include "decision.h"
#include "flood.h"

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, struct bucket);
} flows4 SEC(".maps");

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, struct bucket6);
} flows6 SEC(".maps");

// By family. Set at load, since a program keeps its two tables for life.
const volatile u32 bucket_masks[2];

// Where a flow is in the connection table, or may be put.
struct flow_place {
	u64 hash;
	struct bucket *first;
	struct bucket *second; // looked up only if the flow is not in the first
	struct flow_entry *entry;
	u64 detail;
};

INLINE struct bucket *bucket_at(bool ipv6, u32 index)
{
	return ipv6 ? bpf_map_lookup_elem(&flows6, &index) : bpf_map_lookup_elem(&flows4, &index);
}

INLINE struct flow_place locate_flow(const struct flow *flow)
{
	struct flow_place at = {.hash = flow_hash(flow, &state.secret)};
	u32 mask = flow->ipv6 ? bucket_masks[1] : bucket_masks[0];

	at.first = bucket_at(flow->ipv6, first_bucket(at.hash, mask));
	if (unlikely(!at.first))
		return at;
	at.entry = bucket_find(at.first, flow, at.hash, &state.secret, &at.detail);
	if (likely(at.entry))
		return at;
	at.second = bucket_at(flow->ipv6, second_bucket(at.hash, mask));
	if (at.second)
		at.entry = bucket_find(at.second, flow, at.hash, &state.secret, &at.detail);
	return at;
}

INLINE const u16 *timeouts_of(const struct flow *flow)
{
	return state.settings.timeouts.ticks[flow->protocol == PROTOCOL_UDP];
}

INLINE bool member_keeps(u64 detail, u32 service)
{
	return member_at(entry_member(detail))->keeps_flows_of == service;
}

// Only the client's half of a connection passes here. After its FIN it may go on acknowledging
// a download, so a closing flow is refreshed like any other. A reset may be forged, so it only
// demotes the entry until the next packet.
INLINE u32 state_after(u32 before, u8 protocol, u8 tcp_flags)
{
	if (protocol == PROTOCOL_UDP)
		return FLOW_DATAGRAMS;
	if (unlikely(tcp_flags & TCP_RST))
		return FLOW_FRESH;
	if (unlikely(tcp_flags & TCP_FIN || before == FLOW_CLOSING))
		return FLOW_CLOSING;
	return FLOW_ESTABLISHED;
}

// Returns the member of the flow's entry, and keeps the entry alive; or zero if none may be
// followed.
INLINE u32 follow_flow(u32 service, const struct flow *flow, u8 tcp_flags, bool last_try,
                       struct counters *count)
{
	struct flow_place at = locate_flow(flow);
	u32 now = clock_now();

	if (!at.entry || entry_expired(at.detail, timeouts_of(flow), now))
		return 0;
	if (!member_keeps(at.detail, service)) {
		count->events[EVENT_FLOW_MOVED] += last_try;
		return 0;
	}
	u32 before = entry_state(at.detail), member = entry_member(at.detail);
	u64 detail = entry_detail(flow->ports, member,
	                          state_after(before, flow->protocol, tcp_flags), now);

	if (before == FLOW_FRESH && tcp_flags == TCP_ACK)
		count->flood_score -= FLOOD_EVICTION + 1;
	if (detail != at.detail)
		WRITE_ONCE(at.entry->detail, detail);
	return member;
}

// Returns the detail of the flow's entry if that is in its first bucket, as nearly all are.
INLINE u64 glance_at_flow(const struct flow *flow)
{
	u64 hash = flow_hash(flow, &state.secret), detail = 0;
	struct bucket *bucket = bucket_at(flow->ipv6, first_bucket(hash, bucket_masks[flow->ipv6]));

	if (likely(bucket))
		bucket_find(bucket, flow, hash, &state.secret, &detail);
	return detail;
}

// An entry is stamped only for a packet that has matched a frontend of its member's service, and
// got past that service's lists. So a fresh stamp vouches for the packets that follow, and they
// leave the cache line clean. When a change may have made such stamps wrong, the daemon marks the
// present one as distrusted.
INLINE bool is_vouched_for(u64 detail, u8 protocol)
{
	u32 now = clock_now(), slack = state.settings.stamp_slack;
	u32 steady = FLOW_ESTABLISHED | (protocol & 1); // UDP's number is odd, and TCP's even
	u64 news = detail >> STATE_SHIFT ^ steady ^ now << 2;

	return likely(!(news & ~(slack << 2))) &&
	       likely((now | slack) + 1 != state.settings.distrusted_stamp);
}

// The same for a packet that is about a flow but not part of it. It changes nothing.
INLINE u32 peek_flow(u32 service, const struct flow *flow)
{
	struct flow_place at = locate_flow(flow);

	if (at.entry && !entry_expired(at.detail, timeouts_of(flow), clock_now()) &&
	    member_keeps(at.detail, service))
		return entry_member(at.detail);
	return 0;
}

INLINE u32 recall_in_family(const struct decision *decision, bool ipv6, struct counters *count)
{
	struct flow flow = decision->flow;

	flow.ipv6 = ipv6;
	return decision->icmp_error
	               ? peek_flow(decision->service, &flow)
		       : follow_flow(decision->service, &flow, decision->tcp_flags, true, count);
}

OUTLINE u32 recall_member(const struct decision *decision)
{
	struct counters *count = own_counters();

	if (!decision || !count)
		return 0;
	// With a constant family, the verifier sees each table used with its own size of bucket.
	return decision->flow.ipv6 ? recall_in_family(decision, true, count)
	                           : recall_in_family(decision, false, count);
}

// Returns the victim, as flow_insert() does. A stateless service only corrects what entries it has.
INLINE u32 store_in_family(const struct decision *decision, bool ipv6)
{
	struct flow flow = decision->flow;

	flow.ipv6 = ipv6;
	struct flow_place at = locate_flow(&flow);
	u32 now = clock_now();
	u64 detail = entry_detail(flow.ports, decision->member, FLOW_FRESH, now);

	if (at.entry) {
		WRITE_ONCE(at.entry->sealed, flow_sealed(&flow, at.hash, detail, &state.secret));
		WRITE_ONCE(at.entry->detail, detail);
		return VICTIM_FREE;
	}
	if (!at.first || !at.second || decision->features & FEATURE_NO_INSERT)
		return VICTIM_FREE;
	return flow_insert(at.first, at.second, &flow, at.hash, detail, &state.secret,
	                   timeouts_of(&flow), now);
}

OUTLINE u32 store_member(const struct decision *decision)
{
	if (!decision)
		return VICTIM_FREE;
	return decision->flow.ipv6 ? store_in_family(decision, true)
	                           : store_in_family(decision, false);
}
