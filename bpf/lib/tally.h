/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A run's tallies count the bytes for each destination, and the repeats of each distinct denial. */
#pragma once
#include "include/maps.h"

#define CONTACT_QUOTA 16384
#define DENIAL_QUOTA 1024

/* Find or start a tally. Return NULL when the run's quota or the map is full. */
NOINLINE struct tally *tally_for(struct ledger *ledger, const struct tally_key *key)
{
	struct tally *tally = bpf_map_lookup_elem(&tallies, key);
	if (tally)
		return tally;

	bool denial = key->kind == TALLY_DENIAL;
	if (denial ? ledger->denial_tallies >= DENIAL_QUOTA : ledger->contact_tallies >= CONTACT_QUOTA)
		return NULL;

	static const struct tally fresh; /* The callers need the whole stack, so this is not on it. */
	bool raced = bpf_map_update_elem(&tallies, key, &fresh, BPF_NOEXIST);
	tally = bpf_map_lookup_elem(&tallies, key);
	if (!tally || raced)
		return tally;

	bpf_spin_lock(&ledger->lock);
	tally->older = ledger->newest;
	ledger->newest = *key;
	ledger->denial_tallies += denial;
	ledger->contact_tallies += !denial;
	bpf_spin_unlock(&ledger->lock);
	return tally;
}
