/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This tracks a link's connections. Each keeps its verdict, as a socket does under the cgroup hooks. */
#pragma once
#include "tc/routes.h"
#include "tc/steering.h"

/* A guest can write data into headers. So a segment with less payload than this has its headers debited too,
 * unless it is covered by credit, which comes from the segments that the guest is sent.
 */
#define SMALL_SEGMENT 512
#define CREDIT_LIMIT 65536

enum { FIN_SENT = 1, FIN_ACKNOWLEDGED };

NOINLINE void remove_connection(void *table, const struct connection *connection)
{
	struct connection_key key = connection->key, back = { .guest_port = connection->steered_port };
	if (back.guest_port)
		bpf_map_delete_elem(table, &back);
	bpf_map_delete_elem(table, &key);
}

/* Follow a TCP connection until both FINs are acknowledged; till then lost data may be sent again. Do not use
 * the entry after this: it may be gone.
 */
NOINLINE void track_tcp_close(skb_ctx *skb, void *table, struct connection *connection, const struct packet *packet,
			      bool from_guest)
{
	u8 *own = from_guest ? &connection->guest_closed : &connection->peer_closed;
	u8 *other = from_guest ? &connection->peer_closed : &connection->guest_closed;
	if (packet->flags & TCP_FIN && !*own) {
		*own = FIN_SENT;
		if (from_guest && connection->flow.path == PATH_STEERED) /* No debit has kept count. */
			connection->flow.next_seq = payload_seq(packet) + packet->payload;
	}
	if (*other == FIN_SENT && packet->flags & TCP_ACK &&
	    acknowledged(skb, packet) == (from_guest ? connection->peer_seq : connection->flow.next_seq + 1))
		*other = FIN_ACKNOWLEDGED;
	if (packet->flags & TCP_RST || (*own == FIN_ACKNOWLEDGED && *other == FIN_ACKNOWLEDGED))
		remove_connection(table, connection);
}

/* Add a connection that has been allowed, in place of any that had its ports. */
GLOBAL enum reason add_connection(skb_ctx *skb, const struct flow *flow, const struct connection_key *key, u32 seq)
{
	u32 link = skb->ifindex;
	struct link_state *state = bpf_map_lookup_elem(&link_states, &link);
	void *table = flow && key ? table_of(link, flow->protocol, key->peer_port) : NULL;
	if (!state || !table)
		return TABLE_FULL;

	struct connection fresh = { .first_seq = seq };
	fresh.flow = *flow;
	fresh.key = *key;
	if (flow->path == PATH_STEERED && !allocate_steered_port(table, state, &fresh))
		return TABLE_FULL;
	return bpf_map_update_elem(table, &fresh.key, &fresh, BPF_ANY) ? TABLE_FULL : ALLOWED;
}

/* Judge a connection that the guest opens, or its first datagram. A denial is reported here. */
GLOBAL enum reason open_connection(skb_ctx *skb, const struct sandbox *sandbox, const struct link *link,
				   const struct packet *packet, const struct connection_key *key)
{
	if (!sandbox || !packet || !key)
		return UNKNOWN_FLOW;
	struct flow flow = { .sandbox = sandbox->number,
			     .run = sandbox->run,
			     .address = key->peer,
			     .port = key->peer_port,
			     .protocol = packet->protocol,
			     .next_seq = payload_seq(packet),
			     .synced = true };
	bool tcp = packet->protocol == IPPROTO_TCP;

	enum reason reason = may_be_guest(skb, link, &key->guest) ? judge(sandbox, &flow) : FORGED_SOURCE;
	if (!reason && flow.path == PATH_DIRECT)
		reason = tcp ? debit_flow(&flow, 0, 0, LAYER_CONNECT) : ALLOWED;
	/* A container's own sockets are steered by its cgroup hook, so this came from a packet socket. */
	else if (!reason && (flow.path != PATH_STEERED || sandbox->cgroup_id))
		reason = UNKNOWN_FLOW;
	else if (!reason && !steering_link(skb))
		reason = SERVICE_DOWN;

	reason = reason ?: add_connection(skb, &flow, key, packet->seq);
	if (reason)
		report_denial(&flow, reason, tcp ? LAYER_CONNECT : LAYER_PACKET);
	return reason;
}

GLOBAL enum reason accept_connection(skb_ctx *skb, const struct sandbox *sandbox, u32 protocol,
				     const struct connection_key *key)
{
	if (!sandbox || !key)
		return UNKNOWN_FLOW;
	struct flow flow = { .sandbox = sandbox->number,
			     .run = sandbox->run,
			     .address = key->peer,
			     .port = key->guest_port,
			     .protocol = protocol,
			     .path = PATH_INBOUND };
	enum reason reason = INBOUND_NOT_ALLOWED;
	if (protocol == IPPROTO_TCP)
		reason = judge_inbound(sandbox, &flow)			?:
				 debit_flow(&flow, 0, 0, LAYER_CONNECT) ?:
									  add_connection(skb, &flow, key, 0);
	if (reason)
		report_denial(&flow, reason, LAYER_PACKET);
	return reason;
}

GLOBAL enum reason debit_packet(struct link_state *state, struct flow *flow, const struct packet *packet)
{
	if (!state || !flow || !packet)
		return UNKNOWN_FLOW;
	if (packet->protocol == IPPROTO_UDP)
		return debit_flow(flow, packet->payload ?: 1, 0, LAYER_PACKET);

	if (!flow->synced) {
		flow->next_seq = payload_seq(packet);
		flow->synced = true;
	}
	enum reason reason = ALLOWED;
	if (packet->payload < SMALL_SEGMENT) {
		if (state->credit > 0)
			__sync_fetch_and_add(&state->credit, -1);
		else
			reason = debit_flow(flow, packet->payload_at - ETH_HLEN, 0, LAYER_PACKET);
	}
	if (!reason && packet->payload)
		reason = debit_segment(flow, payload_seq(packet), packet->payload, LAYER_PACKET);
	return reason;
}

INLINE void note_received(skb_ctx *skb, const struct link_context *context, struct connection *connection,
			  const struct packet *packet)
{
	u32 end = payload_seq(packet) + packet->payload + (packet->flags & TCP_FIN);
	if (packet->flags & TCP_SYN ||
	    ((packet->payload || packet->flags & TCP_FIN) && (s32)(end - connection->peer_seq) > 0))
		connection->peer_seq = end;
	/* What our own listeners send earns nothing: it costs the guest nothing to ask for. */
	if (connection->flow.path != PATH_STEERED && context->state->credit < CREDIT_LIMIT)
		__sync_fetch_and_add(&context->state->credit, 1 + (skb->gso_segs ?: 1));
}
