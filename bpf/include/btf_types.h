/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* BTF holds only the types that a map or a function names. Python repeats the types below too, and a test compares its
 * copies with the BTF. Nothing calls this function, so it is never loaded.
 */
#pragma once
#include "lib/control.h"

struct btf_types {
	struct event event;
	struct control_request request;
	enum event_kind event_kind;
	enum network_list network_list;
	enum operation operation;
	enum flow_path path;
	enum run_state run_state;
	enum sandbox_flag sandbox_flag;
	enum tally_kind tally_kind;
};

static __attribute__((used)) void keep_in_btf(struct btf_types *types)
{
}
