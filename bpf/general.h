// The path for every frame that the common one leaves: parse, classify, act.
#pragma once

#include "candidates.h"
#include "capture.h"
#include "classify.h"
#include "handover.h"
#include "icmp.h"
#include "plain.h"

INLINE bool trim_padding(struct xdp_md *ctx, const struct ip_packet *packet)
{
	u32 end = packet->start + packet->length;

	if (frame_start(ctx) + bounded(end, 1 << 15) == frame_end(ctx) && end < 1 << 15)
		return true;
	int padding = bpf_xdp_get_buff_len(ctx) - end;
	return !padding || !bpf_xdp_adjust_tail(ctx, -padding);
}

// Balancers that are each other's backends, and disagree, would pass a bare packet to and fro.
INLINE bool spend_ttl(struct xdp_md *ctx, const struct ip_packet *packet)
{
	u32 at = packet->start +
	         (packet->ipv6 ? offsetof(struct ipv6, ttl) : offsetof(struct ipv4, ttl));
	u16 words[2]; // in IPv4, the TTL and protocol, and then the checksum

	if (bpf_xdp_load_bytes(ctx, at, words, sizeof(words)))
		return false;
	if (!packet->ipv6)
		words[1] = checksum_after(words[1], words[0], words[0] - 1);
	words[0]--;
	return !bpf_xdp_store_bytes(ctx, at, words, sizeof(words));
}

OUTLINE int act_forward(struct xdp_md *ctx, struct scratch *own)
{
	if (!own)
		return XDP_DROP;
	const struct ip_packet *packet = &own->packet;
	const struct decision *decision = &own->decision;
	const struct member *member = member_at(decision->member);
	bool local = member->exit == EXIT_LOCAL;

	// With second chance, this host's agent is the next program to see the packet.
	if (local && !member->marked)
		return XDP_PASS;
	if (!trim_padding(ctx, packet) ||
	    (decision->features & FEATURE_LOOP_GUARD && !spend_ttl(ctx, packet)))
		return XDP_DROP;
	own->headers.inner = (struct inner){decision->entropy, packet->length,
	                                    packet->traffic_class, packet->ipv6};
	write_headers(&own->headers, decision->member, &own->candidates, true);

	u64 bytes = own->headers.length;
	if (!within(&bytes, ETHERNET_BYTES, MAX_HEADERS_BYTES) ||
	    bpf_xdp_adjust_head(ctx, packet->start - bytes) ||
	    bpf_xdp_store_bytes(ctx, 0, own->headers.bytes, bytes))
		return XDP_DROP;
	return local ? XDP_PASS : member->ifindex ? bpf_redirect(member->ifindex, 0) : XDP_TX;
}

INLINE int act_hand_over(struct xdp_md *ctx, const struct ip_packet *packet,
                         const struct decision *decision)
{
	struct handover header = {.ethernet.type = ETHERTYPE_HANDOVER,
	                          .cookie = state.settings.handover_cookie,
	                          .member = decision->member,
	                          .entropy = decision->entropy};

	if (!trim_padding(ctx, packet) ||
	    bpf_xdp_adjust_head(ctx, packet->start - sizeof(header)) ||
	    bpf_xdp_store_bytes(ctx, 0, &header, sizeof(header)))
		return XDP_DROP;
	return XDP_PASS;
}

// Carries out the verdict, and corrects it if that fails.
INLINE int act(struct xdp_md *ctx, struct scratch *own)
{
	const struct ip_packet *packet = &own->packet;
	struct decision *decision = &own->decision;
	int action;

	switch (decision->verdict) {
	case VERDICT_PASSED:
		return XDP_PASS;
	case VERDICT_FORWARDED:
		action = act_forward(ctx, own);
		break;
	case VERDICT_FRAGMENTED:
		action = act_hand_over(ctx, packet, decision);
		break;
	case VERDICT_PING_ANSWERED:
		if (answer_ping(ctx, packet))
			return XDP_TX;
		decision->verdict = VERDICT_DROP_MALFORMED;
		return XDP_DROP;
	case VERDICT_DROP_TOO_BIG:
		if (decision->icmp_error) // never an error about an error
			return XDP_DROP;
		return answer_too_big(ctx, packet, member_at(decision->member)->room) ? XDP_TX
		                                                                      : XDP_DROP;
	default:
		return XDP_DROP;
	}
	if (action == XDP_DROP)
		decision->verdict = VERDICT_DROP_NO_HEADROOM;
	return action;
}

INLINE void count_decision(const struct ip_packet *packet, const struct decision *decision)
{
	struct counters *count = own_counters();
	u32 verdict = decision->verdict;

	if (!count)
		return;
	count->verdicts[bounded(verdict, VERDICT_SLOTS)]++;
	if (verdict == VERDICT_FORWARDED || verdict == VERDICT_FRAGMENTED) {
		count_traffic(count, decision->member, packet->length);
		count->events[EVENT_ICMP_ERROR_FORWARDED] += decision->icmp_error;
	} else if (verdict >= VERDICT_DROP_MALFORMED) {
		count->services[bounded(decision->service, SERVICE_IDS)].drops++;
	}
}

// All that follows classification.
OUTLINE int conclude(struct xdp_md *ctx, struct scratch *own, u32 sampled)
{
	if (!own)
		return XDP_PASS;
	struct decision *decision = &own->decision;

	own->candidates.count = 0;
	if (wants_candidates(own))
		list_candidates(own);
	if (decision->verdict == VERDICT_FORWARDED)
		decision->verdict = classify_exit(&own->packet, decision);
	if (sampled)
		capture(ctx, decision);
	int action = act(ctx, own);

	count_decision(&own->packet, decision);
	return action;
}

OUTLINE int classify_any(struct xdp_md *ctx, struct scratch *own)
{
	if (!own)
		return VERDICT_PASSED;
	own->packet = (struct ip_packet){};
	own->decision = (struct decision){};
	return classify(ctx, &own->packet, &own->decision);
}

OUTLINE int balance_any(struct xdp_md *ctx, u32 sampled)
{
	struct scratch *own = own_scratch();

	if (!own)
		return XDP_PASS;
	own->decision.verdict = classify_any(ctx, own);
	return conclude(ctx, own, sampled);
}

INLINE bool reread_plain(struct xdp_md *ctx, struct scratch *own, bool ipv6)
{
	struct plain_packet plain = {.flow.ipv6 = ipv6};
	void *frame = frame_start(ctx);
	const struct ipv4 *ip4 = frame + ETHERNET_BYTES;
	const struct ipv6 *ip6 = frame + ETHERNET_BYTES;

	if (!parse_plain(frame, frame_end(ctx), ipv6, &plain))
		return false;
	own->packet = (struct ip_packet){
	        .source = plain.flow.client,
	        .destination = plain.flow.vip,
	        .start = ETHERNET_BYTES,
	        .payload = ETHERNET_BYTES + ip_header_bytes(ipv6),
	        .length = plain.length,
	        .protocol = plain.flow.protocol,
	        .traffic_class = plain.traffic_class,
	        .ttl = ipv6 ? ip6->ttl : ip4->ttl,
	        .ipv6 = ipv6,
	        .may_fragment = !ipv6 && !(ip4->fragment & IPV4_DONT_FRAGMENT),
	};
	own->decision = (struct decision){.flow = plain.flow, .tcp_flags = plain.tcp_flags};
	return true;
}

// Takes a plain frame over from the common path, with as much as that has found out: the service,
// and then the member or that the connection table has none.
OUTLINE int balance_further(struct xdp_md *ctx, u32 ipv6, u32 service, u32 member, u32 missed)
{
	struct scratch *own = own_scratch();

	if (!own || !(ipv6 ? reread_plain(ctx, own, true) : reread_plain(ctx, own, false)))
		return XDP_PASS;
	own->decision.service = service;
	own->decision.member = member;
	own->decision.missed = missed;
	own->decision.verdict = classify_flow(ctx, &own->packet, &own->decision);
	return conclude(ctx, own, false);
}
