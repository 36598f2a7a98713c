// Fills a Maglev table (Eisenbud et al., NSDI 2016, section 3.4) as docs/hashing.md defines it.
#include "../bpf/base.h"

struct backend {
	u32 next; // the next slot on its preference list
	u32 skip;
	u32 quota;
	u32 index;
};

INLINE u32 step(u32 slot, u32 skip, u32 size)
{
	u32 wrapped = slot + skip - size;

	return (int)wrapped < 0 ? slot + skip : wrapped;
}

// The backends take turns, each at its most preferred free slot, and drop out when their quota is
// met. `size` is prime, and the quotas are positive and add up to it. `taken` is `size` zero bytes.
// `backends` is used up.
void maglev_fill(u16 *slots, u8 *taken, u32 size, struct backend *backends, u32 count)
{
	while (count) {
		u32 left = 0;

		for (u32 turn = 0; turn < count; turn++) {
			struct backend backend = backends[turn];
			u32 slot = backend.next;

			while (taken[slot])
				slot = step(slot, backend.skip, size);
			taken[slot] = 1;
			slots[slot] = backend.index;
			backend.next = step(slot, backend.skip, size);
			backends[left] = backend;
			left += --backends[left].quota > 0;
		}
		count = left;
	}
}
