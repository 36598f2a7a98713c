// A filter that drops UDP by its source port, as against a reflection attack: always that of
// memcached, or -DALWAYS=PORT, and those in the map `ports`. It reads untagged frames with no IPv4
// options or IPv6 extension headers, and passes the rest.
//
// Give lbctl this file, for BCC to compile, or an object. See docs/filters.md.
#include <linux/bpf.h>

#ifndef ALWAYS
#define ALWAYS 11211
#endif

// The keys are ports, in the host's byte order. Each value counts the packets dropped.
#ifdef BPF_HASH // which only BCC defines
BPF_HASH(ports, __u16, __u64, 1024);
#else
struct {
	int (*type)[BPF_MAP_TYPE_HASH];
	int (*max_entries)[1024];
	__u16 *key;
	__u64 *value;
} ports __attribute__((section(".maps"), used));

static void *(*const map_lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;

__attribute__((section("xdp.frags")))
#endif
int reflection(struct xdp_md *ctx)
{
	__u8 *frame = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	__u8 *ip = frame + 14, *udp;

	if (ip + 20 > end)
		return XDP_PASS;
	__u16 type = frame[12] << 8 | frame[13], fragment_offset = (ip[6] & 0x1f) << 8 | ip[7];
	if (type == 0x0800 && ip[0] == 0x45 && ip[9] == 17 && !fragment_offset)
		udp = ip + 20;
	else if (type == 0x86dd && ip[6] == 17)
		udp = ip + 40;
	else
		return XDP_PASS;
	if (udp + 8 > end)
		return XDP_PASS;

	__u16 port = udp[0] << 8 | udp[1];
#ifdef BPF_HASH
	__u64 *dropped = ports.lookup(&port);
#else
	__u64 *dropped = map_lookup(&ports, &port);
#endif
	if (dropped)
		__sync_fetch_and_add(dropped, 1);
	return dropped || port == ALWAYS ? XDP_DROP : XDP_PASS;
}
