// The agent, on a backend. It takes the outer headers off packets that a balancer sent, before the
// IP stack sees them. With second chance, it passes on those of connections that it does not own.
#include "handshake.h"
#include "relay.h"

// Returns AGENT_OPENED if the packet is this host's to take.
OUTLINE int give_second_chance(struct xdp_md *ctx, const struct tunnel *tunnel)
{
	u32 zero = 0;
	struct inquiry *asked = bpf_map_lookup_elem(&inquiries, &zero);

	if (!tunnel || !asked)
		return AGENT_MALFORMED;
	*asked = (struct inquiry){.packet = {.start = tunnel->inner, .ipv6 = tunnel->inner_ipv6},
	                          .last = tunnel->chance.next == tunnel->chance.count};
	int ownership = ownership_of(ctx, asked);

	if (asked->tcp.flags & TCP_SYN)
		note_shim(tunnel->vip, settings.chance_bytes);
	if (ownership == OWNED) {
		if (tunnel->chance.next)
			count(AGENT_RELAYED_HERE);
		return AGENT_OPENED;
	}
	if (!asked->last) {
		int verdict = relay(ctx, tunnel);

		if (verdict != AGENT_RELAY_REFUSED)
			return verdict;
		count(AGENT_RELAY_REFUSED);
	}
	if (ownership == UNOWNED_SEGMENT && holds_back(asked))
		return AGENT_DROP_UNOWNED;
	count(AGENT_UNOWNED_OPENED);
	return AGENT_OPENED;
}

INLINE enum agent_counter receive(struct xdp_md *ctx, u32 link_bytes, u16 type)
{
	struct tunnel tunnel = {.link_bytes = link_bytes};
	enum agent_counter verdict = AGENT_PASSED;
	u8 version = 0;

	if (type == ETHERTYPE_IPV4)
		verdict = read_outer(ctx, false, &tunnel, &version);
	else if (type == ETHERTYPE_IPV6)
		verdict = read_outer(ctx, true, &tunnel, &version);
	if (verdict != AGENT_OPENED ||
	    (verdict = read_inner(ctx, &tunnel, version)) != AGENT_OPENED)
		return verdict;

	if (tunnel.marked) {
		struct tunnel copy = tunnel; // so that `tunnel` may stay in registers

		if ((verdict = give_second_chance(ctx, &copy)) != AGENT_OPENED)
			return verdict;
	} else if (tunnel.inner != tunnel.shim) {
		note_shim(tunnel.vip, tunnel.inner - tunnel.shim);
	}
	return unwrap(ctx, &tunnel);
}

SEC("xdp.frags")
int lbctl_agent(struct xdp_md *ctx)
{
	void *frame = frame_start(ctx), *end = frame_end(ctx);
	const struct ipv4 *outer = frame + ETHERNET_BYTES;

	if (likely(is_usual(frame, end)) &&
	    (likely(outer->id != IPV4_MARK) || is_established(ctx, outer + 1, end))) {
		unwrap_usual(ctx, frame);
		count(AGENT_OPENED);
		return XDP_PASS;
	}
	u16 *types = frame_start(ctx) + offsetof(struct ethernet, type);
	enum agent_counter verdict = AGENT_PASSED;

	if ((void *)(types + 3) <= frame_end(ctx))
		verdict = types[0] == ETHERTYPE_VLAN
		                  ? receive(ctx, ETHERNET_BYTES + VLAN_BYTES, types[2])
		                  : receive(ctx, ETHERNET_BYTES, types[0]);
	count(verdict);
	return verdict == AGENT_DROP_CONGESTED || verdict == AGENT_DROP_UNOWNED ? XDP_DROP
	                                                                        : XDP_PASS;
}
