// Sends a health probe down the clients' path. The daemon opens an ordinary socket to the VIP and
// names a member in the socket's priority; this program, on TC egress, encapsulates its packets
// as the balancer would. The priority is used because firewalls and routing rules own the mark.
#include "encap.h"

#define PROBE_TAG 0x1bc7 // the priority's bits above the member ID

INLINE bool read_inner(struct __sk_buff *skb, struct inner *inner)
{
	struct flow flow = {.ipv6 = skb->protocol == ETHERTYPE_IPV6};
	struct ipv4 ip;

	// A probe has no options or extension headers. The first word is all that is read of IPv6.
	if (bpf_skb_load_bytes(skb, ETHERNET_BYTES, &ip, sizeof(ip)) ||
	    bpf_skb_load_bytes(skb, ETHERNET_BYTES + ip_header_bytes(flow.ipv6), &flow.ports,
	                       sizeof(flow.ports)))
		return false;
	inner->ipv6 = flow.ipv6;
	inner->length = skb->len - ETHERNET_BYTES;
	inner->traffic_class =
	        flow.ipv6 ? ipv6_traffic_class((struct ipv6 *)&ip) : ip.traffic_class;
	inner->entropy = flow_entropy(&flow);
	return true;
}

INLINE bool wrap(struct __sk_buff *skb, const struct member *member, bool ipv6,
                 const struct inner *inner)
{
	u64 flags = ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4;

	if (bpf_skb_adjust_room(skb, ip_header_bytes(ipv6), BPF_ADJ_ROOM_MAC, flags))
		return false;
	void *frame = (void *)(long)skb->data;
	if (frame + ETHERNET_BYTES + ip_header_bytes(ipv6) > (void *)(long)skb->data_end)
		return false;
	write_headers(frame, member, 0, ipv6, inner);
	return true;
}

// A probe that cannot be encapsulated is dropped: left alone, it might reach another backend.
SEC("tc")
int lbctl_probe(struct __sk_buff *skb)
{
	u32 priority = skb->priority;
	struct inner inner;

	if (priority >> MEMBER_BITS != PROBE_TAG)
		return TC_CONTINUE;
	skb->priority = 0;

	const struct member *member = member_at(priority);
	if (member->exit == EXIT_NONE || (skb->vlan_present && bpf_skb_vlan_pop(skb)) ||
	    !read_inner(skb, &inner))
		return TC_DROP;
	if (member->ipv6 ? !wrap(skb, member, true, &inner) : !wrap(skb, member, false, &inner))
		return TC_DROP;
	if (member->vlan && bpf_skb_vlan_push(skb, ETHERTYPE_VLAN, member->vlan))
		return TC_DROP;
	return member->ifindex ? bpf_redirect(member->ifindex, 0) : TC_CONTINUE;
}
