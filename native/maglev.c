// Fills a Maglev table (Eisenbud et al., NSDI 2016, section 3.4) as docs/hashing.md defines it.
#include "../bpf/common/base.h"

// Searching for the last few free slots would take half of all the probes, so these are listed.
#define LAST_SLOTS 128
#define WIDEST 8

struct backend {
	u32 next; // the next slot on its preference list
	u32 skip;
	u32 quota;
	u32 index;
};

struct filling {
	u8 *taken; // twice over, so that a probe need not wrap round
	u32 size;
	u32 free;
	u32 last[LAST_SLOTS];
};

INLINE u32 step(u32 slot, u32 skip, u32 size)
{
	return smaller(slot + skip, slot + skip - size); // the second wraps round if it is negative
}

// Probes `width` slots at a time, since whether one is taken cannot be predicted.
INLINE u32 search(const struct filling *table, const struct backend *backend, const int width)
{
	u32 size = table->size, offsets[WIDEST + 1] = {0, backend->skip};

#pragma unroll
	for (int i = 2; i <= width; i++)
		offsets[i] = step(offsets[i / 2], offsets[i - i / 2], size);
	for (u32 slot = backend->next;; slot = step(slot, offsets[width], size)) {
		const u8 *taken = table->taken + slot;
		u32 busy = 0;

#pragma unroll
		for (int i = width - 1; i >= 0; i--)
			busy = 2 * busy + taken[offsets[i]];
		if (busy != (1 << width) - 1)
			return step(slot, offsets[__builtin_ctz(~busy)], size);
	}
}

// By Fermat's little theorem.
static u64 inverse(u64 number, u64 prime)
{
	u64 result = 1;

	for (u64 power = prime - 2; power; power >>= 1, number = number * number % prime)
		if (power & 1)
			result = result * number % prime;
	return result;
}

// A slot is (slot - next) / skip steps down the backend's list. The nearest is the one.
static u32 take_listed(struct filling *table, const struct backend *backend)
{
	u64 size = table->size, per_slot = inverse(backend->skip, size), fewest = size;
	u32 nearest = 0;

	for (u32 i = 0; i < table->free; i++) {
		u64 steps = (table->last[i] + size - backend->next) * per_slot % size;

		if (steps < fewest) {
			fewest = steps;
			nearest = i;
		}
	}
	u32 slot = table->last[nearest];
	table->last[nearest] = table->last[table->free - 1];
	return slot;
}

INLINE u32 take(struct filling *table, const struct backend *backend)
{
	if (unlikely(table->free == smaller(table->size, LAST_SLOTS)))
		for (u32 slot = 0, listed = 0; listed < table->free; slot++)
			if (!table->taken[slot])
				table->last[listed++] = slot;

	u32 slot = table->free <= LAST_SLOTS       ? take_listed(table, backend)
	           : table->free > table->size / 2 ? search(table, backend, WIDEST / 2)
	                                           : search(table, backend, WIDEST);

	table->taken[slot] = table->taken[slot + table->size] = 1;
	table->free--;
	return slot;
}

// The backends take turns, each at its most preferred free slot, and drop out when their quota is
// met. `size` is prime, and the quotas are positive and add up to it. `taken` is 2 * `size` zero
// bytes. `backends` is used up.
void maglev_fill(u16 *slots, u8 *taken, u32 size, struct backend *backends, u32 count)
{
	struct filling table;

	table.taken = taken;
	table.size = table.free = size;
	while (count) {
		u32 left = 0;

		for (u32 turn = 0; turn < count; turn++) {
			struct backend backend = backends[turn];
			u32 slot = take(&table, &backend);

			slots[slot] = backend.index;
			backend.next = step(slot, backend.skip, size);
			backends[left] = backend;
			left += --backends[left].quota > 0;
		}
		count = left;
	}
}
