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

// Returns the member of a flow's entry, and keeps the entry alive; or zero if it may not be
// followed.
INLINE u32 follow_entry(struct flow_entry *entry, u64 detail, u32 service, const struct flow *flow,
                        u8 tcp_flags, bool only_if_no_news, struct counters *count)
{
	u32 now = clock_now(), tick = now << (STAMP_SHIFT - STATE_SHIFT);
	u32 mark = detail >> STATE_SHIFT;
	u32 steady = FLOW_ESTABLISHED | (flow->protocol & 1); // UDP's number is odd, and TCP's even
	// Most packets have no news, and leave the cache line clean for CPUs to share.
	u32 news = (mark ^ (steady | tick)) | (tcp_flags & (TCP_FIN | TCP_RST));

	if (unlikely(!member_keeps(detail, service)))
		return 0;
	OPAQUE(news);
	if (unlikely(news)) {
		if (only_if_no_news || entry_expired(detail, timeouts_of(flow), now))
			return 0;
		if (unlikely(entry_state(detail) == FLOW_FRESH) && tcp_flags == TCP_ACK)
			count->flood_score -= FLOOD_EVICTION + 1;
		mark ^= state_after(entry_state(detail), flow->protocol, tcp_flags) | tick;
		WRITE_ONCE(entry->detail, detail ^ (u64)mark << STATE_SHIFT);
	}
	return entry_member(detail);
}

// Finds nearly every flow that follow_flow() does, by looking in one place. A service's lists of
// clients are searched only for a packet with news, so about once in a tick for each flow.
INLINE u32 follow_quickly(u32 service, u32 features, const struct flow *flow, u8 tcp_flags,
                          struct counters *count)
{
	u64 hash = flow_hash(flow, &state.secret);
	struct bucket *bucket = bucket_at(flow->ipv6, first_bucket(hash, bucket_masks[flow->ipv6]));

	if (unlikely(!bucket))
		return 0;
	u64 way = likely_way(bucket, flow->ports);
	u64 detail = way_match(bucket, way, flow, hash, &state.secret);

	return unlikely(!detail) ? 0
	                         : follow_entry(&bucket->entries[way], detail, service, flow,
	                                        tcp_flags, features & FEATURE_ACCESS, count);
}

INLINE u32 follow_flow(u32 service, const struct flow *flow, u8 tcp_flags, struct counters *count)
{
	struct flow_place at = locate_flow(flow);

	if (!at.entry)
		return 0;
	u32 member = follow_entry(at.entry, at.detail, service, flow, tcp_flags, false, count);

	if (!member && !entry_expired(at.detail, timeouts_of(flow), clock_now()))
		count->events[EVENT_FLOW_MOVED]++;
	return member;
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
		       : follow_flow(decision->service, &flow, decision->tcp_flags, count);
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
