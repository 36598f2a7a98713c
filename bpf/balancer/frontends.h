// Finds the service behind an address, in an open-addressed index that the daemon builds.
#pragma once

#include "arena.h"

INLINE u32 frontend_selector(bool ipv6, u8 protocol, u16 port)
{
	return port | protocol << 16 | (ipv6 ? 6 : 4) << 24;
}

INLINE bool frontend_is(const struct frontend *slot, const struct address *vip, bool ipv6,
                        u32 selector)
{
	return slot->selector == selector && slot->vip.words[0] == vip->words[0] &&
	       (!ipv6 || slot->vip.words[1] == vip->words[1]);
}

// The daemon fills a spare index and then switches to it, so a packet reads this once.
INLINE u64 current_index(void)
{
	return READ_ONCE(state.settings.frontend_index);
}

// Returns the service's ID, or zero.
INLINE u32 find_frontend(u64 index, const struct address *vip, bool ipv6, u32 selector)
{
	const u64 odd = 0x9e3779b97f4a7c15ULL;
	u64 key = (ipv6 ? swap32(vip->words[1] >> 32) + vip->words[1] * odd : 0) + vip->words[0];
	u64 hash = (key ^ key >> 32 ^ (u64)selector << 32) * odd;

	hash = (hash ^ hash >> 32) * odd;
	u32 home = index + ((hash & index) >> 32);
	const struct frontend *slot = &state.frontends[bounded(home, FRONTEND_SLOTS)];

	OPAQUE(slot);
	if (likely(frontend_is(slot, vip, ipv6, selector)))
		return slot->service;
#pragma nounroll
	for (u32 probe = 1; probe < FRONTEND_PROBES && slot->selector; probe++) {
		slot = &state.frontends[bounded(home + probe, FRONTEND_SLOTS)];
		if (frontend_is(slot, vip, ipv6, selector))
			return slot->service;
	}
	return 0;
}

// One VIP and one port, which is as specific as a frontend can be.
INLINE u32 find_exact(u64 index, const struct flow *flow)
{
	u32 selector = frontend_selector(flow->ipv6, flow->protocol, flow->ports >> 16);

	return find_frontend(index, &flow->vip, flow->ipv6, selector);
}

INLINE const struct ranges *ranges_of(u64 index)
{
	return &state.ranges[bounded(index / (FRONTEND_SLOTS / 2), 2)];
}

OUTLINE u32 find_service(const struct flow *flow)
{
	u64 index = current_index();
	u32 service = flow ? find_exact(index, flow) : 0;
	const struct ranges *ranges = ranges_of(index);

	if (service || !flow || !ranges->ports)
		return service;
	u32 class = look_up_address(ranges->addresses, &flow->vip, flow->ipv6);
	u32 key = class << 17 | (flow->protocol == PROTOCOL_UDP) << 16 | swap16(flow->ports >> 16);

	return class ? look_up_span(ranges->ports, swap32(key), 0, false) : 0;
}

OUTLINE int is_vip(const struct address *address, u32 ipv6)
{
	u64 index = current_index();

	return address && (find_frontend(index, address, ipv6, frontend_selector(ipv6, 0, 0)) ||
	                   look_up_address(ranges_of(index)->addresses, address, ipv6));
}
