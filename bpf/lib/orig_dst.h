/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A hook records the original destination and process of the traffic that it redirects to our listeners. */
#pragma once
#include "include/maps.h"
#include "lib/packet.h"

#define EVICTION_SLOTS 2048

INLINE u16 listener_port(const struct sandbox *sandbox, const struct address *address, bool stream)
{
	if (is_ipv4(address))
		return stream ? sandbox->stream_port[0] : sandbox->datagram_port[0];
	return stream ? sandbox->stream_port[1] : sandbox->datagram_port[1];
}

/* Datagrams and connections each have a ring, so that lookups cannot evict a connection that waits to be accepted.
 * The low half of the ledger's counter turns the first ring, and the high half the second.
 */
INLINE u32 next_eviction_slot(struct ledger *ledger, bool stream)
{
	u64 count = __sync_fetch_and_add(&ledger->orig_dsts_recorded, stream ? 1ULL << 32 : 1);
	return stream ? EVICTION_SLOTS + (count >> 32) % EVICTION_SLOTS : count % EVICTION_SLOTS;
}

NOINLINE enum reason record_orig_dst(skb_ctx *skb, const struct flow *flow, const struct packet *packet)
{
	struct orig_dst_key key = { flow->sandbox, swap32(packet->seq), packet->source_port, packet->protocol };
	struct orig_dst orig_dst = { flow->address, flow->port, flow->process };
	if (packet->protocol == IPPROTO_UDP && bpf_skb_load_bytes(skb, packet->payload_at, &key.nonce, 4))
		return MALFORMED_PACKET;
	struct ledger *ledger = ledger_of(flow->run);
	if (!ledger)
		return RUN_ENDED;
	/* A SYN is sent again while the listener's queue is full, and needs no second slot. */
	bool stream = packet->protocol == IPPROTO_TCP;
	if (stream && bpf_map_lookup_elem(&tickets, &key))
		return ALLOWED;

	/* All sandboxes share the map, which drops its oldest entry when it is full. So each sandbox has rings of
	 * eviction slots, and a new record evicts the one that had its slot: a flood pushes out only the flooder's
	 * records.
	 */
	u64 slot = (u64)flow->sandbox << 32 | next_eviction_slot(ledger, stream);
	struct orig_dst_key *evicted = bpf_map_lookup_elem(&ticket_stubs, &slot);
	if (evicted) {
		bpf_map_delete_elem(&tickets, evicted);
		*evicted = key;
	} else {
		bpf_map_update_elem(&ticket_stubs, &slot, &key, BPF_ANY);
	}
	return bpf_map_update_elem(&tickets, &key, &orig_dst, BPF_ANY) ? TABLE_FULL : ALLOWED;
}
