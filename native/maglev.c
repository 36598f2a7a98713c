// Fills a Maglev table (Eisenbud et al., NSDI 2016, section 3.4) as docs/hashing.md defines it.
#include "../bpf/common/base.h"

// Searching for the last few free slots would take half of all the probes, so these are listed.
#define LAST_SLOTS 192
#define MOST_PROBES 8

struct backend {
	u32 next; // the next slot on its preference list
	u32 quota;
	u32 index;
	u32 skips[MOST_PROBES + 1]; // the multiples of its skip, of which the caller sets skips[1]
};

struct filling {
	u16 *slots;
	u8 *taken; // twice over, so that a probe need not wrap round
	u32 size;
	u32 free;
};

INLINE u32 wrapped(u32 slot, u32 size)
{
	return slot < size ? slot : slot - size;
}

// Probes several slots at a time, since whether one is taken cannot be predicted.
INLINE void take_next(const struct filling *table, struct backend *backend, int probes)
{
	const u32 *skips = backend->skips;
	u32 size = table->size, slot = backend->next, busy;

	for (;; slot = wrapped(slot + skips[probes], size)) {
		const u8 *taken = table->taken + slot;

		busy = 0;
#pragma unroll
		for (int i = probes - 1; i >= 0; i--)
			busy = 2 * busy + taken[i ? skips[i] : 0];
		if (busy != (1u << probes) - 1)
			break;
	}
	slot = wrapped(slot + skips[__builtin_ctz(~busy)], size);
	table->taken[slot] = table->taken[slot + size] = 1;
	table->slots[slot] = backend->index;
	backend->next = wrapped(slot + skips[1], size);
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

// A slot is (slot - next) / skip steps down the backend's list, modulo the size. The nearest is the
// one. Steps are compared as fractions of the size, which wrap round with no division. 43 bits of
// fraction keep their order in the largest table, and the bits below hold the place in `last`.
static void take_listed(const struct filling *table, const struct backend *backend, u32 *last)
{
	u64 size = table->size, fewest = ~0ULL;
	u64 per_slot = ((inverse(backend->skips[1], size) << 43) / size + 1) << (64 - 43);

	for (u32 i = 0; i < table->free; i++)
		fewest = smaller(fewest, (last[i] + size - backend->next) * per_slot | i);
	u16 nearest = fewest;

	table->slots[last[nearest]] = backend->index;
	last[nearest] = last[table->free - 1];
}

// Takes `rounds` off each quota, and returns how many backends still have some.
static u32 drop_out(struct backend *backends, u32 count, u32 rounds)
{
	u32 left = 0;

	for (u32 turn = 0; turn < count; turn++)
		if ((backends[turn].quota -= rounds))
			backends[left++] = backends[turn];
	return left;
}

INLINE void take_turns(const struct filling *table, struct backend *backends, u32 count, int probes)
{
	for (struct backend *backend = backends; backend < backends + count; backend++)
		take_next(table, backend, probes);
}

// Whole rounds, until few slots are left. Returns how many backends are still in.
static u32 fill_most(struct filling *table, struct backend *backends, u32 count)
{
	while (table->free > LAST_SLOTS) {
		const struct filling fixed = *table;
		u32 rounds = (table->free - LAST_SLOTS + count - 1) / count;

		for (u32 turn = 0; turn < count; turn++)
			rounds = smaller(rounds, backends[turn].quota);
		for (u32 round = 0; round < rounds; round++)
			if (fixed.free - round * count > fixed.size / 3)
				take_turns(&fixed, backends, count, MOST_PROBES / 2);
			else
				take_turns(&fixed, backends, count, MOST_PROBES);
		table->free -= rounds * count;
		count = drop_out(backends, count, rounds);
	}
	return count;
}

// The backends take turns, each at its most preferred free slot, and drop out when their quota is
// met. `size` is prime, and the quotas are positive and add up to it. `taken` is 2 * `size` zero
// bytes. `backends` is used up.
void maglev_fill(u16 *slots, u8 *taken, u32 size, struct backend *backends, u32 count)
{
	struct filling table = {slots, taken, size, size};
	u32 last[LAST_SLOTS];

	for (u32 turn = 0; turn < count; turn++)
		for (u32 *skips = backends[turn].skips, i = 2; i <= MOST_PROBES; i++)
			skips[i] = wrapped(skips[i - 1] + skips[1], size);
	count = fill_most(&table, backends, count);

	for (u32 slot = 0, listed = 0; listed < table.free; slot++)
		if (slot + 8 <= size && *(u64 *)(taken + slot) == 0x0101010101010101)
			slot += 7;
		else if (!taken[slot])
			last[listed++] = slot;
	for (; count; count = drop_out(backends, count, 1))
		for (u32 turn = 0; turn < count; turn++, table.free--)
			take_listed(&table, &backends[turn], last);
}
