// What balancers and agents agree on. docs/second-chance.md defines the format.
#pragma once

#include "wire.h"

#define GUE_PORT swap16(6080)

// The outer header says whether the packet's service has second chance, at no cost in bytes.
#define IPV4_MARK swap16(0x1bc7) // the ID
#define IPV6_MARK (1 << 19)      // a bit of the flow label

#define MAX_CANDIDATES 8
#define MAX_TUNNEL_BYTES 256 // of all the headers before a client's packet

// GUE reads the top two bits as its variant 2, which it must drop. The rest is the version.
#define CHANCE_VERSION 0x81

// Follows the UDP header. `count` addresses follow it, and then the client's packet.
struct chance {
	u8 version;
	u8 address_bytes; // 4, or 16 with IPv4 addresses mapped (RFC 4291, 2.5.5.2)
	u8 count;
	u8 next; // the index of the address to try next; it only ever rises
};

#define IPV4_MAPPED 0xffff0000 // the third 32 bits of such an address
