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
#define TICK_NANOSECONDS 2000000000ULL

// A real client's next packet hashes to the same backend, and makes the entry then. That holds
// only while the service's table stands still and no entry from before its last change is left to
// mislead a reused 5-tuple, so a service that has changed lately takes no such short cut.
INLINE bool may_skip_table(u32 service, u32 now, struct counters *count)
{
	if (count->flood_tick != now) {
		bool lasting = count->flood_score >= FLOOD_SCORE && count->flood_tick + 1 == now;

		count->flood_tick = now;
		count->flood_score = lasting ? FLOOD_SCORE - FLOOD_RETRIAL : 0;
	}
	if (count->flood_score < FLOOD_SCORE)
		return false;

	u64 changed = READ_ONCE(state.changed_at[bounded(service, SERVICE_IDS)]);
	u64 settling = state.settings.timeouts.ticks[0][FLOW_CLOSING] * TICK_NANOSECONDS;
	return !changed || (s64)(bpf_ktime_get_coarse_ns() - changed) > (s64)settling;
}
