/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* User space changes a live run only by running this program, with BPF_PROG_RUN. Reading a ledger and writing it back
 * would refund whatever was debited in between.
 */
#pragma once
#include "lib/budget.h"

#define REQUEST_AT 16 /* The request travels as a packet, after room for an Ethernet header. */

enum operation { OP_DEBIT, OP_END, OP_SET_EXPIRY, OP_READ_LEFT };

struct control_request {
	u32 operation;
	u32 state;	    /* OP_END uses this. With RUN_ACTIVE, it ends only a run that is past its deadline. */
	u64 expires;	    /* OP_SET_EXPIRY gives this expiry to debit.rule. */
	struct debit debit; /* In every operation, debit.to.run names the run. */
	/* OP_DEBIT and OP_READ_LEFT answer with the least that the run or an ancestor has left. All ones is no limit. */
	u64 bytes_left;
	u64 destinations_left;
	u64 deadline;
};

/* After a rollback, the first release's daemon keeps using this program. Its request is this long, and it reads the
 * destinations and bytes that the run has used from the last two fields.
 */
#define FIRST_REQUEST_SIZE offsetof(struct control_request, destinations_left)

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
	if (reason == WINDOW_OVER || (!reason && state != RUN_ACTIVE))
		end_descendants(run);
	return reason;
}

GLOBAL bool note_left(struct control_request *request, u32 run)
{
	struct ledger *ledger = ledger_of(run);
	if (!request)
		return false;
	if (!ledger) {
		request->bytes_left = request->destinations_left = request->deadline = 0;
		return false;
	}
	u64 bytes = ledger->bytes_limit - ledger->bytes_used;
	u64 destinations = ledger->destinations_limit - ledger->destinations_used;
	if (~ledger->bytes_limit && bytes < request->bytes_left)
		request->bytes_left = bytes;
	if (~ledger->destinations_limit && destinations < request->destinations_left)
		request->destinations_left = destinations;
	if (ledger->deadline < request->deadline)
		request->deadline = ledger->deadline;
	return true;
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
	if (bpf_skb_load_bytes(skb, REQUEST_AT, &request, FIRST_REQUEST_SIZE))
		return MALFORMED_PACKET;
	if (request.operation == OP_END)
		return end_run(request.debit.to.run, request.state);
	if (request.operation == OP_SET_EXPIRY)
		return set_expiry(request.debit.to.run, request.debit.rule, request.expires);

	enum reason reason = request.operation == OP_DEBIT ? debit(&request.debit, false) : ALLOWED;
	if (skb->len < REQUEST_AT + sizeof(request)) {
		const struct ledger *ledger = ledger_of(request.debit.to.run);
		request.debit.requests = ledger ? ledger->destinations_used : 0;
		request.bytes_left = ledger ? ledger->bytes_used : 0;
		bpf_skb_store_bytes(skb, REQUEST_AT, &request, FIRST_REQUEST_SIZE, 0);
		return reason;
	}
	const struct lineage *lineage = lineage_of(request.debit.to.run);
	request.bytes_left = request.destinations_left = request.deadline = ~0ULL;
	note_left(&request, request.debit.to.run);
	for (int up = 0; lineage && up < MOST_ANCESTORS && lineage->ancestors[up]; up++)
		note_left(&request, lineage->ancestors[up]);
	bpf_skb_store_bytes(skb, REQUEST_AT, &request, sizeof(request), 0);
	return reason;
}
