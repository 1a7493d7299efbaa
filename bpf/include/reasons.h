/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These are the reasons that the kernel gives. ebpf_egress/model/reasons.py holds the whole, append-only table. */
#pragma once
#include "include/base.h"

enum reason {
	ALLOWED = 0,
	ADDRESS_NOT_RESOLVED = 2,
	PROTOCOL_NOT_ALLOWED = 4,
	HOST_DENIED = 5,
	ADDRESS_GUARD = 6,
	RULE_EXPIRED = 7,
	RULE_DROPPED = 8,
	INBOUND_NOT_ALLOWED = 9,
	LOCAL_LISTENER = 10,
	SERVER_NAME_MISMATCH = 12,
	SERVER_NAME_MISSING = 13,
	NOT_TLS = 14,
	HELLO_TOO_LONG = 15,
	UNKNOWN_FLOW = 16,
	MALFORMED_PACKET = 17,
	FORGED_SOURCE = 18,
	RUN_ENDED = 19,
	BYTES_EXHAUSTED = 20,
	DESTINATIONS_EXHAUSTED = 21,
	NAMES_EXHAUSTED = 22,
	RULE_BYTES_EXHAUSTED = 23,
	WINDOW_OVER = 24,
	TABLE_FULL = 25,
	SERVICE_DOWN = 26,
	RATE_LIMITED = 28,
	RULE_REQUESTS_EXHAUSTED = 62,
	CLASS_BYTES_EXHAUSTED = 63,
	CLASS_DESTINATIONS_EXHAUSTED = 64,
};

/* After a refusal for one of these reasons, the run is over. A test compares them with TERMINAL_REASONS in
 * ebpf_egress/model/dimensions.py.
 */
INLINE bool ends_run(enum reason reason)
{
	switch (reason) {
	case RUN_ENDED:
	case BYTES_EXHAUSTED:
	case DESTINATIONS_EXHAUSTED:
	case NAMES_EXHAUSTED:
	case RULE_BYTES_EXHAUSTED:
	case RULE_REQUESTS_EXHAUSTED:
	case CLASS_BYTES_EXHAUSTED:
	case CLASS_DESTINATIONS_EXHAUSTED:
	case WINDOW_OVER:
		return true;
	default:
		return false;
	}
}
