/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A rate limit in one word. Two CPUs may race on it, which lets a little more through and no worse. */
#pragma once
#include "abi.h"

/* May one more go now, if they are to be `gap` nanoseconds apart after a burst? */
INLINE bool keeps_pace(u64 *paced_to, u64 gap, u64 burst)
{
	u64 now = bpf_ktime_get_boot_ns(), due = *paced_to;
	if (due > now + burst * gap)
		return false;
	*paced_to = (due > now ? due : now) + gap;
	return true;
}
