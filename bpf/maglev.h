// Looks a flow up in its service's Maglev table.
#pragma once

#include "state.h"
#include "xxh64.h"

// Tables are carved out of chunks, which the daemon adds as it needs them.
struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, u32);
} chunks SEC(".maps");

INLINE const void *in_chunk(const struct chunk *chunk, u32 offset)
{
	return chunk->bytes + bounded(offset, CHUNK_BYTES);
}

// Returns the member that the table names, or zero if the service has no backend to offer.
INLINE u32 maglev_member(u32 service, const struct flow *flow)
{
	u32 place = READ_ONCE(state.tables[bounded(service, SERVICE_IDS)]);
	u32 chunk_index = place / (CHUNK_BYTES / TABLE_ALIGNMENT);
	u32 zero = 0;

	void *map = place ? bpf_map_lookup_elem(&chunks, &chunk_index) : NULL;
	const struct chunk *chunk = map ? bpf_map_lookup_elem(map, &zero) : NULL;
	if (!chunk)
		return 0;

	const struct table *table = in_chunk(chunk, place * TABLE_ALIGNMENT);
	u32 members = place * TABLE_ALIGNMENT + sizeof(*table);
	u32 slots = members + table->members * sizeof(u32);
	u32 slot = (xxh64_flow(flow, table->seed) >> 32) * table->slots >> 32;
	u16 index = *(const u16 *)in_chunk(chunk, slots + slot * sizeof(u16));

	return *(const u32 *)in_chunk(chunk, members + index * sizeof(u32));
}
