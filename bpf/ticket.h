/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Tickets: how our listeners learn, from the kernel, whose traffic they got and where it was meant to go. */
#pragma once
#include "maps.h"
#include "packet.h"

#define TICKET_QUOTA 2048

INLINE u16 our_port(const struct sandbox *sandbox, const struct address *address, bool stream)
{
	if (is_ipv4(address))
		return stream ? sandbox->stream_port[0] : sandbox->datagram_port[0];
	return stream ? sandbox->stream_port[1] : sandbox->datagram_port[1];
}

OUTLINE enum reason issue_ticket(struct __sk_buff *skb, const struct flow *flow, const struct packet *packet)
{
	struct ticket_key key = { flow->sandbox, swap32(packet->seq), packet->source_port, packet->protocol };
	struct ticket ticket = { flow->address, flow->port, flow->process };
	if (packet->protocol == IPPROTO_UDP && bpf_skb_load_bytes(skb, packet->payload_at, &key.nonce, 4))
		return MALFORMED_PACKET;
	struct ledger *ledger = ledger_of(flow->run);
	if (!ledger)
		return RUN_ENDED;

	/* The table is shared and forgets the oldest, so a flood must push out its own tickets first. */
	u64 turn = (u64)flow->sandbox << 32 | count(ledger->tickets_issued) % TICKET_QUOTA;
	struct ticket_key *stub = bpf_map_lookup_elem(&ticket_stubs, &turn);
	if (stub) {
		bpf_map_delete_elem(&tickets, stub);
		*stub = key;
	} else {
		bpf_map_update_elem(&ticket_stubs, &turn, &key, BPF_ANY);
	}
	return bpf_map_update_elem(&tickets, &key, &ticket, BPF_ANY) ? TABLE_FULL : ALLOWED;
}
