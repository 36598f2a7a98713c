// A service's defences: lists of clients, and a limit on new flows.
#pragma once

#include "arena.h"
#include "decision.h"

#define BURST_NANOSECONDS 1000000000ULL

INLINE enum access access_of(const struct decision *decision)
{
	return look_up_address(policy_of(decision->service)->access, &decision->flow.client,
	                       decision->flow.ipv6);
}

// A token bucket in one word that all CPUs share: each new flow puts `flows_due` an interval later,
// and it may run a second ahead of the clock. Refusing writes nothing, so a flood causes no
// contention.
INLINE bool within_limit(struct policy *policy)
{
	u64 now = bpf_ktime_get_coarse_ns(), due = READ_ONCE(policy->flows_due);
	u64 interval = READ_ONCE(policy->flow_interval);

	if (due + interval > now + BURST_NANOSECONDS)
		return false;
	if (due >= now || !__sync_bool_compare_and_swap(&policy->flows_due, due, now + interval))
		__sync_fetch_and_add(&policy->flows_due, interval);
	return true;
}
