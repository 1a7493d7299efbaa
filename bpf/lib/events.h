/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The hooks send these events to the daemon. Enforcement never waits on them, and those that do not fit are counted. */
#pragma once
#include "include/reasons.h"
#include "lib/tally.h"
#include "lib/token_bucket.h"

enum event_kind { EVENT_CONTACT, EVENT_DENIAL, EVENT_RESET, EVENT_ENDED };
enum layer { LAYER_CONNECT, LAYER_TLS, LAYER_PACKET };

struct socket_id {
	u64 cookie;
	struct address local, remote;
	u16 local_port, remote_port;
	u16 family;
	u16 unused;
	u32 device;
	u32 unused2;
};

struct event {
	u64 at;
	u16 kind;
	u8 reason;
	u8 layer;
	struct flow flow;
	u64 bytes; /* This much was debited with a contact. */
	u64 bytes_used;
	u32 destinations_used;
	u32 unused;
	struct socket_id socket; /* This is the socket to reset. */
	u8 server_name[256];	 /* This is the SNI of a denied ClientHello, as the client sent it. */
};

struct {
	int (*type)[BPF_MAP_TYPE_RINGBUF];
	int (*max_entries)[8 << 20];
} events SEC(".maps");

/* A run may ask for 500 resets at once, and for 1,000 a second after that. */
#define RESET_GAP_NS 1000000ULL
#define RESET_BURST 500

INLINE struct event *begin_event(struct ledger *ledger, enum event_kind kind)
{
	struct event *event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
	if (!event) {
		/* A lost reset is asked for again, and a lost end is found in the ledger. */
		if (kind == EVENT_CONTACT || kind == EVENT_DENIAL)
			fetch_and_increment(ledger->events_lost);
		return NULL;
	}
	__builtin_memset(event, 0, sizeof(*event));
	event->at = bpf_ktime_get_boot_ns();
	event->kind = kind;
	event->bytes_used = ledger->bytes_used;
	event->destinations_used = ledger->destinations_used;
	return event;
}

NOINLINE void report_end(struct ledger *ledger, u32 run)
{
	struct event *event = begin_event(ledger, EVENT_ENDED);
	if (!event)
		return;
	event->flow.run = run;
	bpf_ringbuf_submit(event, 0);
}

NOINLINE void report_contact(const struct flow *flow, enum layer layer, u32 bytes)
{
	struct ledger *ledger = ledger_of(flow->run);
	struct event *event = ledger ? begin_event(ledger, EVENT_CONTACT) : NULL;
	if (!event)
		return;
	event->flow = *flow;
	event->reason = flow->reason;
	event->layer = layer;
	event->bytes = bytes;
	bpf_ringbuf_submit(event, 0);
}

/* Count a denial, and report it if it is the first of its kind. `digest` tells server names apart. */
GLOBAL bool report_named_denial(const struct flow *flow, enum reason reason, enum layer layer,
				const struct name_key *server_name, u32 digest)
{
	struct ledger *ledger = flow ? ledger_of(flow->run) : NULL;
	if (!ledger)
		return false;
	fetch_and_increment(ledger->denials);

	struct tally_key key = {
		.run = flow->run,
		.name = digest,
		.address = flow->address,
		.port = flow->port,
		.kind = TALLY_DENIAL,
		.protocol = flow->protocol,
		.reason = reason,
		.layer = layer,
	};
	struct tally *tally = tally_for(ledger, &key);
	if (!tally)
		fetch_and_increment(ledger->events_lost);
	struct event *event = tally && !fetch_and_increment(tally->amount) ? begin_event(ledger, EVENT_DENIAL) : NULL;
	if (!event)
		return false;
	event->flow = *flow;
	event->flow.name = digest;
	event->reason = reason;
	event->layer = layer;
	if (server_name)
		__builtin_memcpy(event->server_name, __builtin_assume_aligned(server_name->text, 4), 256);
	bpf_ringbuf_submit(event, 0);
	return true;
}

INLINE void report_denial(const struct flow *flow, enum reason reason, enum layer layer)
{
	report_named_denial(flow, reason, layer, NULL, 0);
}

/* A cgroup hook can only drop, which would leave the client hanging: the daemon destroys the socket. */
NOINLINE void ask_for_reset(skb_ctx *skb, sock_ctx *sk, const struct sandbox *sandbox)
{
	struct ledger *ledger = ledger_of(sandbox->run);
	if (!ledger || !take_token(&ledger->reset_bucket, RESET_GAP_NS, RESET_BURST))
		return;

	struct event *event = begin_event(ledger, EVENT_RESET);
	if (!event)
		return;
	event->flow.run = sandbox->run;
	struct socket_id *id = &event->socket;
	id->cookie = bpf_get_socket_cookie(skb);
	id->family = sk->family;
	id->device = sk->bound_dev_if;
	id->local_port = sk->src_port;
	id->remote_port = swap16(sk->dst_port);
	id->local = (struct address){ { sk->src_ip6[0], sk->src_ip6[1], sk->src_ip6[2], sk->src_ip6[3] } };
	id->remote = (struct address){ { sk->dst_ip6[0], sk->dst_ip6[1], sk->dst_ip6[2], sk->dst_ip6[3] } };
	be32 local = sk->src_ip4, remote = sk->dst_ip4;
	if (id->family == AF_INET) {
		id->local = (struct address){ { local } };
		id->remote = (struct address){ { remote } };
	}
	bpf_ringbuf_submit(event, 0);
}
