/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Every program, in one object, so that they share their maps and load or fail together. */
#include "cgroup_calls.h"
#include "cgroup_packets.h"
#include "control.h"
#include "link_hooks.h"
#include "mirrored.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";
