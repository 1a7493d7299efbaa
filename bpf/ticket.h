/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Tickets: how our listeners learn, from the kernel, whose traffic they got and where it was meant to go. */
#pragma once
#include "maps.h"
#include "pace.h"
#include "packet.h"

/* The table is shared, and forgets the oldest. At this pace, which no listener of ours could keep up with, one
 * run takes over half a second to push out the ticket of another.
 */
#define TICKET_GAP_NS 10000ULL
#define TICKET_BURST 4096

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
	struct ledger *ledger = bpf_map_lookup_elem(&ledgers, &flow->run);
	if (!ledger || !keeps_pace(&ledger->tickets_paced_to, TICKET_GAP_NS, TICKET_BURST))
		return RATE_LIMITED;
	return bpf_map_update_elem(&tickets, &key, &ticket, BPF_ANY) ? TABLE_FULL : ALLOWED;
}
