/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Every byte, destination and name of a run is counted by debit() and nowhere else. */
#pragma once
#include "lib/events.h"

/* A retransmission can carry new data, so retransmissions are free only up to min(used, 64 KiB) + used / 8. */
#define RESEND_FLOOR 65536ULL
#define RESEND_SHARE 8

struct debit {
	struct tally_key to;
	u64 bytes; /* On return, this is what was charged. */
	u32 resent;
	u32 rule;
	u32 first; /* On return, this says whether it was the run's first contact with `to`. */
	u32 destinations_used;
	u64 bytes_used;
};

INLINE enum reason why_closed(const struct ledger *ledger, u64 now)
{
	if (!ledger || ledger->state != RUN_ACTIVE)
		return RUN_ENDED;
	return now >= ledger->deadline ? WINDOW_OVER : ALLOWED;
}

INLINE enum reason why_run_closed(u32 run, u64 now)
{
	return why_closed(ledger_of(run), now);
}

INLINE enum reason why_lapsed(const struct rule *rule, u64 now)
{
	if (!rule || !rule->expires)
		return RULE_DROPPED;
	return now >= rule->expires ? RULE_EXPIRED : ALLOWED;
}

/* Call with the lock held. */
INLINE void close_ledger(struct ledger *ledger, enum run_state state, enum reason reason, u64 now)
{
	ledger->state = state;
	ledger->reason = reason;
	ledger->ended_at = now;
}

/* Charge every dimension or none. A debit that would exceed a limit ends the run. A hook sets `check_rule`, so that an
 * expired or dropped rule refuses the debit. The broker checks that for itself, and names a rule only for the rule's
 * own limit of bytes.
 */
GLOBAL enum reason debit(struct debit *debit, bool check_rule)
{
	if (!debit)
		return RUN_ENDED;
	u64 now = bpf_ktime_get_boot_ns();
	struct ledger *ledger = ledger_of(debit->to.run);
	if (!ledger)
		return RUN_ENDED;
	enum reason reason = why_closed(ledger, now);
	if (reason)
		return reason;

	/* No helper may be called under the lock, so find all that it guards first. */
	struct rule_key rule_key = { debit->to.run, debit->rule };
	struct rule *rule = bpf_map_lookup_elem(&rules, &rule_key);
	if (check_rule && (reason = why_lapsed(rule, now)))
		return reason;
	struct tally_key to = debit->to;
	struct tally *tally = tally_for(ledger, &to);
	if (!tally)
		return TABLE_FULL;

	bpf_spin_lock(&ledger->lock);
	u32 first = !tally->contacted;
	u32 destinations = debit->to.kind == TALLY_DESTINATION ? first : 0;
	u32 names = debit->to.kind == TALLY_LOOKUP ? first : 0;
	u64 bytes = debit->to.kind == TALLY_LOOKUP && !first ? 0 : debit->bytes;

	u64 used = ledger->bytes_used, resent = debit->resent;
	u64 free = (used < RESEND_FLOOR ? used : RESEND_FLOOR) + used / RESEND_SHARE - ledger->bytes_resent;
	if (resent > free) {
		bytes += resent - free;
		resent = free;
	}

	if (ledger->state != RUN_ACTIVE)
		reason = RUN_ENDED;
	else if (destinations > ledger->destinations_limit - ledger->destinations_used)
		reason = DESTINATIONS_EXHAUSTED;
	else if (names > ledger->names_limit - ledger->names_used)
		reason = NAMES_EXHAUSTED;
	else if (bytes > ledger->bytes_limit - used)
		reason = BYTES_EXHAUSTED;
	else if (rule && bytes > rule->bytes_limit - rule->bytes_used)
		reason = RULE_BYTES_EXHAUSTED;

	if (!reason) {
		ledger->bytes_used += bytes;
		ledger->bytes_resent += resent;
		ledger->destinations_used += destinations;
		ledger->names_used += names;
		tally->amount += bytes;
		tally->contacted = true;
		if (rule)
			rule->bytes_used += bytes;
		debit->bytes = bytes;
		debit->first = first;
	} else if (reason != RUN_ENDED) {
		close_ledger(ledger, RUN_EXHAUSTED, reason, now);
		ledger->refused = debit->to;
		ledger->refused_bytes = bytes;
		ledger->refused_first = first;
		ledger->refused_rule = debit->rule;
	}
	debit->bytes_used = ledger->bytes_used;
	debit->destinations_used = ledger->destinations_used;
	bpf_spin_unlock(&ledger->lock);

	if (reason && reason != RUN_ENDED)
		report_end(ledger, debit->to.run);
	return reason;
}

/* Debit what a flow sends, and report the run's first contact with its destination. */
GLOBAL enum reason debit_flow(const struct flow *flow, u32 bytes, u32 resent, enum layer layer)
{
	if (!flow)
		return UNKNOWN_FLOW;
	struct debit charge = {
		.to = { .run = flow->run, .name = flow->name, .port = flow->port },
		.bytes = bytes,
		.resent = resent,
		.rule = flow->rule,
	};
	charge.to.kind = flow->path == PATH_INBOUND ? TALLY_INBOUND : TALLY_DESTINATION;
	if (!flow->name)
		charge.to.address = flow->address;

	enum reason reason = debit(&charge, flow->rule);
	if (!reason && charge.first)
		report_contact(flow, layer, charge.bytes);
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
