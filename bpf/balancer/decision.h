// What is known of a frame, and decided for it, once it has left the common path.
#pragma once

#include "../common/parse.h"
#include "headers.h"

enum steering {
	UNSTEERED,
	STEERED,
	FELL_BACK,
};

struct decision {
	struct flow flow; // without ports in a later fragment
	u32 verdict;
	u32 service;
	u32 features;
	u32 member;
	u32 entropy;
	u32 sequence;
	u8 tcp_flags;
	bool has_data;
	u8 steering;
	bool sampled;
	bool icmp_error;
	bool has_more_fragments;
	bool named; // by a QUIC connection ID
};

// Kept off the stack, where a whole chain of calls has 512 bytes between them.
struct scratch {
	struct ip_packet packet;
	struct ip_packet quote;
	struct decision decision;
	struct candidates candidates;
	struct headers headers;
};

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	MAP_NUMBER(max_entries, 1);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, struct scratch);
} scratch SEC(".maps");

INLINE struct scratch *own_scratch(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&scratch, &zero);
}
