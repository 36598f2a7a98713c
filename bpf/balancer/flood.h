// Notices a SYN flood, and spares the connection table its SYNs.
//
// A CPU's score rises for each SYN that it stores, and much more if that evicts another unconfirmed
// flow. It falls for each handshake that completes, so it stays low while the clients are real.
// Past the limit, entries last too short a time to be worth their cache miss.
#pragma once

#include "state.h"

#define FLOOD_SCORE (1 << 19)
#define FLOOD_EVICTION 32       // what an eviction adds, and a completed handshake takes off
#define FLOOD_RETRIAL (1 << 14) // the benefit of the doubt, after a tick of flood

// A real client's next packet hashes to the same backend, and makes the entry then; unless it finds
// an entry of an earlier connection that is displaced, which names another member than the hash now
// does. After a table has changed, the daemon's next sweep marks those in a filter, which is small
// enough to stay in the cache. Until that sweep, the service takes no short cut.
INLINE bool may_skip_table(u32 service, const struct flow *flow, struct counters *count)
{
	u32 now = clock_now();

	if (count->flood_tick != now) {
		bool lasting = count->flood_score >= FLOOD_SCORE && count->flood_tick + 1 == now;

		count->flood_tick = now;
		count->flood_score = lasting ? FLOOD_SCORE - FLOOD_RETRIAL : 0;
	}
	if (count->flood_score < FLOOD_SCORE)
		return false;

	u64 changed = READ_ONCE(state.changed_at[bounded(service, SERVICE_IDS)]);

	if (!changed)
		return true;
	if (changed != READ_ONCE(state.surveyed_at[bounded(service, SERVICE_IDS)]))
		return false;
	u32 bit = displaced_bit(flow_hash(flow, &state.secret));

	return !(state.displaced[bounded(bit / 8, DISPLACED_BITS / 8)] >> bit % 8 & 1);
}
