/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* All the programs are in one object, so that they share their maps and load or fail together. */
#include "cgroup/calls.h"
#include "cgroup/packets.h"
#include "include/btf_types.h"
#include "lib/control.h"
#include "tc/hooks.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";
