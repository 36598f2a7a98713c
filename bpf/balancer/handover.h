// XDP sends one frame for each that it receives, so a packet that must be split is passed up to
// the fragmenter, a TC program. This header takes the place of its link header on the way.
#pragma once

#include "../common/wire.h"

#define ETHERTYPE_HANDOVER swap16(0x88b5) // IEEE 802's local experimental type: GRO leaves it alone

struct handover {
	struct ethernet ethernet;
	u16 unused;
	u64 cookie; // a secret, so that a frame from the wire cannot pose as one of these
	u32 member;
	u32 entropy;
};
