// Protocol headers as they are on the wire. Fields of several bytes are in network order.
#pragma once

#include "base.h"

#define ETHERTYPE_IPV4 swap16(0x0800)
#define ETHERTYPE_IPV6 swap16(0x86dd)
#define ETHERTYPE_VLAN swap16(0x8100)
#define ETHERTYPE_QINQ swap16(0x88a8)

#define ETHERNET_BYTES 14
#define VLAN_BYTES 4
#define IPV4_BYTES 20
#define IPV6_BYTES 40
#define IPV6_MIN_MTU 1280
#define DEFAULT_TTL 64

#define IPV4_PLAIN 0x45 // version 4, no options
#define IPV4_DONT_FRAGMENT swap16(0x4000)
#define IPV4_MORE_FRAGMENTS swap16(0x2000)
#define IPV4_FRAGMENT_OFFSET swap16(0x1fff)
#define IPV6_MORE_FRAGMENTS swap16(0x0001)
#define IPV6_FRAGMENT_OFFSET swap16(0xfff8)

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

enum protocol {
	PROTOCOL_HOP_BY_HOP = 0,
	PROTOCOL_ICMP = 1,
	PROTOCOL_IPV4 = 4,
	PROTOCOL_TCP = 6,
	PROTOCOL_UDP = 17,
	PROTOCOL_IPV6 = 41,
	PROTOCOL_ROUTING = 43,
	PROTOCOL_FRAGMENT = 44,
	PROTOCOL_GRE = 47,
	PROTOCOL_AUTHENTICATION = 51,
	PROTOCOL_ICMPV6 = 58,
	PROTOCOL_DESTINATION_OPTIONS = 60,
};

enum icmp_type {
	ICMP_ECHO_REPLY = 0,
	ICMP_UNREACHABLE = 3,
	ICMP_ECHO_REQUEST = 8,
	ICMP_TIME_EXCEEDED = 11,
	ICMP_PARAMETER_PROBLEM = 12,
	ICMPV6_TOO_BIG = 2,
	ICMPV6_ECHO_REQUEST = 128, // types below this one are errors (RFC 4443, 2.1)
	ICMPV6_ECHO_REPLY = 129,
};

#define ICMP_FRAGMENTATION_NEEDED 4 // a code of ICMP_UNREACHABLE

// An IPv6 address, or an IPv4 address followed by zeros.
struct address {
	u64 words[2];
};

struct flow {
	struct address client;
	struct address vip;
	u32 ports; // the client's, then the VIP's, as on the wire
	u8 protocol;
	bool ipv6;
};

struct ethernet {
	u16 destination[3];
	u16 source[3];
	u16 type;
};

struct ipv4 {
	u8 version_length;
	u8 traffic_class;
	u16 length;
	u16 id;
	u16 fragment;
	u8 ttl;
	u8 protocol;
	u16 checksum;
	u32 source;
	u32 destination;
};

struct ipv6 {
	u32 version_class_label;
	u16 payload_length;
	u8 protocol;
	u8 ttl;
	struct address source;
	struct address destination;
};

// The first eight bytes of any extension header; the last two fields are the fragment header's.
struct ipv6_extension {
	u8 protocol;
	u8 length;
	u16 fragment;
	u32 id;
};

struct tcp {
	u32 ports;
	u32 sequence;
	u32 acknowledged;
	u8 data_offset;
	u8 flags;
	u16 window;
	u16 checksum;
	u16 urgent;
};

struct udp {
	u32 ports;
	u16 length;
	u16 checksum;
};

// With no checksum, key or sequence number (RFC 2784).
struct gre {
	u16 flags;
	u16 type;
};

struct icmp {
	u8 type;
	u8 code;
	u16 checksum;
	u32 rest;
};

INLINE u32 ip_header_bytes(bool ipv6)
{
	return ipv6 ? IPV6_BYTES : IPV4_BYTES;
}

INLINE u16 ethertype_of(bool ipv6)
{
	return ipv6 ? ETHERTYPE_IPV6 : ETHERTYPE_IPV4;
}

INLINE u8 ipv6_traffic_class(const struct ipv6 *ip)
{
	return swap32(ip->version_class_label) >> 20;
}

INLINE bool ipv6_version_is_right(const struct ipv6 *ip)
{
	return (ip->version_class_label & 0xf0) == 0x60;
}

INLINE bool same_address(const struct address *a, const struct address *b)
{
	return a->words[0] == b->words[0] && a->words[1] == b->words[1];
}

// The Internet checksum (RFC 1071) of data whose words add up to `sum`, which is below 2^47.
INLINE u16 checksum_of(u64 sum)
{
	u32 folded = (sum & 0xffff) + (sum >> 16);
	folded = (folded & 0xffff) + (folded >> 16);
	return ~(folded + (folded >> 16));
}

// A checksum after one of the words that it covers has changed (RFC 1624).
INLINE u16 checksum_after(u16 checksum, u16 old, u16 new)
{
	return checksum_of((u64)(u16)~checksum + (u16)~old + new);
}

// Writes a header with no options. It is for an atomic datagram (RFC 6864): DF is set, so the ID
// may be anything.
INLINE void write_ipv4(void *at, u32 source, u32 destination, u8 protocol, u8 traffic_class,
                       u16 length, u16 id)
{
	u32 *words = at;
	u32 first = IPV4_PLAIN | traffic_class << 8 | (u32)swap16(length) << 16;
	u32 second = (u32)IPV4_DONT_FRAGMENT << 16 | id;
	u32 third = DEFAULT_TTL | protocol << 8;

	words[0] = first;
	words[1] = second;
	words[2] = third | (u32)checksum_of((u64)first + second + third + source + destination)
	                           << 16;
	words[3] = source;
	words[4] = destination;
}

INLINE void write_ipv6(struct ipv6 *ip, struct address source, struct address destination,
                       u8 protocol, u8 traffic_class, u32 label, u16 payload_length)
{
	ip->version_class_label = swap32(6 << 28 | traffic_class << 20 | (label & 0xfffff));
	ip->payload_length = swap16(payload_length);
	ip->protocol = protocol;
	ip->ttl = DEFAULT_TTL;
	ip->source = source;
	ip->destination = destination;
}
