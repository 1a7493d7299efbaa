/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The interface hook, on the node's side of a veth or tap. It trusts nothing that the guest sends. */
#pragma once
#include "link_chatter.h"
#include "link_connections.h"
#include "link_offload.h"

#define IPPROTO_HOPOPTS 0

SHARED int deny_frame(const struct sandbox *sandbox, const struct packet *packet, enum reason reason)
{
	if (!sandbox || !packet)
		return TC_DROP;
	struct flow flow = { .sandbox = sandbox->number, .run = sandbox->run, .address = packet->target,
			     .port = packet->target_port, .protocol = packet->protocol };
	report_denial(&flow, reason, LAYER_PACKET);
	return TC_DROP;
}

/* Cut off what follows the IP packet in its frame: a short frame's padding, or bytes hidden there. */
INLINE bool trim(struct __sk_buff *skb, bool v4)
{
	be16 stated = 0;
	if (bpf_skb_load_bytes(skb, ETHERNET + (v4 ? 2 : 4), &stated, sizeof(stated)))
		return false;
	u32 length = ETHERNET + swap16(stated) + (v4 ? 0 : IPV6_HEADER), actual = skb->len;
	if (length == actual || (!stated && skb->gso_size)) /* past 64 KiB, a burst states no length */
		return true;
	return length < actual && !skb->gso_size && !bpf_skb_change_tail(skb, length, 0);
}

/* A guest has one MAC, the first that it uses. */
INLINE bool has_own_mac(const struct port *port)
{
	struct link_state *state = port->state;
	if (!state->known && !is_group(&port->frame.source)) {
		state->guest = port->frame.source;
		state->known = true;
	}
	return state->known && same_mac(&state->guest, &port->frame.source);
}

INLINE int send_on(struct __sk_buff *skb, const struct port *port, void *table, struct connection *connection,
		   struct packet *packet)
{
	struct flow *flow = &connection->flow;
	bool tcp = packet->protocol == IPPROTO_TCP;
	enum reason reason = RUN_ENDED;
	int verdict;

	if (flow->path == PATH_STEERED) {
		u32 link = steering_link(skb);
		if (link) {
			verdict = steer(skb, port->sandbox, connection, packet, link);
			follow(skb, table, connection, packet, true);
			return verdict;
		}
		verdict = packet->flags & TCP_RST ? TC_DROP : turn_back(skb, &port->frame, packet, &connection->key);
		forget(table, connection);
		return verdict;
	}

	if (!checksum_spares_headers(skb, packet))
		return deny_frame(port->sandbox, packet, MALFORMED_PACKET);
	if (flow->path != PATH_STOPPED)
		reason = recheck(port->sandbox, flow) ?: pay_for_packet(port->state, flow, packet);
	bool resets = packet->flags & TCP_RST && !packet->payload;
	if (!reason || (resets && flow->path == PATH_STOPPED)) { /* the second is from reset_both() */
		verdict = hand_to_router(skb, port);
		follow(skb, table, connection, packet, true);
		return verdict;
	}
	/* The guest's own reset would be ignored: its number is past bytes that we never let through. */
	if (resets)
		return reset_both(skb, port->state, connection);

	if (reason != RUN_ENDED || !tcp)
		report_denial(flow, reason, LAYER_PACKET);
	if (must_stall(port->sandbox, flow->run, reason))
		return TC_DROP;
	return tcp ? reset_both(skb, port->state, connection) : turn_back(skb, &port->frame, packet, &connection->key);
}

/* A SYN that is not a repeat, or a datagram with no verdict that still holds. */
SHARED bool needs_verdict(const struct sandbox *sandbox, const struct connection *connection,
			  const struct packet *packet)
{
	if (!sandbox || !packet)
		return false;
	bool current = connection && connection->flow.run == sandbox->run;
	if (packet->protocol == IPPROTO_TCP)
		return opens_connection(packet) && (!current || connection->first_seq != packet->seq);
	u64 now = bpf_ktime_get_boot_ns();
	return !current || run_closed(sandbox->run, now) || rule_lapsed(sandbox->run, connection->flow.rule, now);
}

INLINE int send_packet(struct __sk_buff *skb, const struct port *port, struct packet *packet)
{
	void *table = table_of(skb->ifindex, packet->protocol);
	if (!table)
		return TC_DROP;
	if (!same_mac(&port->state->gateway, &port->frame.target) && !is_group(&port->frame.target))
		port->state->gateway = port->frame.target;

	struct connection_key key = { packet->source, packet->target, packet->source_port, packet->target_port };
	struct connection *connection = bpf_map_lookup_elem(table, &key);
	if (needs_verdict(port->sandbox, connection, packet)) {
		if (connection)
			forget(table, connection);
		enum reason reason = open_connection(skb, port->sandbox, port->link, packet, &key);
		if (reason)
			return must_stall(port->sandbox, port->sandbox->run, reason) ? TC_DROP : turn_back(skb, &port->frame, packet, &key);
		connection = bpf_map_lookup_elem(table, &key);
	}
	if (connection)
		return send_on(skb, port, table, connection, packet);

	/* It is older than the attach, or was stopped, or never began. Only data is worth a line in the log. */
	if (packet->payload && !run_closed(port->sandbox->run, bpf_ktime_get_boot_ns()))
		deny_frame(port->sandbox, packet, UNKNOWN_FLOW);
	return packet->flags & TCP_RST ? TC_DROP : turn_back(skb, &port->frame, packet, &key);
}

SEC("tc")
int from_guest(struct __sk_buff *skb)
{
	struct port port;
	struct packet packet = {};
	if (!find_port(skb, &port))
		return TC_DROP;

	u16 type = swap16(port.frame.type);
	enum reason reason;
	if (skb->vlan_present || (type != ETH_P_IP && type != ETH_P_IPV6 && type != ETH_P_ARP))
		return deny_frame(port.sandbox, &packet, PROTOCOL_NOT_ALLOWED);
	if (!has_own_mac(&port))
		return deny_frame(port.sandbox, &packet, FORGED_SOURCE);
	if (type == ETH_P_ARP) {
		reason = send_arp(skb, &port);
		return reason ? deny_frame(port.sandbox, &packet, reason) : TC_NEXT;
	}

	bool v4 = type == ETH_P_IP;
	reason = trim(skb, v4) ? read_packet(skb, ETHERNET, &packet) : MALFORMED_PACKET;
	if (reason != MALFORMED_PACKET && (v4 != is_ipv4(&packet.target) || is_unspecified(&packet.target)))
		reason = MALFORMED_PACKET;
	if (!reason && !is_dhcp(&packet, true))
		return send_packet(skb, &port, &packet);

	if (!reason) {
		reason = send_dhcp(skb, &port, &packet);
		if (!reason && port.link->bridged)
			return hand_to_router(skb, &port);
	} else if (reason == PROTOCOL_NOT_ALLOWED && !v4 && packet.protocol == IPPROTO_ICMPV6) {
		reason = send_discovery(skb, &port, &packet);
	} else if (!v4 && packet.protocol == IPPROTO_HOPOPTS && is_link_scoped(&packet.target)) {
		return TC_DROP; /* every IPv6 stack announces its multicast groups, which tells of no intent */
	}
	return reason ? deny_frame(port.sandbox, &packet, reason) : TC_NEXT;
}

SEC("tc")
int to_guest(struct __sk_buff *skb)
{
	struct port port;
	struct packet packet = {};
	if (!find_port(skb, &port))
		return TC_DROP;
	if (port.frame.type == swap16(ETH_P_ARP))
		return TC_NEXT;
	if (port.frame.type != swap16(ETH_P_IP) && port.frame.type != swap16(ETH_P_IPV6))
		return TC_DROP;
	enum reason reason = read_packet(skb, ETHERNET, &packet);
	if (reason)
		return reason == PROTOCOL_NOT_ALLOWED && is_network_notice(skb, &packet) ? TC_NEXT : TC_DROP;
	if (is_dhcp(&packet, false))
		return TC_NEXT;

	void *table = table_of(skb->ifindex, packet.protocol);
	if (!table)
		return TC_DROP;
	struct connection_key key = { packet.target, packet.source, packet.target_port, packet.source_port };
	struct connection *connection = bpf_map_lookup_elem(table, &key);
	if (packet.flags & TCP_RST && !packet.payload) { /* ours, or the peer's */
		if (connection && connection->flow.path != PATH_STOPPED)
			forget(table, connection);
		return TC_NEXT;
	}

	bool unasked = packet.protocol == IPPROTO_UDP ? !connection : opens_connection(&packet);
	if (unasked) {
		/* A bridge floods what is meant for others, which is no attempt on this guest. */
		if (is_group(&port.frame.target) || (port.state->known && !same_mac(&port.state->guest, &port.frame.target)))
			return TC_DROP;
		if (connection && connection->flow.path != PATH_INBOUND)
			return TC_DROP;
		if (accept_connection(skb, port.sandbox, packet.protocol, &key))
			return TC_DROP;
		connection = bpf_map_lookup_elem(table, &key);
	}
	/* It is older than the attach, or forgotten. A guest that only listens would wait for ever. */
	if (!connection)
		return packet.flags & TCP_ACK ? pass_as_reset(skb, &key, packet.seq) : TC_DROP;

	struct flow *flow = &connection->flow;
	reason = flow->path == PATH_STEERED ? ALLOWED : flow->path == PATH_STOPPED ? RUN_ENDED : recheck(port.sandbox, flow);
	if (!reason) {
		if (packet.protocol == IPPROTO_TCP && packet.flags) { /* the daemon's probes have no flags */
			note_received(skb, &port, connection, &packet);
			follow(skb, table, connection, &packet, false);
		}
		return packet.protocol == IPPROTO_UDP || packet.flags ? TC_NEXT : TC_DROP;
	}
	if (packet.protocol == IPPROTO_UDP || must_stall(port.sandbox, flow->run, reason))
		return TC_DROP;
	if (reason != RUN_ENDED)
		report_denial(flow, reason, LAYER_PACKET);
	return reset_both(skb, port.state, connection);
}

/* Stands guard while from_guest is taken off a link to be put first again. */
SEC("tc")
int closed(struct __sk_buff *skb)
{
	u32 none = 0;
	bpf_map_lookup_elem(&sandboxes, &none); /* a daemon knows our programs by this map */
	return TC_DROP;
}
