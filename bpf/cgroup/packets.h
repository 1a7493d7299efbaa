/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These cgroup hooks run on packets, after NAT and before segmentation. */
#pragma once
#include "cgroup/local.h"
#include "cgroup/sni.h"
#include "lib/orig_dst.h"

/* After DROP_QUIETLY the sender gets no error, as if a queue had been full. */
enum { DROP, PASS, DROP_QUIETLY };
#define LARGEST_HEADERS 100 /* This is the size of IPv6, and TCP with all its options. */

/* Stop a connection for good. A reset still passes, so that both ends let go. */
NOINLINE int stop_connection(skb_ctx *skb, sock_ctx *sk, const struct sandbox *sandbox, struct flow *flow,
			     const struct packet *packet)
{
	flow->path = PATH_STOPPED;
	if (packet->flags & TCP_RST && !packet->payload)
		return PASS;
	ask_for_reset(skb, sk, sandbox);
	return DROP;
}

INLINE void describe_inbound(struct flow *flow, const struct packet *packet, bool outgoing)
{
	flow->address = outgoing ? packet->target : packet->source;
	flow->port = outgoing ? packet->source_port : packet->target_port;
	flow->protocol = packet->protocol;
}

/* Judge a connection that connect() did not make: it was accepted, or is older than our hooks. */
NOINLINE enum reason judge_existing(skb_ctx *skb, const struct sandbox *sandbox, struct flow *flow,
				    const struct packet *packet, bool outgoing)
{
	enum peer peer = peer_of(skb, sandbox, packet, outgoing);
	if (peer == PEER_OWN)
		flow->path = PATH_OWN;
	if (peer == PEER_OWN || peer == PEER_NONE)
		return ALLOWED;

	describe_inbound(flow, packet, outgoing);
	enum reason reason = judge_inbound(sandbox, flow);
	if (reason != INBOUND_NOT_ALLOWED)
		return reason;
	flow->port = outgoing ? packet->target_port : packet->source_port;
	return UNKNOWN_FLOW;
}

/* A steered or own connection is free, so it must really be going where connect() expected. */
INLINE enum reason stays_local(skb_ctx *skb, const struct sandbox *sandbox, struct flow *flow,
			       const struct packet *packet)
{
	bool steered = flow->path == PATH_STEERED;
	enum reason refusal = steered ? SERVICE_DOWN : flow->reason ?: UNKNOWN_FLOW;
	if (skb->ifindex != LOOPBACK_IFINDEX)
		return refusal;
	/* Listeners can share a port, so only the socket that accepted shows whose it is. */
	bool first_data = !steered && packet->payload && !flow->verified;
	if (!opens_connection(packet) && !first_data)
		return ALLOWED;

	enum peer peer = peer_of(skb, sandbox, packet, true);
	if (steered)
		return peer == PEER_OUR_LISTENER ? record_orig_dst(skb, flow, packet) : refusal;
	flow->verified = peer == PEER_OWN && !opens_connection(packet);
	return peer == PEER_OWN || peer == PEER_NONE ? ALLOWED : refusal;
}

/* What leaves by a container's link is counted there. What it sends to its own loopback never gets that far. */
INLINE bool counted_elsewhere(skb_ctx *skb, const struct sandbox *sandbox)
{
	return sandbox->flags & SANDBOX_LINK_DEBITS && skb->ifindex != LOOPBACK_IFINDEX;
}

/* Say whether any of a tunnel's ClientHello has left. */
INLINE bool hello_has_begun(sock_ctx *sk)
{
	struct hello *hello = bpf_sk_storage_get(&hellos, sk, NULL, 0);
	return hello && hello->header_read | hello->field;
}

INLINE int send_segment(skb_ctx *skb, sock_ctx *sk, const struct sandbox *sandbox, struct flow *flow,
			const struct packet *packet)
{
	enum reason reason = ALLOWED;
	enum layer layer = LAYER_PACKET;
	bool can_stall = true;

	if (flow->path == PATH_NONE) {
		reason = opens_connection(packet) ? UNKNOWN_FLOW : judge_existing(skb, sandbox, flow, packet, true);
		can_stall = !reason; /* A connection that has had no verdict cannot carry on. */
		if (reason)
			goto deny;
		if (flow->path == PATH_NONE)
			return PASS; /* Its local peer is gone, and the kernel will say so. */
	}
	if (flow->path == PATH_STOPPED)
		return stop_connection(skb, sk, sandbox, flow, packet);
	if (flow->path == PATH_OWN || flow->path == PATH_STEERED) {
		reason = stays_local(skb, sandbox, flow, packet);
		if (reason)
			goto deny;
		return PASS;
	}

	if (!flow->synced) {
		flow->next_seq = payload_seq(packet);
		flow->synced = true;
	}
	bool debits = packet->payload && !counted_elsewhere(skb, sandbox);
	bool awaits_hello = flow->path == PATH_TUNNEL && !flow->verified;
	/* The debit checks the run and the rule too, so most segments need nothing else. */
	if (debits && !awaits_hello) {
		reason = debit_segment(flow, payload_seq(packet), packet->payload, layer);
		if (!reason)
			return PASS;
		if (reason != RULE_DROPPED && reason != RULE_EXPIRED && reason != RUN_ENDED)
			goto deny;
	}
	reason = recheck(sandbox, flow);
	/* If connect() was made under an earlier run, this one has yet to count the destination. */
	if (!reason && sandbox->flags & SANDBOX_CARRIES_ON && flow->path == PATH_DIRECT && opens_connection(packet))
		reason = debit_flow(flow, 0, 0, LAYER_CONNECT);
	if (reason)
		goto deny;
	if (!debits)
		return PASS;

	if (awaits_hello) {
		can_stall = !hello_has_begun(sk); /* The parser can start again, but not go back a segment. */
		enum hello_verdict hello_verdict = check_client_hello(skb, sk, flow, packet);
		if (hello_verdict != HELLO_PASS)
			return hello_verdict == HELLO_WAIT ? DROP : stop_connection(skb, sk, sandbox, flow, packet);
		layer = LAYER_TLS;
	}
	reason = debit_segment(flow, payload_seq(packet), packet->payload, layer);
	if (!reason)
		return PASS;
	if (awaits_hello) {
		flow->verified = false;
		bpf_sk_storage_delete(&hellos, sk);
	}
deny:
	can_stall &= must_stall(sandbox, flow->run, reason);
	flow->run = sandbox->run;
	/* One `run_ended` event stands for all the flows that a run's end cuts short. */
	if (reason != RUN_ENDED)
		report_denial(flow, reason, layer);
	/* TCP sends the segment again, and by then a person may have reauthorized the run. */
	if (can_stall && !(packet->flags & TCP_RST))
		return DROP;
	return stop_connection(skb, sk, sandbox, flow, packet);
}

/* A UDP socket may talk to anyone, so each datagram is judged. */
INLINE int send_datagram(skb_ctx *skb, const struct sandbox *sandbox, const struct flow *socket,
			 const struct packet *packet, struct flow *flow)
{
	enum peer peer = peer_of(skb, sandbox, packet, true);
	if (peer == PEER_OWN)
		return PASS;

	enum reason reason;
	bool to_resolver = socket->path == PATH_STEERED && is_loopback(&packet->target) &&
			   (peer != PEER_FOREIGN || !socket->many_peers);
	if (to_resolver) {
		flow->address = socket->address;
		flow->port = socket->port;
		reason = judge_past_stall(sandbox, flow);
		if (!reason)
			reason = peer == PEER_OUR_LISTENER ? record_orig_dst(skb, flow, packet) : SERVICE_DOWN;
		if (reason)
			report_denial(flow, reason, LAYER_PACKET);
		return reason ? DROP : PASS;
	}

	reason = judge(sandbox, flow);
	if (reason && peer == PEER_NONE)
		return PASS; /* Nobody on the node listens there, and the kernel will say so. */
	/* NAT may have changed the address. What was asked for is certain only if there has been one peer. */
	if (reason && socket->port && !socket->many_peers) {
		flow->address = socket->address;
		flow->port = socket->port;
		reason = judge(sandbox, flow);
	}
	if (!reason && flow->path != PATH_DIRECT)
		reason = UNKNOWN_FLOW; /* It is for port 53, from a socket that we did not steer. */
	if (!reason && !counted_elsewhere(skb, sandbox))
		reason = debit_flow(flow, packet->payload ?: 1, 0, LAYER_PACKET);
	if (!reason)
		return PASS;
	report_denial(flow, reason == ADDRESS_NOT_RESOLVED && is_loopback(&flow->address) ? LOCAL_LISTENER : reason,
		      LAYER_PACKET);
	return must_stall(sandbox, flow->run, reason) ? DROP_QUIETLY : DROP;
}

INLINE sock_ctx *socket_of(skb_ctx *skb)
{
	sock_ctx *sk = skb->sk;
	return sk ? bpf_sk_fullsock(sk) : NULL;
}

SEC("cgroup_skb/egress")
int on_egress(skb_ctx *skb)
{
	struct sandbox *sandbox = this_sandbox();
	sock_ctx *sk = socket_of(skb);
	if (!sandbox || !sk)
		return DROP;
	struct flow *socket = bpf_sk_storage_get(&flows, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	if (!socket)
		return DROP;

	struct packet packet = {};
	enum reason reason = read_packet(skb, 0, &packet);
	/* A raw socket from before the attach can write any header. */
	if (!reason && sk->type != (packet.protocol == IPPROTO_TCP ? SOCK_STREAM : SOCK_DGRAM))
		reason = PROTOCOL_NOT_ALLOWED;
	if (!reason && packet.protocol == IPPROTO_TCP) {
		if (sk->state == BPF_TCP_LISTEN)
			/* This is the answer to a SYN that on_ingress let in. */
			return packet.payload ? DROP : PASS;
		return send_segment(skb, sk, sandbox, socket, &packet);
	}

	struct flow flow = {
		.sandbox = sandbox->number,
		.run = sandbox->run,
		.address = packet.target,
		.port = packet.target_port,
		.protocol = packet.protocol,
		.process = socket->process,
	};
	if (!reason)
		return send_datagram(skb, sandbox, socket, &packet, &flow);
	report_denial(&flow, reason, LAYER_PACKET);
	return sk->protocol == IPPROTO_TCP && sk->type == SOCK_STREAM ?
		       stop_connection(skb, sk, sandbox, socket, &packet) :
		       DROP;
}

/* Judge a SYN for a listener, or a datagram. */
INLINE int receive_unsolicited(skb_ctx *skb, const struct sandbox *sandbox, const struct packet *packet)
{
	enum peer peer = peer_of(skb, sandbox, packet, false);
	if (peer == PEER_OWN || peer == PEER_OUR_LISTENER)
		return PASS;

	struct flow flow = { .address = packet->source, .port = packet->source_port, .protocol = packet->protocol };
	enum reason reason = INBOUND_NOT_ALLOWED;
	if (packet->protocol == IPPROTO_UDP && !judge(sandbox, &flow) && flow.path == PATH_DIRECT)
		return PASS;
	describe_inbound(&flow, packet, false);
	if (packet->protocol == IPPROTO_TCP)
		reason = judge_inbound(sandbox, &flow) ?: debit_flow(&flow, 0, 0, LAYER_CONNECT);
	if (!reason)
		return PASS;
	flow.path = PATH_INBOUND;
	report_denial(&flow, reason, LAYER_PACKET);
	return DROP;
}

SEC("cgroup_skb/ingress")
int on_ingress(skb_ctx *skb)
{
	struct sandbox *sandbox = this_sandbox();
	sock_ctx *sk = socket_of(skb);
	if (!sandbox || !sk)
		return DROP;

	struct packet packet = {};
	if (sk->type != SOCK_STREAM || sk->state == BPF_TCP_LISTEN) {
		if (read_packet(skb, 0, &packet))
			return DROP;
		if (packet.protocol == IPPROTO_TCP && !opens_connection(&packet))
			return sk->type == SOCK_STREAM ? PASS : DROP;
		return receive_unsolicited(skb, sandbox, &packet);
	}

	struct flow *flow = bpf_sk_storage_get(&flows, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	if (!flow)
		return DROP;
	if (flow->path == PATH_OWN || flow->path == PATH_STEERED)
		return PASS;
	enum reason reason = RUN_ENDED;
	if (flow->path != PATH_NONE && flow->path != PATH_STOPPED) {
		/* An acknowledgement brings nothing in, and what it lets out is judged on its way. */
		if (skb->len <= LARGEST_HEADERS && !read_packet(skb, 0, &packet) && !packet.payload)
			return PASS;
		reason = recheck(sandbox, flow);
		if (!reason)
			return PASS;
		if (must_stall(sandbox, flow->run, reason))
			return DROP;
	}

	if (read_packet(skb, 0, &packet))
		return DROP;
	if (flow->path == PATH_NONE)
		reason = judge_existing(skb, sandbox, flow, &packet, false);
	if (!reason)
		return PASS;
	if (reason != RUN_ENDED)
		report_denial(flow, reason, LAYER_PACKET);
	return stop_connection(skb, sk, sandbox, flow, &packet);
}
