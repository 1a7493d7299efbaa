/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Tickets: how our listeners learn, from the kernel, whose traffic they got and where it was meant to go. */
#pragma once
#include "maps.h"
#include "packet.h"

/* False for a datagram too short to be a query. */
OUTLINE bool issue_ticket(struct __sk_buff *skb, const struct flow *flow, const struct packet *packet)
{
	struct ticket_key key = { flow->sandbox, swap32(packet->seq), packet->source_port, packet->protocol };
	struct ticket ticket = { flow->address, flow->port, flow->process };
	if (packet->protocol == IPPROTO_UDP && bpf_skb_load_bytes(skb, packet->payload_at, &key.nonce, 4))
		return false;
	return !bpf_map_update_elem(&tickets, &key, &ticket, BPF_ANY);
}
