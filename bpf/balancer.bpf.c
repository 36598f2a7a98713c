// The balancer. This file is the common path: a whole TCP or UDP packet, with no VLAN tag, options
// or extension headers, whose next hop is on the same link. It leaves all else to general.h.
#include "general.h"

// Ethernet pads short frames to this length, with a VLAN tag that the NIC may have removed.
#define PADDED_FRAME_BYTES 64

struct plain_packet {
	struct flow flow;
	u32 length;
	u8 traffic_class;
	u8 tcp_flags;
};

INLINE bool parse_plain_ipv4(const struct ipv4 *ip, struct plain_packet *packet)
{
	packet->flow.client.words[0] = ip->source;
	packet->flow.vip.words[0] = ip->destination;
	packet->flow.protocol = ip->protocol;
	packet->length = swap16(ip->length);
	packet->traffic_class = ip->traffic_class;
	return ip->version_length == IPV4_PLAIN && packet->length >= IPV4_BYTES &&
	       !(ip->fragment & (IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET));
}

INLINE bool parse_plain_ipv6(const struct ipv6 *ip, struct plain_packet *packet)
{
	packet->flow.client = ip->source;
	packet->flow.vip = ip->destination;
	packet->flow.protocol = ip->protocol;
	packet->length = IPV6_BYTES + swap16(ip->payload_length);
	packet->traffic_class = ipv6_traffic_class(ip);
	return ipv6_version_is_right(ip);
}

INLINE bool parse_plain(void *frame, void *end, bool ipv6, struct plain_packet *packet)
{
	void *ip = frame + ETHERNET_BYTES;
	void *transport = ip + ip_header_bytes(ipv6);

	if (transport + sizeof(struct udp) > end ||
	    !(ipv6 ? parse_plain_ipv6(ip, packet) : parse_plain_ipv4(ip, packet)))
		return false;

	// Padding up to the least frame size is harmless, and cheaper to carry along than to cut.
	u64 frame_bytes = end - frame, stated = ETHERNET_BYTES + packet->length;
	if (unlikely(frame_bytes != stated) &&
	    (frame_bytes < stated || frame_bytes > PADDED_FRAME_BYTES))
		return false;

	u32 available = packet->length - ip_header_bytes(ipv6);
	packet->flow.ports = *(u32 *)transport;
	if (packet->flow.protocol == PROTOCOL_UDP)
		return udp_is_sound(transport, available);
	if (packet->flow.protocol != PROTOCOL_TCP || transport + sizeof(struct tcp) > end)
		return false;
	packet->tcp_flags = ((struct tcp *)transport)->flags;
	return tcp_is_sound(transport, available);
}

INLINE int finish(struct counters *count, enum verdict verdict, int action)
{
	count->verdicts[verdict]++;
	return action;
}

INLINE int drop(struct counters *count, enum verdict verdict, u32 service)
{
	count->services[bounded(service, SERVICE_IDS)].drops++;
	return finish(count, verdict, XDP_DROP);
}

INLINE int balance_plain(struct xdp_md *ctx, void *frame, void *end, bool ipv6)
{
	struct plain_packet packet = {.flow.ipv6 = ipv6};

	if (unlikely(!parse_plain(frame, end, ipv6, &packet)))
		return balance_any(ctx, 0, false);
	struct counters *count = own_counters();
	if (unlikely(!count))
		return XDP_PASS;

	u32 service = find_service(&packet.flow);
	if (!service)
		return finish(count, VERDICT_PASSED, XDP_PASS);

	u32 id = choose_member(service, &packet.flow, packet.tcp_flags, count);
	if (unlikely(!id))
		return drop(count, VERDICT_DROP_NO_BACKEND, service);

	const struct member *member = member_at(id);
	struct inner inner = {flow_entropy(&packet.flow), packet.length, packet.traffic_class,
	                      ipv6};
	u8 exit = member->exit;
	if (unlikely(packet.length > member->room || (exit != EXIT_IPV4 && exit != EXIT_IPV6)))
		return balance_any(ctx, id, false);

	if (unlikely(exit == EXIT_IPV6
	                     ? !encapsulate(ctx, ETHERNET_BYTES, member, 0, true, &inner)
			     : !encapsulate(ctx, ETHERNET_BYTES, member, 0, false, &inner)))
		return drop(count, VERDICT_DROP_NO_HEADROOM, service);
	count_traffic(count, id, packet.length);
	return finish(count, VERDICT_FORWARDED, XDP_TX);
}

SEC("xdp.frags")
int lbctl_balancer(struct xdp_md *ctx)
{
	if (unlikely(state.settings.capturing) && capture_samples())
		return balance_any(ctx, 0, true);

	struct ethernet *ethernet = frame_start(ctx);
	void *end = frame_end(ctx);

	if (likely((void *)(ethernet + 1) <= end)) {
		if (ethernet->type == ETHERTYPE_IPV4)
			return balance_plain(ctx, ethernet, end, false);
		if (ethernet->type == ETHERTYPE_IPV6)
			return balance_plain(ctx, ethernet, end, true);
	}
	return balance_any(ctx, 0, false);
}

// The daemon runs this to read the connection table's clock.
SEC("xdp")
int lbctl_clock(struct xdp_md *ctx)
{
	return clock_now();
}
