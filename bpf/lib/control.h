/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* User space changes a live run only by running this program, with BPF_PROG_RUN. Reading a ledger and writing it back
 * would refund whatever was debited in between.
 */
#pragma once
#include "lib/budget.h"

#define REQUEST_AT 16 /* The request travels as a packet, after room for an Ethernet header. */

enum operation { OP_DEBIT, OP_END, OP_SET_EXPIRY };

struct control_request {
	u32 operation;
	u32 state;	    /* OP_END uses this. With RUN_ACTIVE, it ends only a run that is past its deadline. */
	u64 expires;	    /* OP_SET_EXPIRY gives this expiry to debit.rule. */
	struct debit debit; /* In every operation, debit.to.run names the run. */
};

INLINE enum reason end_run(u32 run, enum run_state state)
{
	u64 now = bpf_ktime_get_boot_ns();
	struct ledger *ledger = ledger_of(run);
	if (!ledger)
		return RUN_ENDED;

	bpf_spin_lock(&ledger->lock);
	enum reason reason = why_closed(ledger, now);
	if (reason == WINDOW_OVER)
		close_ledger(ledger, RUN_EXPIRED, WINDOW_OVER, ledger->deadline);
	else if (!reason && state != RUN_ACTIVE)
		close_ledger(ledger, state, RUN_ENDED, now);
	bpf_spin_unlock(&ledger->lock);
	return reason;
}

/* An expiry can only come sooner. */
INLINE enum reason set_expiry(u32 run, u32 number, u64 expires)
{
	struct rule_key key = { run, number };
	struct rule *rule = bpf_map_lookup_elem(&rules, &key);
	if (!rule)
		return RULE_DROPPED;
	if (expires < rule->expires)
		rule->expires = expires;
	return ALLOWED;
}

SEC("tc")
int control(skb_ctx *skb)
{
	struct control_request request;
	if (bpf_skb_load_bytes(skb, REQUEST_AT, &request, sizeof(request)))
		return MALFORMED_PACKET;
	if (request.operation == OP_END)
		return end_run(request.debit.to.run, request.state);
	if (request.operation == OP_SET_EXPIRY)
		return set_expiry(request.debit.to.run, request.debit.rule, request.expires);

	enum reason reason = debit(&request.debit, false);
	bpf_skb_store_bytes(skb, REQUEST_AT, &request, sizeof(request), 0);
	return reason;
}
