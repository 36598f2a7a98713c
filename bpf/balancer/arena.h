// The arena holds Maglev tables, histories and spans. It is made of chunks, which the daemon adds
// as it needs them. An offset counts across all chunks, in units of TABLE_ALIGNMENT; zero means
// none.
#pragma once

#include "../common/spans.h"
#include "state.h"
#include "table.h"

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, u32);
} chunks SEC(".maps");

INLINE const struct chunk *chunk_of(u32 offset)
{
	u32 index = offset / (CHUNK_BYTES / TABLE_ALIGNMENT), zero = 0;
	void *map = offset ? bpf_map_lookup_elem(&chunks, &index) : NULL;

	return map ? bpf_map_lookup_elem(map, &zero) : NULL;
}

// The key is the bytes of `first` and `second`, as an address is. Offset zero gives zero.
OUTLINE u32 look_up_span(u32 offset, u64 first, u64 second, u32 wide)
{
	const struct chunk *chunk = chunk_of(offset);

	if (!chunk)
		return 0;
	const struct table *header = in_chunk(chunk, offset * TABLE_ALIGNMENT);
	u32 at = offset * TABLE_ALIGNMENT + sizeof(*header);
	struct span_key key = address_key(first, second);

	return wide ? search_spans(chunk->bytes, CHUNK_BYTES, at, header->members / 5, &key, true)
	            : search_spans(chunk->bytes, CHUNK_BYTES, at, header->members / 2, &key, false);
}

INLINE u32 look_up_address(const u32 offsets[2], const struct address *address, bool ipv6)
{
	return look_up_span(ipv6 ? READ_ONCE(offsets[1]) : READ_ONCE(offsets[0]), address->words[0],
	                    address->words[1], ipv6);
}
