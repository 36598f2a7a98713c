// Works out who has owned each slot of a service's table lately; see `struct history`.
#include "../bpf/common/tunnel.h"

struct move {
	u32 slot;
	u32 owner; // an index into the older table's backends
};

// Lists the slots whose owner in `older` is not their owner in `newer`. `renumbered` gives the
// index in `newer` of each backend of `older`.
u32 history_compare(const u16 *older, const u16 *newer, u32 slots, const u16 *renumbered,
                    struct move *moves)
{
	u32 count = 0;

	for (u32 slot = 0; slot < slots; slot++) {
		moves[count] = (struct move){slot, older[slot]};
		count += renumbered[older[slot]] != newer[slot];
	}
	return count;
}

// `rows` has MAX_CANDIDATES owners a slot, where zero is nobody.
void history_begin(u16 *rows, const u16 *table, u32 slots, const u16 *numbers)
{
	for (u32 slot = 0; slot < slots; slot++)
		rows[slot * MAX_CANDIDATES] = numbers[table[slot]];
}

// Appends each move's owner to its slot's row, unless it is there or the row is full. Returns the
// length of the longest row that grew.
u32 history_extend(u16 *rows, const struct move *moves, u32 count, const u16 *numbers)
{
	u32 depth = 0;

	for (const struct move *move = moves; move < moves + count; move++) {
		u16 *row = &rows[move->slot * MAX_CANDIDATES], owner = numbers[move->owner];
		u32 rank = 0;

		while (rank < MAX_CANDIDATES && row[rank] && row[rank] != owner)
			rank++;
		if (owner && rank < MAX_CANDIDATES && !row[rank]) {
			row[rank] = owner;
			depth = rank < depth ? depth : rank + 1;
		}
	}
	return depth;
}

// Cuts each row down to `depth` owners, in place.
void history_pack(u16 *rows, u32 slots, u32 depth)
{
	for (u32 slot = 0; slot < slots; slot++)
		for (u32 rank = 0; rank < depth; rank++)
			WRITE_ONCE(rows[slot * depth + rank], rows[slot * MAX_CANDIDATES + rank]);
}
