// The balancer. This file is the common path: a plain packet of a known flow, sent on in IP-in-IP
// by the link that it came from. It leaves all else to general.h.
#include "general.h"

// The features that have a say in every packet, and not only in a flow's first.
#define EVERY_PACKET_FEATURES (FEATURE_NEW_LISTS | FEATURE_QUIC | FEATURE_NO_LOOKUP)

INLINE bool encapsulate(struct xdp_md *ctx, const struct member *member, bool ipv6,
                        const struct inner *inner)
{
	if (unlikely(bpf_xdp_adjust_head(ctx, -ip_header_bytes(ipv6))))
		return false;
	void *frame = frame_start(ctx);
	if (unlikely(frame + ETHERNET_BYTES + ip_header_bytes(ipv6) > frame_end(ctx)))
		return false;
	write_ethernet(frame, member, ethertype_of(ipv6));
	write_outer(frame + ETHERNET_BYTES, member, ipv6, inner, ipip_protocol(inner),
	            inner->length);
	return true;
}

INLINE int finish(struct counters *count, enum verdict verdict, int action)
{
	count->verdicts[verdict]++;
	return action;
}

INLINE int balance_plain(struct xdp_md *ctx, void *frame, void *end, bool ipv6)
{
	struct plain_packet packet = {.flow.ipv6 = ipv6};
	const enum form plain = ipv6 ? PLAIN_IPV6 : PLAIN_IPV4;

	if (unlikely(!parse_plain(frame, end, ipv6, &packet)))
		return balance_odd(ctx, false);
	struct counters *count = own_counters();
	if (unlikely(!count))
		return XDP_PASS;

	u64 index = current_index();
	u32 service = find_exact(index, &packet.flow);
	if (!service && !ranges_of(index)->ports)
		return finish(count, VERDICT_PASSED, XDP_PASS);
	if (unlikely(!service))
		return balance_any(ctx, plain, 0, 0);

	u32 features = features_of(service), id;
	if (unlikely(features & EVERY_PACKET_FEATURES || packet.tcp_flags & TCP_SYN)) {
		id = choose_by_hash(service, features, &packet.flow, packet.tcp_flags & TCP_SYN,
		                    count);
	} else if (likely(id = follow_quickly(service, features, &packet.flow, packet.tcp_flags,
	                                      count))) {
		count->events[EVENT_FLOW_HIT]++;
		if (unlikely(features & FEATURE_HISTORY) &&
		    (features != FEATURE_HISTORY || !is_sole_owner(id, service, &packet.flow)))
			return balance_any(ctx, plain, service, id);
	}
	if (unlikely(!id))
		return balance_any(ctx, plain, service, 0);

	const struct member *member = member_at(id);
	struct inner inner = {flow_entropy(&packet.flow), packet.length, packet.traffic_class,
	                      ipv6};
	u8 exit = member->exit;
	if (unlikely(packet.length > member->room || (exit != EXIT_IPV4 && exit != EXIT_IPV6)))
		return balance_any(ctx, plain, service, id);

	if (unlikely(exit == EXIT_IPV6 ? !encapsulate(ctx, member, true, &inner)
	                               : !encapsulate(ctx, member, false, &inner))) {
		count->services[bounded(member->service, SERVICE_IDS)].drops++;
		return finish(count, VERDICT_DROP_NO_HEADROOM, XDP_DROP);
	}
	count_traffic(count, id, packet.length);
	return finish(count, VERDICT_FORWARDED, XDP_TX);
}

SEC("xdp.frags")
int lbctl_balancer(struct xdp_md *ctx)
{
	if (unlikely(state.settings.capturing) && capture_samples())
		return balance_odd(ctx, true);

	struct ethernet *ethernet = frame_start(ctx);
	void *end = frame_end(ctx);

	if (likely((void *)(ethernet + 1) <= end)) {
		if (ethernet->type == ETHERTYPE_IPV4)
			return balance_plain(ctx, ethernet, end, false);
		if (ethernet->type == ETHERTYPE_IPV6)
			return balance_plain(ctx, ethernet, end, true);
	}
	return balance_odd(ctx, false);
}

// The daemon runs this to read the connection table's clock.
SEC("xdp")
int lbctl_clock(struct xdp_md *ctx)
{
	return clock_now();
}
