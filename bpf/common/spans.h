// Spans map every key to a value: a sorted list of entries, each a first key and the value from
// there on. Keys are numbers of one 32-bit word, or of four with the highest first. They serve for
// prefixes and ranges where a trie would not, since a whole list is replaced by one store.
#pragma once

#include "kernel.h"
#include "wire.h"

#define MAX_HALVINGS 20

struct span_key {
	u32 words[4];
};

INLINE struct span_key address_key(u64 first, u64 second)
{
	return (struct span_key){
	        {swap32(first), swap32(first >> 32), swap32(second), swap32(second >> 32)}};
}

// One if the key is below the entry's. A subtraction stands in for branches that nothing predicts.
INLINE u64 key_below(const struct span_key *key, const u32 *entry, bool wide)
{
	u64 borrow = 0;

#pragma unroll
	for (int word = wide ? 3 : 0; word >= 0; word--) {
		u64 difference = (u64)key->words[word] - entry[word] - borrow;

		OPAQUE(difference);
		borrow = difference >> 63;
		OPAQUE(borrow);
	}
	return borrow;
}

// The list is `count` entries at offset `at`, and its first key is zero. `size` is a power of two,
// and `memory` has room for an entry more than that.
INLINE u32 search_spans(const u8 *memory, u32 size, u32 at, u32 count, const struct span_key *key,
                        bool wide)
{
	const u32 words = wide ? 4 : 1, stride = (words + 1) * sizeof(u32);

#pragma nounroll
	for (int halving = 0; halving < MAX_HALVINGS && count > 1; halving++) {
		u32 step = count / 2 * stride;

		at += step & (key_below(key, (u32 *)(memory + bounded(at + step, size)), wide) - 1);
		count -= count / 2;
	}
	return ((u32 *)(memory + bounded(at, size)))[words];
}
