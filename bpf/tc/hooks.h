/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The interface hook runs on the node's side of a veth or tap. It trusts nothing that the guest sends. */
#pragma once
#include "tc/connections.h"
#include "tc/control_traffic.h"
#include "tc/offload.h"

GLOBAL int deny_frame(const struct sandbox *sandbox, const struct packet *packet, enum reason reason)
{
	if (!sandbox || !packet)
		return TC_DROP;
	struct flow flow = { .sandbox = sandbox->number,
			     .run = sandbox->run,
			     .address = packet->target,
			     .port = packet->target_port,
			     .protocol = packet->protocol };
	report_denial(&flow, reason, LAYER_PACKET);
	return TC_DROP;
}

/* Cut off what follows the IP packet in its frame: a short frame's padding, or bytes hidden there. */
INLINE bool trim(skb_ctx *skb, bool v4)
{
	be16 stated = 0;
	if (bpf_skb_load_bytes(skb, ETH_HLEN + (v4 ? 2 : 4), &stated, sizeof(stated)))
		return false;
	u32 length = ETH_HLEN + swap16(stated) + (v4 ? 0 : IPV6_HEADER), actual = skb->len;
	/* Past 64 KiB, a GSO packet states no length. */
	if (length == actual || (!stated && skb->gso_size))
		return true;
	return length < actual && !skb->gso_size && !bpf_skb_change_tail(skb, length, 0);
}

/* A guest has one MAC, the first that it uses. */
INLINE bool has_own_mac(const struct link_context *context)
{
	struct link_state *state = context->state;
	if (!state->known && !is_multicast_mac(&context->frame.source)) {
		state->guest = context->frame.source;
		state->known = true;
	}
	return state->known && same_mac(&state->guest, &context->frame.source);
}

INLINE int send_on_connection(skb_ctx *skb, const struct link_context *context, void *table,
			      struct connection *connection, struct packet *packet)
{
	struct flow *flow = &connection->flow;
	bool tcp = packet->protocol == IPPROTO_TCP;
	enum reason reason = RUN_ENDED;
	int verdict;

	if (flow->path == PATH_STEERED) {
		u32 link = steering_link(skb);
		if (link) {
			verdict = steer(skb, context->sandbox, connection, packet, link);
			track_tcp_close(skb, table, connection, packet, true);
			return verdict;
		}
		verdict = packet->flags & TCP_RST ? TC_DROP : reject(skb, &context->frame, packet, &connection->key);
		remove_connection(table, connection);
		return verdict;
	}

	if (!checksum_spares_headers(skb, packet))
		return deny_frame(context->sandbox, packet, MALFORMED_PACKET);
	if (flow->path != PATH_STOPPED)
		reason = recheck(context->sandbox, flow) ?: debit_packet(context->state, flow, packet);
	bool resets = packet->flags & TCP_RST && !packet->payload;
	/* A reset on a stopped flow is the one that reset_both() made. */
	if (!reason || (resets && flow->path == PATH_STOPPED)) {
		verdict = hand_to_router(skb, context);
		track_tcp_close(skb, table, connection, packet, true);
		return verdict;
	}
	/* The guest's own reset would be ignored: its number is past bytes that we never let through. */
	if (resets)
		return reset_both(skb, context->state, connection);

	if (reason != RUN_ENDED || !tcp)
		report_denial(flow, reason, LAYER_PACKET);
	if (must_stall(context->sandbox, flow->run, reason))
		return TC_DROP;
	return tcp ? reset_both(skb, context->state, connection) :
		     reject(skb, &context->frame, packet, &connection->key);
}

/* A SYN needs a verdict unless it is a repeat, and a datagram does unless its last verdict still holds. */
GLOBAL bool needs_verdict(const struct sandbox *sandbox, const struct connection *connection,
			  const struct packet *packet)
{
	if (!sandbox || !packet)
		return false;
	bool current = connection && connection->flow.run == sandbox->run;
	if (packet->protocol == IPPROTO_TCP)
		return opens_connection(packet) && (!current || connection->first_seq != packet->seq);
	u64 now = bpf_ktime_get_boot_ns();
	return !current || why_run_closed(sandbox->run, now) ||
	       why_rule_lapsed(sandbox->run, connection->flow.rule, now);
}

INLINE int send_packet(skb_ctx *skb, const struct link_context *context, struct packet *packet)
{
	void *table = table_of(skb->ifindex, packet->protocol, packet->target_port);
	if (!table)
		return TC_DROP;
	if (!same_mac(&context->state->gateway, &context->frame.target) && !is_multicast_mac(&context->frame.target))
		context->state->gateway = context->frame.target;

	struct connection_key key = { packet->source, packet->target, packet->source_port, packet->target_port };
	struct connection *connection = bpf_map_lookup_elem(table, &key);
	/* No reply could reach it, so it counts as evicted. */
	if (connection && connection->steered_port && !holds_steered_port(table, connection)) {
		bpf_map_delete_elem(table, &key);
		connection = NULL;
	}
	if (needs_verdict(context->sandbox, connection, packet)) {
		if (connection)
			remove_connection(table, connection);
		enum reason reason = open_connection(skb, context->sandbox, context->link, packet, &key);
		if (reason)
			return must_stall(context->sandbox, context->sandbox->run, reason) ?
				       TC_DROP :
				       reject(skb, &context->frame, packet, &key);
		connection = bpf_map_lookup_elem(table, &key);
	}
	if (connection)
		return send_on_connection(skb, context, table, connection, packet);

	/* It is older than the attach, or was stopped, or never began. Only data is worth a line in the log. */
	if (packet->payload && !why_run_closed(context->sandbox->run, bpf_ktime_get_boot_ns()))
		deny_frame(context->sandbox, packet, UNKNOWN_FLOW);
	return packet->flags & TCP_RST ? TC_DROP : reject(skb, &context->frame, packet, &key);
}

SEC("tc")
int from_guest(skb_ctx *skb)
{
	struct link_context context;
	struct packet packet = {};
	if (!find_link_context(skb, &context))
		return TC_DROP;

	u16 type = swap16(context.frame.type);
	enum reason reason;
	if (skb->vlan_present || (type != ETH_P_IP && type != ETH_P_IPV6 && type != ETH_P_ARP))
		return deny_frame(context.sandbox, &packet, PROTOCOL_NOT_ALLOWED);
	if (!has_own_mac(&context))
		return deny_frame(context.sandbox, &packet, FORGED_SOURCE);
	if (type == ETH_P_ARP) {
		reason = send_arp(skb, &context);
		return reason ? deny_frame(context.sandbox, &packet, reason) : TC_NEXT;
	}

	bool v4 = type == ETH_P_IP;
	reason = trim(skb, v4) ? read_packet(skb, ETH_HLEN, &packet) : MALFORMED_PACKET;
	if (reason != MALFORMED_PACKET && (v4 != is_ipv4(&packet.target) || is_unspecified(&packet.target)))
		reason = MALFORMED_PACKET;
	if (!reason && !is_dhcp(&packet, true))
		return send_packet(skb, &context, &packet);

	if (!reason) {
		reason = send_dhcp(skb, &context, &packet);
		if (!reason && context.link->bridged)
			return hand_to_router(skb, &context);
	} else if (reason == PROTOCOL_NOT_ALLOWED && refuses_late_answer(skb, &packet)) {
		return TC_DROP; /* It is no attempt of the guest's, so it is not logged. */
	} else if (reason == PROTOCOL_NOT_ALLOWED && !v4 && packet.protocol == IPPROTO_ICMPV6) {
		reason = send_discovery(skb, &context, &packet);
	} else if (!v4 && packet.protocol == IPPROTO_HOPOPTS && is_link_scoped(&packet.target)) {
		/* Every IPv6 stack announces its multicast groups, so this is not logged. */
		return TC_DROP;
	}
	return reason ? deny_frame(context.sandbox, &packet, reason) : TC_NEXT;
}

SEC("tc")
int to_guest(skb_ctx *skb)
{
	struct link_context context;
	struct packet packet = {};
	if (!find_link_context(skb, &context))
		return TC_DROP;
	if (context.frame.type == swap16(ETH_P_ARP))
		return TC_NEXT;
	if (context.frame.type != swap16(ETH_P_IP) && context.frame.type != swap16(ETH_P_IPV6))
		return TC_DROP;
	enum reason reason = read_packet(skb, ETH_HLEN, &packet);
	if (reason)
		return reason == PROTOCOL_NOT_ALLOWED && is_icmp_error_or_discovery(skb, &packet) ? TC_NEXT : TC_DROP;
	if (is_dhcp(&packet, false))
		return TC_NEXT;

	void *table = table_of(skb->ifindex, packet.protocol, packet.source_port);
	if (!table)
		return TC_DROP;
	struct connection_key key = { packet.target, packet.source, packet.target_port, packet.source_port };
	struct connection *connection = bpf_map_lookup_elem(table, &key);
	if (packet.flags & TCP_RST && !packet.payload) { /* The reset is ours, or the peer's. */
		if (connection && connection->flow.path != PATH_STOPPED)
			remove_connection(table, connection);
		return TC_NEXT;
	}

	bool unsolicited = packet.protocol == IPPROTO_UDP ? !connection : opens_connection(&packet);
	if (unsolicited) {
		/* A bridge floods what is meant for others, which is no attempt on this guest. */
		if (is_multicast_mac(&context.frame.target) ||
		    (context.state->known && !same_mac(&context.state->guest, &context.frame.target)))
			return TC_DROP;
		if (connection && connection->flow.path != PATH_INBOUND)
			return TC_DROP;
		if (accept_connection(skb, context.sandbox, packet.protocol, &key))
			return TC_DROP;
		connection = bpf_map_lookup_elem(table, &key);
	}
	/* It is older than the attach, or forgotten. A guest that only listens would wait for ever. */
	if (!connection)
		return packet.flags & TCP_ACK ? pass_as_reset(skb, &key, packet.seq) : TC_DROP;

	struct flow *flow = &connection->flow;
	reason = flow->path == PATH_STEERED ? ALLOWED :
		 flow->path == PATH_STOPPED ? RUN_ENDED :
					      recheck(context.sandbox, flow);
	if (!reason) {
		/* The daemon's probes have no flags. */
		if (packet.protocol == IPPROTO_TCP && packet.flags) {
			note_received(skb, &context, connection, &packet);
			track_tcp_close(skb, table, connection, &packet, false);
		}
		return packet.protocol == IPPROTO_UDP || packet.flags ? TC_NEXT : TC_DROP;
	}
	if (packet.protocol == IPPROTO_UDP || must_stall(context.sandbox, flow->run, reason))
		return TC_DROP;
	if (reason != RUN_ENDED)
		report_denial(flow, reason, LAYER_PACKET);
	return reset_both(skb, context.state, connection);
}

/* This drops everything while from_guest is taken off a link to be put first again. */
SEC("tc")
int closed(skb_ctx *skb)
{
	u32 none = 0;
	bpf_map_lookup_elem(&sandboxes, &none); /* A daemon recognises our programs by this map. */
	return TC_DROP;
}
