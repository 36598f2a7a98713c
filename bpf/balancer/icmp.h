// The two answers that the balancer gives in a VIP's name: echo reply and "too big". Both go back
// to the router that sent the frame, under the VLAN tags that it came with.
#pragma once

#include "../common/parse.h"
#include "state.h"

// As much of the packet as an error may hold (RFC 1812, 4.3.2.3; RFC 4443, 2.4).
#define IPV4_QUOTE_BYTES (576 - IPV4_BYTES - sizeof(struct icmp))
#define IPV6_QUOTE_BYTES (IPV6_MIN_MTU - IPV6_BYTES - sizeof(struct icmp))
#define ICMP_WINDOW_SHIFT 28 // sixteen windows to a tick, so eight a second

struct link_header {
	struct ethernet ethernet;
	u16 tags[MAX_VLAN_TAGS * 2];
};

INLINE bool load_reversed_link(struct xdp_md *ctx, struct link_header *link)
{
	if (bpf_xdp_load_bytes(ctx, 0, link, sizeof(*link)))
		return false;
	for (int i = 0; i < 3; i++) {
		u16 word = link->ethernet.source[i];

		link->ethernet.source[i] = link->ethernet.destination[i];
		link->ethernet.destination[i] = word;
	}
	return true;
}

// Nothing is sent to, or about, a group or an address that names no single host (RFC 1122, 3.2.2).
INLINE bool may_answer(const struct ip_packet *packet, const struct link_header *reversed)
{
	u8 first = packet->source.words[0];

	if ((reversed->ethernet.source[0] | reversed->ethernet.destination[0]) & 1)
		return false;
	if (packet->ipv6)
		return first != 0xff && packet->source.words[0];
	return first != 0 && first != 127 && first < 224;
}

INLINE bool reverse_ip(struct xdp_md *ctx, const struct ip_packet *packet)
{
	if (packet->ipv6) {
		struct address addresses[2] = {packet->destination, packet->source};
		u8 ttl = DEFAULT_TTL;

		return !bpf_xdp_store_bytes(ctx, packet->start + offsetof(struct ipv6, ttl), &ttl,
		                            1) &&
		       !bpf_xdp_store_bytes(ctx, packet->start + offsetof(struct ipv6, source),
		                            addresses, sizeof(addresses));
	}
	struct ipv4 ip;

	if (bpf_xdp_load_bytes(ctx, packet->start, &ip, sizeof(ip)))
		return false;
	ip.checksum = checksum_after(ip.checksum, ip.ttl, DEFAULT_TTL);
	ip.ttl = DEFAULT_TTL;
	ip.source = packet->destination.words[0];
	ip.destination = packet->source.words[0];
	return !bpf_xdp_store_bytes(ctx, packet->start, &ip, sizeof(ip));
}

// Turns the request round in place. A fragmented one is answered fragment by fragment.
OUTLINE int answer_ping(struct xdp_md *ctx, const struct ip_packet *packet)
{
	struct link_header link;
	struct icmp icmp;

	if (!packet || !load_reversed_link(ctx, &link) || !may_answer(packet, &link))
		return false;
	if (packet->fragment != LATER_FRAGMENT) {
		u8 reply = packet->ipv6 ? ICMPV6_ECHO_REPLY : ICMP_ECHO_REPLY;

		if (!load_payload(ctx, packet, &icmp, sizeof(icmp)))
			return false;
		// Of the two ways to write a zero checksum, only this one is right for all zeros.
		icmp.checksum = checksum_after(icmp.checksum, icmp.type, reply) ?: 0xffff;
		icmp.type = reply;
		if (bpf_xdp_store_bytes(ctx, packet->payload, &icmp, sizeof(icmp)))
			return false;
	}
	return reverse_ip(ctx, packet) &&
	       !bpf_xdp_store_bytes(ctx, 0, &link.ethernet, sizeof(link.ethernet));
}

INLINE bool spend_icmp_budget(struct counters *count)
{
	u64 window = clock_fine() >> ICMP_WINDOW_SHIFT;

	if (count->icmp_window != window) {
		count->icmp_window = window;
		count->icmp_spent = 0;
	}
	return count->icmp_spent++ < state.settings.icmp_budget;
}

INLINE u64 sum_words(const u32 *words, u32 bytes)
{
	u64 sum = 0;

#pragma clang loop unroll_count(2)
	for (u32 i = 0; i < bytes / sizeof(u32); i++)
		sum += words[i];
	return sum;
}

// Puts the IP and ICMP headers, and the link header, in front of the quote.
INLINE bool wrap_quote(struct xdp_md *ctx, const struct ip_packet *packet, bool ipv6, u32 mtu,
                       const struct link_header *link)
{
	const u32 message_bytes =
	        sizeof(struct icmp) + (ipv6 ? IPV6_QUOTE_BYTES : IPV4_QUOTE_BYTES);
	const u32 added = ip_header_bytes(ipv6) + sizeof(struct icmp);
	u64 start = packet->start;
	int excess = bpf_xdp_get_buff_len(ctx) - start - (message_bytes - sizeof(struct icmp));

	if (!within(&start, ETHERNET_BYTES, sizeof(*link)) || excess < 0 ||
	    bpf_xdp_adjust_tail(ctx, -excess) || bpf_xdp_adjust_head(ctx, -added) ||
	    bpf_xdp_store_bytes(ctx, 0, link, start))
		return false;

	void *ip = frame_start(ctx) + start;
	struct icmp *icmp = ip + ip_header_bytes(ipv6);
	u64 pseudo_header = 0;

	if ((void *)icmp + message_bytes > frame_end(ctx))
		return false;
	if (ipv6) {
		write_ipv6(ip, packet->destination, packet->source, PROTOCOL_ICMPV6, 0, 0,
		           message_bytes);
		*icmp = (struct icmp){.type = ICMPV6_TOO_BIG, .rest = swap32(mtu)};
		pseudo_header =
		        sum_words(ip + offsetof(struct ipv6, source), 2 * sizeof(struct address)) +
		        swap16(message_bytes) + swap16(PROTOCOL_ICMPV6);
	} else {
		write_ipv4(ip, packet->destination.words[0], packet->source.words[0], PROTOCOL_ICMP,
		           0, IPV4_BYTES + message_bytes, 0);
		*icmp = (struct icmp){ICMP_UNREACHABLE, ICMP_FRAGMENTATION_NEEDED, 0, swap32(mtu)};
	}
	icmp->checksum = checksum_of(pseudo_header + sum_words((u32 *)icmp, message_bytes));
	return true;
}

// Rewrites the frame into an error that gives `mtu`. Returns whether it is to be sent.
OUTLINE int answer_too_big(struct xdp_md *ctx, const struct ip_packet *packet, u32 mtu)
{
	struct counters *count = own_counters();
	struct link_header link;

	if (!packet || !count || !load_reversed_link(ctx, &link) || !may_answer(packet, &link))
		return false;
	if (!packet->ipv6 && packet->fragment == LATER_FRAGMENT) // RFC 1122, 3.2.2
		return false;
	if (!spend_icmp_budget(count)) {
		count->events[EVENT_TOO_BIG_RATE_LIMITED]++;
		return false;
	}
	if (packet->ipv6 ? !wrap_quote(ctx, packet, true, mtu, &link)
	                 : !wrap_quote(ctx, packet, false, mtu, &link))
		return false;
	count->events[EVENT_TOO_BIG_SENT]++;
	return true;
}
