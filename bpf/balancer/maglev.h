// Looks a flow up in its service's Maglev table.
#pragma once

#include "chunks.h"
#include "decision.h"
#include "xxh64.h"

#define HASH_FEATURES (FEATURE_HASH_SOURCE | FEATURE_HASH_PORT)

INLINE u32 slot_of(u32 hash, u32 slots)
{
	return (u64)hash * slots >> 32;
}

// The high half of the hash that docs/hashing.md defines. A mode leaves fields out by zeroing them.
INLINE u32 maglev_hash(const struct decision *decision, u64 seed)
{
	struct flow flow = decision->flow;
	bool former = decision->features & FEATURE_FORMER_HASH && !(decision->tcp_flags & TCP_SYN);

	if (decision->features & (former ? FEATURE_FORMER_SOURCE : FEATURE_HASH_SOURCE))
		flow = (struct flow){.client = flow.client, .ipv6 = flow.ipv6};
	else if (decision->features & (former ? FEATURE_FORMER_PORT : FEATURE_HASH_PORT))
		flow = (struct flow){.ports = flow.ports & 0xffff0000};
	return xxh64_flow(&flow, seed) >> 32;
}

// The table of the client's subset, or else the service's. A subset that is down has none.
INLINE u32 table_for(struct decision *decision)
{
	if (decision->features & FEATURE_STEERING) {
		const struct policy *policy = policy_of(decision->service);
		u32 subset = look_up_address(policy->steering, &decision->flow.client,
		                             decision->flow.ipv6);
		u32 place = subset ? READ_ONCE(policy->subsets[bounded(subset - 1, SUBSETS)]) : 0;

		decision->steering = !subset ? UNSTEERED : place ? STEERED : FELL_BACK;
		if (place)
			return place;
	}
	return READ_ONCE(state.tables[bounded(decision->service, SERVICE_IDS)]);
}

// Returns the member that the table names, or zero if the service has no backend to offer.
INLINE u32 maglev_member(struct decision *decision)
{
	u32 place = table_for(decision);
	const struct chunk *chunk = chunk_of(place);

	if (!chunk)
		return 0;
	const struct table *table = in_chunk(chunk, place * TABLE_ALIGNMENT);
	u32 slot = slot_of(maglev_hash(decision, table->seed), table->slots);
	u32 members = place * TABLE_ALIGNMENT + sizeof(*table);
	u32 slots = members + table->members * sizeof(u32);
	u16 index = likely(table->members <= NARROW_MEMBERS)
	                    ? *(const u8 *)in_chunk(chunk, slots + slot)
	                    : *(const u16 *)in_chunk(chunk, slots + slot * sizeof(u16));

	return *(const u32 *)in_chunk(chunk, members + index * sizeof(u32));
}

// One copy, for the callers that are in no hurry.
OUTLINE u32 maglev_member_apart(struct decision *decision)
{
	return decision ? maglev_member(decision) : 0;
}
