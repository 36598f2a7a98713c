// Parses the common frame: a whole TCP or UDP packet, with no VLAN tag, options or extension
// headers, in one buffer.
#pragma once

#include "parse.h"

// Ethernet pads short frames to this length, with a VLAN tag that the NIC may have removed.
#define PADDED_FRAME_BYTES 64

struct plain_packet {
	struct flow flow;
	u32 length;
	u32 sequence;
	u8 traffic_class;
	u8 tcp_flags;
	bool has_data;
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
	packet->sequence = swap32(((struct tcp *)transport)->sequence);
	packet->has_data = tcp_has_data(transport, available);
	return tcp_is_sound(transport, available);
}
