// Looks a flow up in its service's Maglev table.
#pragma once

#include "arena.h"
#include "decision.h"

#define HASH_FEATURES (FEATURE_HASH_SOURCE | FEATURE_HASH_PORT)

INLINE u32 maglev_hash(const struct decision *decision, u64 seed)
{
	u32 features = decision->features;
	bool former = features & FEATURE_FORMER_HASH && !(decision->tcp_flags & TCP_SYN);

	return hash_in_mode(&decision->flow,
	                    features & (former ? FEATURE_FORMER_SOURCE : FEATURE_HASH_SOURCE),
	                    features & (former ? FEATURE_FORMER_PORT : FEATURE_HASH_PORT), seed);
}

// The table of the client's subset, or else the service's. A subset that is down has none.
INLINE u32 table_for(struct decision *decision)
{
	if (decision->features & FEATURE_STEERING) {
		const struct policy *policy = policy_of(decision->service);
		u32 subset = look_up_address(policy->steering, &decision->flow.client,
		                             decision->flow.ipv6);
		u32 offset = subset ? READ_ONCE(policy->subsets[bounded(subset - 1, SUBSETS)]) : 0;

		decision->steering = !subset ? UNSTEERED : offset ? STEERED : FELL_BACK;
		if (offset)
			return offset;
	}
	return READ_ONCE(state.tables[bounded(decision->service, SERVICE_IDS)]);
}

// Returns the member that the table names, or zero if the service has no backend to offer.
INLINE u32 maglev_member(struct decision *decision)
{
	u32 offset = table_for(decision);
	const struct chunk *chunk = chunk_of(offset);

	if (!chunk)
		return 0;
	return member_for_hash(chunk, offset, maglev_hash(decision, table_at(chunk, offset)->seed));
}

// One copy, for the callers that are in no hurry.
OUTLINE u32 maglev_member_apart(struct decision *decision)
{
	return decision ? maglev_member(decision) : 0;
}
