/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This token bucket is one word: the time at which it will be full again. Two CPUs may race on it, which only lets a
 * little more through.
 */
#pragma once
#include "include/base.h"

/* Take a token if there is one. The bucket holds `burst` tokens, and gains one each `gap` nanoseconds. */
INLINE bool take_token(u64 *full_at, u64 gap, u64 burst)
{
	u64 now = bpf_ktime_get_boot_ns(), due = *full_at;
	if (due > now + burst * gap)
		return false;
	*full_at = (due > now ? due : now) + gap;
	return true;
}
