// XXH64 of a 5-tuple, laid out as docs/hashing.md defines: 13 bytes for IPv4, 37 for IPv6.
#pragma once

#include "flow_table.h"

#define XXH_PRIME1 0x9e3779b185ebca87ULL
#define XXH_PRIME2 0xc2b2ae3d27d4eb4fULL
#define XXH_PRIME3 0x165667b19e3779f9ULL
#define XXH_PRIME4 0x85ebca77c2b2ae63ULL
#define XXH_PRIME5 0x27d4eb2f165667c5ULL

INLINE u64 rotate(u64 word, int bits)
{
	return word << bits | word >> (64 - bits);
}

INLINE u64 xxh_round(u64 accumulator, u64 lane)
{
	return rotate(accumulator + lane * XXH_PRIME2, 31) * XXH_PRIME1;
}

INLINE u64 xxh_merge(u64 hash, u64 accumulator)
{
	return (hash ^ xxh_round(0, accumulator)) * XXH_PRIME1 + XXH_PRIME4;
}

INLINE u64 xxh_ipv6_addresses(const struct flow *flow, u64 seed)
{
	u64 a = xxh_round(seed + XXH_PRIME1 + XXH_PRIME2, flow->client.words[0]);
	u64 b = xxh_round(seed + XXH_PRIME2, flow->client.words[1]);
	u64 c = xxh_round(seed, flow->vip.words[0]);
	u64 d = xxh_round(seed - XXH_PRIME1, flow->vip.words[1]);
	u64 hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);

	return xxh_merge(xxh_merge(xxh_merge(xxh_merge(hash, a), b), c), d) + 37;
}

INLINE u64 xxh_ipv4_addresses(const struct flow *flow, u64 seed)
{
	u64 hash = (seed + XXH_PRIME5 + 13) ^ xxh_round(0, ipv4_addresses(flow));

	return rotate(hash, 27) * XXH_PRIME1 + XXH_PRIME4;
}

INLINE u64 xxh64_flow(const struct flow *flow, u64 seed)
{
	u64 hash = flow->ipv6 ? xxh_ipv6_addresses(flow, seed) : xxh_ipv4_addresses(flow, seed);

	hash = rotate(hash ^ flow->ports * XXH_PRIME1, 23) * XXH_PRIME2 + XXH_PRIME3;
	hash = rotate(hash ^ flow->protocol * XXH_PRIME5, 11) * XXH_PRIME1;
	hash = (hash ^ hash >> 33) * XXH_PRIME2;
	hash = (hash ^ hash >> 29) * XXH_PRIME3;
	return hash ^ hash >> 32;
}
