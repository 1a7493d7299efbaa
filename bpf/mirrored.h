/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* BTF holds only the types that a map or a function names. These are mirrored in Python too, and a test
 * compares the mirrors with the BTF. Nothing calls this function, so it is never loaded.
 */
#pragma once
#include "control.h"

struct mirrored {
	struct event event;
	struct request request;
	enum event_kind event_kind;
	enum network_list network_list;
	enum operation operation;
	enum path path;
	enum run_state run_state;
	enum sandbox_flag sandbox_flag;
	enum tally_kind tally_kind;
};

static __attribute__((used)) void keep_in_btf(struct mirrored *types)
{
}
