/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A ledger's end is copied to its descendants as it happens, so that a hook need read only its own run's state. */
#pragma once
#include "lib/charge.h"

INLINE struct lineage *lineage_of(u32 run)
{
	return bpf_map_lookup_elem(&lineages, &run);
}

static long end_if_descendant(void *map, const u32 *run, struct lineage *lineage, const u32 *ended)
{
	bool descends = false;
	for (int up = 0; up < MOST_ANCESTORS; up++)
		descends |= lineage->ancestors[up] == *ended;
	struct ledger *ancestor = descends ? bpf_map_lookup_elem(&ledgers, ended) : NULL;
	struct ledger *ledger = ancestor ? bpf_map_lookup_elem(&ledgers, run) : NULL;
	if (!ledger)
		return 0;

	bpf_spin_lock(&ledger->lock);
	/* A run whose own window was over first has expired by itself. */
	bool ends = ledger->state == RUN_ACTIVE && ledger->deadline >= ancestor->ended_at;
	if (ends) {
		lineage->ended_by = *ended;
		close_ledger(ledger, ancestor->state, ancestor->reason, ancestor->ended_at);
	}
	bpf_spin_unlock(&ledger->lock);
	if (ends)
		report_end(ledger, *run);
	return 0;
}

/* Call this once a ledger is closed. */
GLOBAL bool end_descendants(u32 run)
{
	return run && bpf_for_each_map_elem(&lineages, end_if_descendant, &run, 0) >= 0;
}
