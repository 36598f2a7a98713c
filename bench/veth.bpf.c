// For the whole-path benchmark: a sink that counts balanced packets, and the floor.
#include "../bpf/common/kernel.h"
#include "../bpf/common/wire.h"

#define BACKENDS swap16(0xc612) // 198.18.0.0/16
#define VIPS swap16(0xc613)     // 198.19.0.0/16

u64 delivered;

// The first half of an IPv4 packet's destination.
INLINE u16 *destination_network(struct xdp_md *ctx)
{
	struct ethernet *ethernet = frame_start(ctx);
	struct ipv4 *ip = (void *)(ethernet + 1);

	if ((void *)(ip + 1) > frame_end(ctx) || ethernet->type != ETHERTYPE_IPV4)
		return NULL;
	return (u16 *)&ip->destination;
}

// What comes back still addressed to a VIP has not been balanced.
SEC("xdp")
int sink(struct xdp_md *ctx)
{
	u16 *network = destination_network(ctx);

	if (!network || (*network != BACKENDS && *network != VIPS))
		return XDP_PASS;
	delivered += *network == BACKENDS;
	return XDP_DROP;
}

// The floor: sends each packet to a backend, deciding nothing.
SEC("xdp")
int bounce(struct xdp_md *ctx)
{
	u16 *network = destination_network(ctx);

	if (!network || *network != VIPS)
		return XDP_PASS;
	*network = BACKENDS;
	return XDP_TX;
}
