// Reads a Maglev table. Compiled into the XDP program and into the daemon's native library.
#pragma once

#include "layout.h"
#include "xxh64.h"

INLINE const void *in_chunk(const struct chunk *chunk, u32 byte)
{
	return chunk->bytes + bounded(byte, CHUNK_BYTES);
}

INLINE u32 slot_of(u32 hash, u32 slots)
{
	return (u64)hash * slots >> 32;
}

// The high half of the hash that docs/hashing.md defines. A mode leaves fields out by zeroing them.
// Copies of the flow would not fit on the stack: Linux 6.1 allows 512 bytes for a chain of calls.
INLINE u32 hash_in_mode(const struct flow *whole, bool by_source, bool by_port, u64 seed)
{
	struct flow flow = {};

	if (by_source) {
		flow.client = whole->client;
		flow.ipv6 = whole->ipv6;
	} else if (by_port) {
		flow.ports = whole->ports & 0xffff0000;
	} else {
		flow = *whole;
	}
	return xxh64_flow(&flow, seed) >> 32;
}

INLINE const struct table *table_at(const struct chunk *chunk, u32 offset)
{
	return in_chunk(chunk, offset * TABLE_ALIGNMENT);
}

INLINE u32 member_for_hash(const struct chunk *chunk, u32 offset, u32 hash)
{
	const struct table *table = table_at(chunk, offset);
	u32 slot = slot_of(hash, table->slots);
	u32 members = offset * TABLE_ALIGNMENT + sizeof(*table);
	u32 slots = members + table->members * sizeof(u32);
	u16 index = likely(table->members <= NARROW_MEMBERS)
	                    ? *(const u8 *)in_chunk(chunk, slots + slot)
	                    : *(const u16 *)in_chunk(chunk, slots + slot * sizeof(u16));

	return *(const u32 *)in_chunk(chunk, members + index * sizeof(u32));
}
