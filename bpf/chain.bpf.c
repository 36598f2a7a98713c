// Runs several unmodified XDP programs on one hook, each only if those before it said XDP_PASS.
// It is attached only while there is more than one.
#include "common/kernel.h"

#define MAX_STAGES 18

HELPER(long, tail_call, void *ctx, void *programs, u32 index);

struct stage_counters {
	u64 verdicts[8]; // by enum xdp_action; a cache line for each CPU
};

const volatile u32 last_stage;

struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_PROG_ARRAY);
	MAP_NUMBER(max_entries, MAX_STAGES);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, u32);
} stages SEC(".maps");

// For each stage that is counted, an array of stage_counters by CPU.
struct {
	MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	MAP_NUMBER(max_entries, MAX_STAGES);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, u32);
} counters SEC(".maps");

// The kernel makes a direct jump of a tail call to a constant slot, which spares a retpoline.
// The compiler would merge such calls into one, if they were written in C.
INLINE void jump(struct xdp_md *ctx, const u32 slot)
{
	asm volatile("r1 = %0; r2 = %1; r3 = %2; call %3"
	             :
	             : "r"(ctx), "r"(&stages), "i"(slot), "i"(BPF_FUNC_tail_call)
	             : "r0", "r1", "r2", "r3", "r4", "r5");
}

// A tail call replaces only this function, so the stage's verdict is returned to its caller.
// Were it static, or its result plain, the verifier or the compiler would take it always to pass.
OUTLINE int run_stage(struct xdp_md *ctx, u32 stage)
{
	int verdict = XDP_PASS;

#pragma unroll
	for (u32 slot = 0; slot < MAX_STAGES - 1; slot++)
		if (slot == stage)
			jump(ctx, slot);
	OPAQUE(verdict);
	return verdict;
}

INLINE void count(u32 stage, u64 verdict)
{
	void *by_cpu = bpf_map_lookup_elem(&counters, &stage);
	if (!by_cpu)
		return;

	u32 cpu = bpf_get_smp_processor_id();
	struct stage_counters *own = bpf_map_lookup_elem(by_cpu, &cpu);
	OPAQUE(verdict);
	if (own)
		own->verdicts[verdict <= XDP_REDIRECT ? verdict : XDP_ABORTED]++;
}

SEC("xdp.frags")
int lbctl_chain(struct xdp_md *ctx)
{
	for (u32 stage = 0; stage < last_stage; stage++) {
		u32 verdict = run_stage(ctx, stage);

		count(stage, verdict);
		if (verdict != XDP_PASS)
			return verdict;
	}
	bpf_tail_call(ctx, &stages, last_stage);
	return XDP_PASS;
}
