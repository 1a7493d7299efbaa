/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This is one ledger's part of a debit. A program can hold only one lock, so debit() takes a family's ledgers in turn. */
#pragma once
#include "lib/events.h"

/* A retransmission can carry new data, so retransmissions are free only up to min(used, 64 KiB) + used / 2.
 * BBR resends nearly half of a short upload when it overruns a shallow queue.
 */
#define RESEND_FLOOR 65536ULL
#define RESEND_SHARE 2
#define MOST_CONTACTS (1U << 31)
/* The compiler would keep what it has loaded on the stack, and a hook's chain of calls has only 512 bytes of that. */
#define FORGET_LOADS() asm volatile("" ::: "memory")

struct debit {
	struct tally_key to;
	u64 bytes; /* On return, this is what was charged. */
	u32 resent;
	u32 rule;
	u32 first; /* On return, this says whether it was the run's first contact with `to`. */
	u32 requests;
};

/* This is the ledger that is charged next, with the numbers by which it knows the rule and the rule's class. */
struct level {
	u32 run;
	u32 rule;
	u32 class;
	bool is_ancestor;
	bool separate; /* Every ledger so far has had the rule as a separate one. */
	bool check_rule;
};

INLINE enum reason why_closed(const struct ledger *ledger, u64 now)
{
	if (!ledger || ledger->state != RUN_ACTIVE)
		return RUN_ENDED;
	return now >= ledger->deadline ? WINDOW_OVER : ALLOWED;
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

/* Turn the retransmitted bytes that a ledger's allowance does not cover into bytes to pay for. */
INLINE void pay_for_resends(struct debit *debit, const struct ledger *ledger)
{
	u64 used = ledger->bytes_used, resent = ledger->bytes_resent;
	u64 allowance = (used < RESEND_FLOOR ? used : RESEND_FLOOR) + used / RESEND_SHARE;
	u64 free = allowance > resent ? allowance - resent : 0;
	if (debit->resent > free) {
		debit->bytes += debit->resent - free;
		debit->resent = free;
	}
}

/* Call with the lock held. */
INLINE void exhaust(struct ledger *ledger, enum reason reason, const struct debit *debit, u32 rule, u64 now)
{
	close_ledger(ledger, RUN_EXHAUSTED, reason, now);
	ledger->refused = debit->to;
	ledger->refused_bytes = debit->bytes;
	ledger->refused_rule = rule;
}

INLINE struct tally *tally_at(struct ledger *ledger, const struct debit *debit, u32 run, u32 class)
{
	struct tally_key to = debit->to;
	to.run = run;
	if (class) {
		to.kind = TALLY_CLASS;
		to.protocol = class;
	}
	return tally_for(ledger, &to);
}

INLINE void *entry_of(void *map, u32 run, u32 number)
{
	struct rule_key key = { run, number };
	return number ? bpf_map_lookup_elem(map, &key) : NULL;
}

/* Take from a rule's share how the debit goes on. */
INLINE void follow_share(struct level *level, const struct share *share)
{
	if (!level->is_ancestor)
		level->class = share ? share->class : 0;
	level->rule = share ? share->parent : 0;
	level->is_ancestor = true;
	level->check_rule = false;
}

/* Charge a ledger and its rule in every dimension or none, and close it if the debit would exceed a limit. The run's
 * own ledger settles how many bytes the debit costs, and its ancestors are charged the same.
 */
GLOBAL enum reason charge(struct debit *debit, struct level *level, u64 now)
{
	if (!debit || !level)
		return RUN_ENDED;
	struct ledger *ledger = ledger_of(level->run);
	enum reason reason = why_closed(ledger, now);
	if (!ledger || reason)
		return reason;

	/* No helper may be called under the lock, so find all that it guards first. */
	struct rule *rule = entry_of(&rules, level->run, level->rule);
	if (level->check_rule && (reason = why_lapsed(rule, now)))
		return reason;
	struct share *share = entry_of(&shares, level->run, level->rule);
	struct tally *tally = tally_at(ledger, debit, level->run, 0);
	if (!tally)
		return TABLE_FULL;
	if (!share || !share->separate)
		level->separate = false;

	bpf_spin_lock(&ledger->lock);
	u32 first = !tally->contacted;
	u32 destinations = debit->to.kind == TALLY_DESTINATION ? first : 0;
	u32 names = debit->to.kind == TALLY_LOOKUP ? first : 0;
	if (!level->is_ancestor) {
		pay_for_resends(debit, ledger);
		if (debit->to.kind == TALLY_LOOKUP && !first)
			debit->bytes = 0;
	}

	if (ledger->state != RUN_ACTIVE)
		reason = RUN_ENDED;
	else if (destinations > ledger->destinations_limit - ledger->destinations_used)
		reason = DESTINATIONS_EXHAUSTED;
	else if (names > ledger->names_limit - ledger->names_used)
		reason = NAMES_EXHAUSTED;
	else if (!level->separate && debit->bytes > ledger->bytes_limit - ledger->bytes_used)
		reason = BYTES_EXHAUSTED;
	else if (rule && debit->bytes > rule->bytes_limit - rule->bytes_used)
		reason = RULE_BYTES_EXHAUSTED;
	else if (share && debit->requests > share->requests_limit - share->requests_used)
		reason = RULE_REQUESTS_EXHAUSTED;
	FORGET_LOADS();

	if (!reason) {
		ledger->destinations_used += destinations;
		ledger->names_used += names;
		if (!level->is_ancestor)
			debit->first = first;
		if (share && level->separate)
			share->bytes_used += debit->bytes;
		else
			ledger->bytes_used += debit->bytes;
		ledger->bytes_resent += debit->resent;
		tally->amount += debit->bytes;
		tally->contacted += tally->contacted < MOST_CONTACTS;
		if (rule)
			rule->bytes_used += debit->bytes;
		if (share)
			share->requests_used += debit->requests;
		follow_share(level, share);
	} else if (reason != RUN_ENDED) {
		ledger->refused_first = first;
		exhaust(ledger, reason, debit, level->rule, now);
	}
	bpf_spin_unlock(&ledger->lock);
	return reason;
}

/* Undo charge(), because the debit was refused further on. */
GLOBAL bool refund(struct debit *debit, struct level *level)
{
	struct ledger *ledger = debit && level ? ledger_of(level->run) : NULL;
	if (!ledger)
		return false;
	struct rule *rule = entry_of(&rules, level->run, level->rule);
	struct share *share = entry_of(&shares, level->run, level->rule);
	struct tally *tally = tally_at(ledger, debit, level->run, 0);
	if (!tally)
		return false;
	if (!share || !share->separate)
		level->separate = false;

	bpf_spin_lock(&ledger->lock);
	/* Another debit to the same destination may have gone all the way meanwhile. Then the contact stands. */
	if (!--tally->contacted) {
		ledger->destinations_used -= debit->to.kind == TALLY_DESTINATION;
		ledger->names_used -= debit->to.kind == TALLY_LOOKUP;
		if (!level->is_ancestor)
			debit->first = false;
	}
	if (share && level->separate)
		share->bytes_used -= debit->bytes;
	else
		ledger->bytes_used -= debit->bytes;
	ledger->bytes_resent -= debit->resent;
	tally->amount -= debit->bytes;
	if (rule)
		rule->bytes_used -= debit->bytes;
	if (share)
		share->requests_used -= debit->requests;
	bpf_spin_unlock(&ledger->lock);
	follow_share(level, share);
	return true;
}

/* Charge the share of the rule's class in the same ledger, or with `undo` refund it. */
GLOBAL enum reason charge_class(struct debit *debit, struct level *level, u64 now, bool undo)
{
	struct ledger *ledger = debit && level ? ledger_of(level->run) : NULL;
	if (!ledger)
		return RUN_ENDED;
	struct share *class = entry_of(&shares, level->run, level->class);
	struct tally *tally = tally_at(ledger, debit, level->run, level->class);
	if (!class || !tally)
		return TABLE_FULL;
	enum reason reason = ALLOWED;

	bpf_spin_lock(&ledger->lock);
	if (undo) {
		class->bytes_used -= debit->bytes;
		class->destinations_used -= !--tally->contacted;
	} else if (ledger->state != RUN_ACTIVE) {
		reason = RUN_ENDED;
	} else if (!tally->contacted && class->destinations_used >= class->destinations_limit) {
		reason = CLASS_DESTINATIONS_EXHAUSTED;
	} else if (debit->bytes > class->bytes_limit - class->bytes_used) {
		reason = CLASS_BYTES_EXHAUSTED;
	} else {
		class->bytes_used += debit->bytes;
		class->destinations_used += !tally->contacted;
		tally->contacted += tally->contacted < MOST_CONTACTS;
	}
	if (reason && reason != RUN_ENDED) {
		ledger->refused_first = !tally->contacted;
		exhaust(ledger, reason, debit, level->run == debit->to.run ? debit->rule : 0, now);
	}
	bpf_spin_unlock(&ledger->lock);
	if (!reason)
		level->class = class->parent;
	return reason;
}
