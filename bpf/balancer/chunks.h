// Tables and spans are carved out of chunks, which the daemon adds as it needs them. A place is an
// offset across all the chunks, in units of TABLE_ALIGNMENT; zero is no place.
#pragma once

#include "../common/spans.h"
#include "state.h"
#include "table.h"

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, u32);
} chunks SEC(".maps");

INLINE const struct chunk *chunk_of(u32 place)
{
	u32 index = place / (CHUNK_BYTES / TABLE_ALIGNMENT), zero = 0;
	void *map = place ? bpf_map_lookup_elem(&chunks, &index) : NULL;

	return map ? bpf_map_lookup_elem(map, &zero) : NULL;
}

// The key is the bytes of `first` and `second`, as an address is. No place gives zero.
OUTLINE u32 look_up_span(u32 place, u64 first, u64 second, u32 wide)
{
	const struct chunk *chunk = chunk_of(place);

	if (!chunk)
		return 0;
	const struct table *header = in_chunk(chunk, place * TABLE_ALIGNMENT);
	u32 at = place * TABLE_ALIGNMENT + sizeof(*header);
	struct span_key key = address_key(first, second);

	return wide ? search_spans(chunk->bytes, CHUNK_BYTES, at, header->members / 5, &key, true)
	            : search_spans(chunk->bytes, CHUNK_BYTES, at, header->members / 2, &key, false);
}

INLINE u32 look_up_address(const u32 places[2], const struct address *address, bool ipv6)
{
	return look_up_span(ipv6 ? READ_ONCE(places[1]) : READ_ONCE(places[0]), address->words[0],
	                    address->words[1], ipv6);
}
