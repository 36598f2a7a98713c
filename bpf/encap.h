// Writes the headers that carry a packet to a member (RFC 2003, RFC 2473, RFC 4213).
#pragma once

#include "state.h"

// What the outer header needs to know of the packet inside it.
struct inner {
	u32 entropy;
	u16 length;
	u8 traffic_class;
	bool ipv6;
};

// The same for all packets of a flow, so that routers and receive queues keep them in order.
INLINE u32 flow_entropy(const struct flow *flow)
{
	u64 client = flow->client.words[0] ^ flow->client.words[1];

	return (client ^ client >> 32 ^ (u64)flow->ports << 32) * 0x9e3779b97f4a7c15ULL >> 32;
}

// DSCP and ECN are copied outward (RFC 2983; RFC 6040, normal mode).
INLINE void write_outer(void *at, const struct member *member, bool ipv6, const struct inner *inner)
{
	const struct address *mask = &state.settings.source_mask[ipv6];
	u8 protocol = inner->ipv6 ? PROTOCOL_IPV6 : PROTOCOL_IPV4;
	struct address source = member->source;

	if (ipv6) {
		source.words[1] |= (u64)inner->entropy << 32 & mask->words[1];
		write_ipv6(at, source, member->address, protocol, inner->traffic_class,
		           inner->entropy, inner->length);
	} else {
		write_ipv4(at, source.words[0] | (inner->entropy & mask->words[0]),
		           member->address.words[0], protocol, inner->traffic_class,
		           inner->length + IPV4_BYTES);
	}
}

// `at` need not be aligned, so it must not be on the stack.
INLINE void write_ethernet(void *at, const struct member *member, u16 type)
{
	u64 next_hop = READ_ONCE(*(u64 *)member->next_hop_mac);
	u64 own = READ_ONCE(*(u64 *)member->own_mac);

	*(u64 *)at = next_hop;
	*(u64 *)(at + 6) = own;
	*(u16 *)(at + 12) = type;
}

INLINE u32 link_header_bytes(u16 vlan)
{
	return vlan ? ETHERNET_BYTES + VLAN_BYTES : ETHERNET_BYTES;
}

// Writes link_header_bytes(vlan) + ip_header_bytes(ipv6) bytes.
INLINE void write_headers(void *at, const struct member *member, u16 vlan, bool ipv6,
                          const struct inner *inner)
{
	write_ethernet(at, member, vlan ? ETHERTYPE_VLAN : ethertype_of(ipv6));
	if (vlan)
		*(u32 *)(at + ETHERNET_BYTES) = swap16(vlan) | (u32)ethertype_of(ipv6) << 16;
	write_outer(at + link_header_bytes(vlan), member, ipv6, inner);
}

// Replaces the frame's link header, of `old_bytes`, with the headers for `member`.
INLINE bool encapsulate(struct xdp_md *ctx, u32 old_bytes, const struct member *member, u16 vlan,
                        bool ipv6, const struct inner *inner)
{
	u32 new_bytes = link_header_bytes(vlan) + ip_header_bytes(ipv6);

	if (unlikely(bpf_xdp_adjust_head(ctx, old_bytes - new_bytes)))
		return false;
	void *frame = frame_start(ctx);
	if (unlikely(frame + new_bytes > frame_end(ctx)))
		return false;
	write_headers(frame, member, vlan, ipv6, inner);
	return true;
}

INLINE void count_traffic(struct counters *count, u32 member, u32 bytes)
{
	struct traffic *traffic = &count->members[bounded(member, MEMBER_IDS)];

	OPAQUE(traffic);
	traffic->packets++;
	traffic->bytes += bytes;
}
