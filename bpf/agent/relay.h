// Sends a packet on to the next backend that its header lists. XDP readdresses it, and a TC program
// has the kernel find the next hop, which XDP can ask for only on a host that forwards.
#pragma once

#include "unwrap.h"

INLINE bool load_next(struct xdp_md *ctx, const struct tunnel *tunnel, struct address *next,
                      bool *ipv6)
{
	u32 at = tunnel->shim + sizeof(struct udp) + sizeof(struct chance) +
	         tunnel->chance.next * tunnel->chance.address_bytes;

	if (bpf_xdp_load_bytes(ctx, at, next, sizeof(*next)))
		return false;
	*ipv6 = false;
	if (tunnel->chance.address_bytes == sizeof(u32))
		*next = (struct address){{(u32)next->words[0]}};
	else if (!next->words[0] && (u32)next->words[1] == IPV4_MAPPED)
		*next = (struct address){{next->words[1] >> 32}};
	else
		*ipv6 = true;
	return true;
}

// The address that the packet came to, which the other backends know this one by.
INLINE bool load_source(struct xdp_md *ctx, const struct tunnel *tunnel, bool ipv6,
                        struct address *source)
{
	if (ipv6 != tunnel->ipv6) {
		source->words[0] = ipv6 ? settings.own[1].words[0] : settings.own[0].words[0];
		source->words[1] = ipv6 ? settings.own[1].words[1] : 0;
		return source->words[0];
	}
	return ipv6 ? !bpf_xdp_load_bytes(ctx, tunnel->shim - sizeof(*source), source,
	                                  sizeof(*source))
	            : !bpf_xdp_load_bytes(ctx, tunnel->shim - sizeof(u32), source, sizeof(u32));
}

INLINE enum agent_counter readdress(struct xdp_md *ctx, const struct tunnel *tunnel, bool ipv6,
                                    const struct address *source, const struct address *next)
{
	const u32 shim = ETHERNET_BYTES + ip_header_bytes(ipv6);
	u32 length = tunnel->end - tunnel->shim;
	u64 own_mac = 0;

	if (bpf_xdp_load_bytes(ctx, 0, &own_mac, sizeof(own_mac)) ||
	    bpf_xdp_adjust_head(ctx, tunnel->shim - shim))
		return AGENT_MALFORMED;
	void *frame = frame_start(ctx);
	struct udp *udp = frame + shim;
	struct chance *chance = (struct chance *)(udp + 1);

	if ((void *)(chance + 1) > frame_end(ctx))
		return AGENT_MALFORMED;
	*(u64 *)frame = own_mac;
	*(u64 *)(frame + 6) = settings.relay_cookie;
	((struct ethernet *)frame)->type = ethertype_of(ipv6);
	if (ipv6)
		write_ipv6(frame + ETHERNET_BYTES, *source, *next, PROTOCOL_UDP,
		           tunnel->traffic_class, (u16)udp->ports, length);
	else
		write_ipv4(frame + ETHERNET_BYTES, source->words[0], next->words[0], PROTOCOL_UDP,
		           tunnel->traffic_class, IPV4_BYTES + length, 0);
	udp->checksum = 0;
	chance->next++;
	return AGENT_RELAYED;
}

// Returns AGENT_RELAY_REFUSED, with the frame as it was, if the next address is not a peer's.
OUTLINE int relay(struct xdp_md *ctx, const struct tunnel *tunnel)
{
	struct address source = {}, next;
	bool ipv6;

	if (!tunnel || !load_next(ctx, tunnel, &next, &ipv6) ||
	    !load_source(ctx, tunnel, ipv6, &source) ||
	    look_up(settings.hosts, &next, ipv6) < TRUST_PEER)
		return AGENT_RELAY_REFUSED;
	return ipv6 ? readdress(ctx, tunnel, true, &source, &next)
	            : readdress(ctx, tunnel, false, &source, &next);
}

SEC("tc")
int lbctl_agent_relay(struct __sk_buff *skb)
{
	u64 mac = 0;

	if (bpf_skb_load_bytes(skb, offsetof(struct ethernet, source), &mac, 6) ||
	    mac != settings.relay_cookie)
		return TC_CONTINUE;
	if (skb->vlan_present && bpf_skb_vlan_pop(skb))
		return TC_DROP;
	u32 ifindex = skb->protocol == ETHERTYPE_IPV6 ? settings.relay_ifindex[1]
	                                              : settings.relay_ifindex[0];

	return bpf_redirect_neigh(ifindex, NULL, 0, 0);
}
