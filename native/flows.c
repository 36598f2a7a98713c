// The daemon's view of a connection table that the XDP program is using at the same time.
#include "../bpf/balancer/layout.h"

static struct bucket *bucket_at(const struct flow_view *view, u32 index)
{
	u64 stride = view->ipv6 ? sizeof(struct bucket6) : sizeof(struct bucket);

	return (struct bucket *)(view->buckets + index * stride);
}

static const u16 *timeouts_of(const struct flow_view *view, u8 protocol)
{
	return view->state->settings.timeouts.ticks[protocol == PROTOCOL_UDP];
}

static u8 protocol_of(const struct flow_view *view, u64 detail)
{
	return view->state->members[entry_member(detail)].protocol;
}

// Whether the next packet of the flow would follow this entry.
static bool is_live(const struct flow_view *view, u64 detail)
{
	return view->state->members[entry_member(detail)].keeps_flows_of &&
	       !entry_expired(detail, timeouts_of(view, protocol_of(view, detail)), view->now);
}

static void describe(const struct flow_view *view, u64 detail, struct flow_row *row)
{
	u32 age = entry_age(detail, view->now);

	row->member = entry_member(detail);
	row->state = entry_state(detail);
	row->idle_ticks = age ? age - 1 : 0;
}

// Recovers the flow of a live entry. A torn entry decodes to a flow that belongs elsewhere.
static bool decode(const struct flow_view *view, u32 index, int way, struct flow *flow, u64 *detail)
{
	const struct flow_secret *secret = &view->state->secret;
	struct bucket *bucket = bucket_at(view, index);

	*detail = READ_ONCE(bucket->entries[way].detail);
	if (!*detail || !is_live(view, *detail))
		return false;
	*flow = (struct flow){
	        .ports = *detail, .protocol = protocol_of(view, *detail), .ipv6 = view->ipv6};
	u64 opened =
	        READ_ONCE(bucket->entries[way].sealed) ^ flow_seal(*detail, flow->protocol, secret);
	if (view->ipv6) {
		flow->client = ((struct bucket6 *)bucket)->addresses[way][0];
		flow->vip = ((struct bucket6 *)bucket)->addresses[way][1];
		return opened == flow_hash(flow, secret);
	}
	flow->client.words[0] = (u32)opened;
	flow->vip.words[0] = opened >> 32;
	u64 hash = flow_hash(flow, secret);
	return index == first_bucket(hash, view->mask) || index == second_bucket(hash, view->mask);
}

// Completes a row of which `flow` is set. Its member may no longer keep flows.
bool flows_find(const struct flow_view *view, struct flow_row *row)
{
	const struct flow_secret *secret = &view->state->secret;
	const struct flow *flow = &row->flow;
	u64 hash = flow_hash(flow, secret), detail;

	if (!bucket_find(bucket_at(view, first_bucket(hash, view->mask)), flow, hash, secret,
	                 &detail) &&
	    !bucket_find(bucket_at(view, second_bucket(hash, view->mask)), flow, hash, secret,
	                 &detail))
		return false;
	describe(view, detail, row);
	return row->member && !entry_expired(detail, timeouts_of(view, flow->protocol), view->now);
}

// Lists the live flows of `count` buckets. `rows` has room for all their entries.
u32 flows_list(const struct flow_view *view, u32 first, u32 count, struct flow_row *rows)
{
	u32 found = 0;
	u64 detail;

	for (u32 index = first; index < first + count; index++)
		for (int way = 0; way < WAYS; way++)
			if (decode(view, index, way, &rows[found].flow, &detail))
				describe(view, detail, &rows[found++]);
	return found;
}

// Empties the entries of `count` buckets that have expired, before their stamps come round again,
// and those of unlisted members, whose IDs are then free. Adds each member's open flows to
// `per_member`, and returns the number of entries left.
u32 flows_sweep(const struct flow_view *view, u32 first, u32 count, u32 *per_member)
{
	u32 left = 0;

	for (u32 index = first; index < first + count; index++) {
		for (int way = 0; way < WAYS; way++) {
			struct flow_entry *entry = &bucket_at(view, index)->entries[way];
			u64 detail = READ_ONCE(entry->detail);

			if (!detail)
				continue;
			const struct member *member = &view->state->members[entry_member(detail)];
			if (!member->listed ||
			    entry_expired(detail, timeouts_of(view, member->protocol), view->now)) {
				__sync_bool_compare_and_swap(&entry->detail, detail, 0);
				continue;
			}
			left++;
			if (member->keeps_flows_of && (member->protocol == PROTOCOL_UDP ||
			                               entry_state(detail) == FLOW_ESTABLISHED))
				per_member[entry_member(detail)]++;
		}
	}
	return left;
}

// Copies the live flows of `count` buckets that `to` does not have yet.
void flows_copy(const struct flow_view *from, u32 first, u32 count, const struct flow_view *to)
{
	const struct flow_secret *secret = &to->state->secret;
	struct flow_row row;
	u64 detail;

	for (u32 index = first; index < first + count; index++) {
		for (int way = 0; way < WAYS; way++) {
			if (!decode(from, index, way, &row.flow, &detail) || flows_find(to, &row))
				continue;
			u64 hash = flow_hash(&row.flow, secret);
			flow_insert(bucket_at(to, first_bucket(hash, to->mask)),
			            bucket_at(to, second_bucket(hash, to->mask)), &row.flow, hash,
			            detail, secret, timeouts_of(to, row.flow.protocol), to->now);
		}
	}
}
