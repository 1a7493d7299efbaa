/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Every byte, destination and name of a run is counted by debit() and nowhere else. */
#pragma once
#include "lib/family.h"

INLINE enum reason why_run_closed(u32 run, u64 now)
{
	return why_closed(ledger_of(run), now);
}

/* A family shares its allowance for retransmissions, or each child would add its own. */
GLOBAL bool pay_family_for_resends(struct debit *debit)
{
	const struct lineage *lineage = debit ? lineage_of(debit->to.run) : NULL;
	for (int up = 0; lineage && up < MOST_ANCESTORS && lineage->ancestors[up]; up++) {
		const struct ledger *ledger = ledger_of(lineage->ancestors[up]);
		if (ledger)
			pay_for_resends(debit, ledger);
	}
	return true;
}

/* Act on a refusal by one of the run's ledgers: pass on the end that it caused, if it did. The run whose debit exhausted
 * an ancestor says what that debit was, as the ancestor does.
 */
GLOBAL bool pass_on_exhaustion(const struct debit *debit, u32 refuser)
{
	struct ledger *own = debit ? ledger_of(debit->to.run) : NULL;
	if (own && refuser != debit->to.run) {
		bpf_spin_lock(&own->lock);
		if (!own->refused.kind) {
			own->refused = debit->to;
			own->refused_bytes = debit->bytes;
			own->refused_rule = debit->rule;
		}
		bpf_spin_unlock(&own->lock);
	}
	end_descendants(refuser);
	struct ledger *ledger = ledger_of(refuser);
	if (ledger)
		report_end(ledger, refuser);
	return true;
}

/* Charge a run and all its ancestors in every dimension, or none of them. A debit that would exceed a limit ends the
 * run that has the limit, and its descendants. A hook sets `check_rule`, so that an expired or dropped rule refuses the
 * debit. The broker checks that for itself, and names a rule only for its shares.
 *
 * The ledgers are charged from the run upwards. So those that must be refunded are the one that refused and its
 * descendants, which all end: no run that goes on is refused because of a charge that is then taken back.
 */
INLINE enum reason debit(struct debit *debit, bool check_rule)
{
	u64 now = bpf_ktime_get_boot_ns();
	const struct lineage *lineage = lineage_of(debit->to.run);
	debit->first = false;
	if (lineage && debit->resent)
		pay_family_for_resends(debit);

	struct level level = { debit->to.run, debit->rule, .separate = true, .check_rule = check_rule };
	enum reason reason;
	int charged = 0; /* This counts the ledgers for which charge() has succeeded. */
	while (!(reason = charge(debit, &level, now))) {
		charged++;
		if (level.class && (reason = charge_class(debit, &level, now, false)))
			break;
		if (!lineage || charged > MOST_ANCESTORS || !lineage->ancestors[charged - 1])
			return ALLOWED;
		level.run = lineage->ancestors[charged - 1];
	}

	u32 refuser = level.run;
	level = (struct level){ debit->to.run, debit->rule, .separate = true };
	for (int up = 0; up < charged && refund(debit, &level) && level.run != refuser; up++) {
		if (level.class)
			charge_class(debit, &level, 0, true);
		if (lineage && up < MOST_ANCESTORS)
			level.run = lineage->ancestors[up];
	}
	if (ends_run(reason) && reason != RUN_ENDED && reason != WINDOW_OVER)
		pass_on_exhaustion(debit, refuser);
	debit->bytes = 0;
	return reason;
}

/* Debit what a flow sends, and report the run's first contact with its destination. */
GLOBAL enum reason debit_flow(const struct flow *flow, u32 bytes, u32 resent, enum layer layer)
{
	if (!flow)
		return UNKNOWN_FLOW;
	struct debit sent = {
		.to = { .run = flow->run, .name = flow->name, .port = flow->port },
		.bytes = bytes,
		.resent = resent,
		.rule = flow->rule,
	};
	sent.to.kind = flow->path == PATH_INBOUND ? TALLY_INBOUND : TALLY_DESTINATION;
	if (!flow->name)
		sent.to.address = flow->address;

	enum reason reason = debit(&sent, flow->rule);
	if (sent.first)
		report_contact(flow, layer, sent.bytes);
	return reason;
}

/* Debit a TCP segment. Bytes past the high-water mark are new; the rest are resent. */
INLINE enum reason debit_segment(struct flow *flow, u32 seq, u32 length, enum layer layer)
{
	s32 ahead = seq + length - flow->next_seq;
	u32 fresh = ahead > 0 ? ahead : 0;
	enum reason reason = debit_flow(flow, fresh, fresh < length ? length - fresh : 0, layer);
	if (!reason)
		flow->next_seq += fresh;
	return reason;
}
