// The agent, on a backend. It takes the outer header off packets that a balancer sent, before the
// IP stack sees them, and lowers the MSS that the VIPs offer so that clients leave room for it.
#include "parse.h"

#define ECN_BITS 0x03
#define ECN_CONGESTED 0x03
#define TCP_OPTION_MSS 2
#define TCP_OPTION_MSS_BYTES 4

// Every packet ends in exactly one of these. A tunnel packet that is not opened goes on to the
// host as it is, since the host may have tunnels of its own.
enum agent_verdict {
	AGENT_PASSED,
	AGENT_OPENED,
	AGENT_UNKNOWN_SOURCE,
	AGENT_UNKNOWN_VIP,
	AGENT_MALFORMED,
	AGENT_DROP_CONGESTED,
	AGENT_VERDICTS,
};

struct agent_counters {
	u64 verdicts[8];
};

// The family is part of the prefix, so that ::/0 does not admit IPv4.
struct agent_key {
	u32 bits;
	u32 version;
	u32 address[4];
};

struct agent_settings {
	u32 mtu; // the most that a client's packet may be
};

const volatile struct agent_settings settings;

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_LPM_TRIE);
	MAP_TYPE(key, struct agent_key);
	MAP_TYPE(value, u8);
} sources SEC(".maps");

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_HASH);
	MAP_TYPE(key, struct agent_key);
	MAP_TYPE(value, u8);
} vips SEC(".maps");

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, struct agent_counters);
} counters SEC(".maps");

INLINE bool is_listed(void *map, const void *address, bool ipv6)
{
	struct agent_key key = {.bits = ipv6 ? 32 + 128 : 32 + 32, .version = ipv6 ? 6 : 4};

	if (ipv6)
		__builtin_memcpy(key.address, (const u32 *)address, 16);
	else
		key.address[0] = *(const u32 *)address;
	return bpf_map_lookup_elem(map, &key);
}

INLINE bool mark_congested(void *ip, bool ipv6)
{
	u16 old = *(u16 *)ip, ecn = swap16(ipv6 ? ECN_BITS << 4 : ECN_BITS);

	if (!(old & ecn))
		return false;
	*(u16 *)ip = old | ecn;
	if (!ipv6)
		((struct ipv4 *)ip)->checksum =
		        checksum_after(((struct ipv4 *)ip)->checksum, old, old | ecn);
	return true;
}

struct tunnel {
	u32 link_bytes;
	u32 payload_bytes;
	bool congested;
};

INLINE enum agent_verdict open_inner(struct xdp_md *ctx, const struct tunnel *tunnel,
                                     u32 outer_bytes, bool ipv6)
{
	void *frame = frame_start(ctx), *ip = frame + tunnel->link_bytes + outer_bytes;
	const struct ipv4 *ip4 = ip;
	const struct ipv6 *ip6 = ip;

	if (ip + ip_header_bytes(ipv6) > frame_end(ctx))
		return AGENT_MALFORMED;
	u32 length = ipv6 ? IPV6_BYTES + swap16(ip6->payload_length) : swap16(ip4->length);
	if (*(u8 *)ip >> 4 != (ipv6 ? 6 : 4) || length > tunnel->payload_bytes ||
	    length < IPV4_BYTES)
		return AGENT_MALFORMED;
	if (!is_listed(&vips, ipv6 ? (void *)&ip6->destination : &ip4->destination, ipv6))
		return AGENT_UNKNOWN_VIP;
	// A router's mark on the outer header must reach the client's transport (RFC 6040, 4.2).
	if (tunnel->congested && !mark_congested(ip, ipv6))
		return AGENT_DROP_CONGESTED;

	// The link header moves up over the outer one, which is at least as long.
	u32 *from = frame, *to = frame + outer_bytes;
	for (u32 i = 0; i < (tunnel->link_bytes - sizeof(u16)) / sizeof(u32); i++)
		to[i] = from[i];
	((u16 *)ip)[-1] = ethertype_of(ipv6);
	return bpf_xdp_adjust_head(ctx, outer_bytes) ? AGENT_MALFORMED : AGENT_OPENED;
}

// Balancers send no options, extension headers or fragments of the outer packet.
INLINE enum agent_verdict open_outer(struct xdp_md *ctx, u32 link_bytes, bool ipv6)
{
	void *ip = frame_start(ctx) + link_bytes;
	const struct ipv4 *ip4 = ip;
	const struct ipv6 *ip6 = ip;
	u32 outer_bytes = ip_header_bytes(ipv6);

	if (ip + outer_bytes > frame_end(ctx))
		return AGENT_PASSED;
	u8 protocol = ipv6 ? ip6->protocol : ip4->protocol;
	if (protocol != PROTOCOL_IPV4 && protocol != PROTOCOL_IPV6)
		return AGENT_PASSED;
	if (!is_listed(&sources, ipv6 ? (void *)&ip6->source : &ip4->source, ipv6))
		return AGENT_UNKNOWN_SOURCE;

	u32 length = ipv6 ? IPV6_BYTES + swap16(ip6->payload_length) : swap16(ip4->length);
	bool plain =
	        ipv6 ? ipv6_version_is_right(ip6)
		     : ip4->version_length == IPV4_PLAIN &&
		                !(ip4->fragment & (IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET));
	if (!plain || length < outer_bytes || link_bytes + length > bpf_xdp_get_buff_len(ctx))
		return AGENT_MALFORMED;

	u8 traffic_class = ipv6 ? ipv6_traffic_class(ip6) : ip4->traffic_class;
	struct tunnel tunnel = {link_bytes, length - outer_bytes,
	                        (traffic_class & ECN_BITS) == ECN_CONGESTED};
	return protocol == PROTOCOL_IPV6 ? open_inner(ctx, &tunnel, outer_bytes, true)
	                                 : open_inner(ctx, &tunnel, outer_bytes, false);
}

INLINE enum agent_verdict open_frame(struct xdp_md *ctx, u32 link_bytes, u16 type)
{
	if (type == ETHERTYPE_IPV4)
		return open_outer(ctx, link_bytes, false);
	return type == ETHERTYPE_IPV6 ? open_outer(ctx, link_bytes, true) : AGENT_PASSED;
}

SEC("xdp.frags")
int lbctl_agent(struct xdp_md *ctx)
{
	u16 *types = frame_start(ctx) + offsetof(struct ethernet, type);
	u32 cpu = bpf_get_smp_processor_id();
	u64 verdict = AGENT_PASSED;

	if ((void *)(types + 3) <= frame_end(ctx))
		verdict = types[0] == ETHERTYPE_VLAN
		                  ? open_frame(ctx, ETHERNET_BYTES + VLAN_BYTES, types[2])
		                  : open_frame(ctx, ETHERNET_BYTES, types[0]);

	struct agent_counters *count = bpf_map_lookup_elem(&counters, &cpu);
	if (count && verdict < AGENT_VERDICTS)
		count->verdicts[verdict]++;
	return verdict == AGENT_DROP_CONGESTED ? XDP_DROP : XDP_PASS;
}

struct syn {
	struct tcp tcp;
	u8 option;
	u8 option_bytes;
	u16 mss;
};

// Linux puts the MSS option first, unless the connection is signed, when it may not be changed.
INLINE void clamp_mss(struct __sk_buff *skb, bool ipv6)
{
	const u32 tcp_at = ETHERNET_BYTES + ip_header_bytes(ipv6);
	struct ipv6 ip6;
	struct ipv4 *ip4 = (struct ipv4 *)&ip6;
	struct syn syn;

	if (bpf_skb_load_bytes(skb, tcp_at, &syn, sizeof(syn)) || !(syn.tcp.flags & TCP_SYN) ||
	    bpf_skb_load_bytes(skb, ETHERNET_BYTES, &ip6, sizeof(ip6)))
		return;
	if (ipv6 ? ip6.protocol != PROTOCOL_TCP
	         : ip4->protocol != PROTOCOL_TCP || ip4->version_length != IPV4_PLAIN ||
	                    ip4->fragment & IPV4_FRAGMENT_OFFSET)
		return;

	u16 most = settings.mtu - ip_header_bytes(ipv6) - sizeof(struct tcp), mss = swap16(most);
	if (syn.tcp.data_offset >> 4 < sizeof(syn) / 4 || syn.option != TCP_OPTION_MSS ||
	    syn.option_bytes != TCP_OPTION_MSS_BYTES || swap16(syn.mss) <= most ||
	    !is_listed(&vips, ipv6 ? (void *)&ip6.source : &ip4->source, ipv6))
		return;
	if (!bpf_l4_csum_replace(skb, tcp_at + offsetof(struct tcp, checksum), syn.mss, mss,
	                         sizeof(mss)))
		bpf_skb_store_bytes(skb, tcp_at + offsetof(struct syn, mss), &mss, sizeof(mss), 0);
}

SEC("tc")
int lbctl_agent_mss(struct __sk_buff *skb)
{
	if (skb->protocol == ETHERTYPE_IPV4)
		clamp_mss(skb, false);
	else if (skb->protocol == ETHERTYPE_IPV6)
		clamp_mss(skb, true);
	return TC_CONTINUE;
}
