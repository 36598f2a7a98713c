// The path for every frame that the common one leaves: parse, classify, act.
#pragma once

#include "capture.h"
#include "classify.h"
#include "handover.h"
#include "icmp.h"

INLINE bool trim_padding(struct xdp_md *ctx, const struct ip_packet *packet)
{
	int padding = bpf_xdp_get_buff_len(ctx) - packet->start - packet->length;

	return !padding || !bpf_xdp_adjust_tail(ctx, -padding);
}

OUTLINE int act_forward(struct xdp_md *ctx, const struct ip_packet *packet,
                        const struct decision *decision)
{
	if (!packet || !decision || !trim_padding(ctx, packet))
		return XDP_DROP;
	const struct member *member = member_at(decision->member);
	struct inner inner = {decision->entropy, packet->length, packet->traffic_class,
	                      packet->ipv6};
	u16 vlan = member->vlan;
	bool done;

	// Each call has constant sizes, which the verifier needs to follow the bounds check.
	if (member->ipv6)
		done = vlan ? encapsulate(ctx, packet->start, member, vlan, true, &inner)
		            : encapsulate(ctx, packet->start, member, 0, true, &inner);
	else
		done = vlan ? encapsulate(ctx, packet->start, member, vlan, false, &inner)
		            : encapsulate(ctx, packet->start, member, 0, false, &inner);
	if (!done)
		return XDP_DROP;
	return member->ifindex ? bpf_redirect(member->ifindex, 0) : XDP_TX;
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
INLINE int act(struct xdp_md *ctx, const struct ip_packet *packet, struct decision *decision)
{
	int action;

	switch (decision->verdict) {
	case VERDICT_PASSED:
		return XDP_PASS;
	case VERDICT_FORWARDED:
		action = act_forward(ctx, packet, decision);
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

// `member` is the common path's choice, if it got as far as making one.
OUTLINE int balance_any(struct xdp_md *ctx, u32 member, u32 sampled)
{
	struct scratch *own = own_scratch();

	if (!own)
		return XDP_PASS;
	struct ip_packet *packet = &own->packet;
	struct decision *decision = &own->decision;

	*packet = (struct ip_packet){};
	*decision = (struct decision){.member = member};
	decision->verdict = classify(ctx, packet, decision);
	if (decision->verdict == VERDICT_FORWARDED)
		decision->verdict = classify_exit(packet, member_at(decision->member));
	if (sampled)
		capture(ctx, decision);
	int action = act(ctx, packet, decision);

	count_decision(packet, decision);
	return action;
}
