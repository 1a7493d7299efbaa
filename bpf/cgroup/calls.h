/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These cgroup hooks run on socket calls. They refuse at once, and they steer. The packet hooks make the final
 * decision.
 */
#pragma once
#include "cgroup/local.h"
#include "cgroup/sni.h"
#include "lib/orig_dst.h"

enum { REFUSE, PERMIT };
/*
 * A socket polls writable below half of this, so the other half must hold a client's whole write. libcurl writes
 * 64 KiB and its framing. By HTTP/2, version 7.88 sends those bytes twice if the write blocks part of the way.
 */
#define STEERED_UNSENT_BYTES (192 * 1024)

INLINE int refuse_with(int error)
{
	bpf_set_retval(-error);
	return REFUSE;
}

INLINE void note_process(struct flow *flow)
{
	flow->process.pid = bpf_get_current_pid_tgid() >> 32;
	bpf_get_current_comm(flow->process.comm, sizeof(flow->process.comm));
}

INLINE struct address address_in(sock_addr_ctx *ctx, bool ipv6)
{
	struct address address =
		ipv6 ? (struct address){ { ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3] } } :
		       from_ipv4(ctx->user_ip4);
	return is_unspecified(&address) ? loopback_like(&address) : address;
}

INLINE void rewrite(sock_addr_ctx *ctx, bool ipv6, struct address address, u16 port)
{
	if (ipv6) {
		ctx->user_ip6[0] = address.word[0];
		ctx->user_ip6[1] = address.word[1];
		ctx->user_ip6[2] = address.word[2];
		ctx->user_ip6[3] = address.word[3];
	} else {
		ctx->user_ip4 = address.word[3];
	}
	ctx->user_port = swap16(port);
}

SEC("cgroup/sock_create")
int on_socket(sock_ctx *sk)
{
	struct sandbox *sandbox = this_sandbox();
	if (!sandbox)
		return REFUSE;

	u32 type = sk->type, protocol = sk->protocol;
	if ((type == SOCK_STREAM && protocol == IPPROTO_TCP) || (type == SOCK_DGRAM && protocol == IPPROTO_UDP)) {
		struct flow *flow = bpf_sk_storage_get(&flows, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
		if (!flow)
			return REFUSE;
		flow->sandbox = sandbox->number;
		note_process(flow);
		return PERMIT;
	}

	struct flow refused = { .sandbox = sandbox->number, .run = sandbox->run, .protocol = protocol };
	note_process(&refused);
	report_denial(&refused, PROTOCOL_NOT_ALLOWED, LAYER_CONNECT);
	/* Libraries that try MPTCP first fall back to TCP on this error. */
	return protocol == IPPROTO_MPTCP ? refuse_with(EPROTONOSUPPORT) : REFUSE;
}

/* A UDP socket is judged by the datagrams it sends: libc connects one to each answer merely to sort them. */
INLINE int set_datagram_peer(sock_addr_ctx *ctx, bool ipv6, const struct sandbox *sandbox, struct flow *flow)
{
	struct address address = address_in(ctx, ipv6);
	u16 port = swap16(ctx->user_port);

	if (flow->port && (flow->port != port || !same_address(&flow->address, &address)))
		flow->many_peers = true;
	if (flow->sandbox != sandbox->number)
		/* It is older than our hooks, so we do not know which peers it has named. */
		flow->many_peers = true;
	if (!flow->port || port == DNS_PORT) {
		flow->address = address;
		flow->port = port;
		flow->many_peers |= !port;
	}
	flow->sandbox = sandbox->number;
	flow->protocol = IPPROTO_UDP;
	if (port == DNS_PORT) {
		flow->path = PATH_STEERED;
		/* With no listener of this family, keep the port: the packet hook will refuse it. */
		rewrite(ctx, ipv6, loopback_like(&address), listener_port(sandbox, &address, false) ?: DNS_PORT);
	}
	return PERMIT;
}

/* Judge a TCP connection that is not to the sandbox's own loopback listener. */
INLINE enum reason judge_connect(sock_addr_ctx *ctx, const struct sandbox *sandbox, struct flow *flow)
{
	enum reason reason = judge_past_stall(sandbox, flow);
	if (reason || flow->path == PATH_TUNNEL)
		return reason;
	if (flow->path == PATH_DIRECT) {
		reason = debit_flow(flow, 0, 0, LAYER_CONNECT);
		if (!must_stall(sandbox, flow->run, reason))
			return reason;
		/* The SYN stalls, or the agent might give up before it is frozen. It is debited when it leaves. */
		report_denial(flow, reason, LAYER_CONNECT);
		return ALLOWED;
	}

	struct address local = loopback_like(&flow->address);
	u16 port = listener_port(sandbox, &local, true);
	return listener_at(ctx, sandbox, &local, port) == PEER_OUR_LISTENER ? ALLOWED : SERVICE_DOWN;
}

INLINE int open_stream(sock_addr_ctx *ctx, bool ipv6, const struct sandbox *sandbox, struct flow *flow)
{
	if (flow->path == PATH_TUNNEL || flow->path == PATH_STOPPED)
		bpf_sk_storage_delete(&hellos, ctx->sk); /* A socket can be connected again. */
	*flow = (struct flow){ .sandbox = sandbox->number, .run = sandbox->run, .protocol = IPPROTO_TCP };
	flow->address = address_in(ctx, ipv6);
	flow->port = swap16(ctx->user_port);
	note_process(flow);

	bool loopback = is_loopback(&flow->address) && !is_dns_or_api(flow);
	enum peer peer = loopback ? listener_at(ctx, sandbox, &flow->address, flow->port) : PEER_NONE;
	enum reason reason = peer == PEER_OWN ? LOCAL_LISTENER : judge_connect(ctx, sandbox, flow);
	if (!reason) {
		if (flow->path == PATH_STEERED) {
			rewrite(ctx, ipv6, loopback_like(&flow->address), listener_port(sandbox, &flow->address, true));
			/* Over loopback the send buffer grows to megabytes, which would hide a slow link from the client. */
			int unsent = STEERED_UNSENT_BYTES;
			bpf_setsockopt(ctx, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof(unsent));
		}
		return PERMIT;
	}

	flow->path = PATH_STOPPED;
	if (loopback && peer == PEER_NONE)
		/* This is the error that it would get without us. Programs poll for their own servers. */
		return refuse_with(ECONNREFUSED);
	if (loopback && (reason == ADDRESS_NOT_RESOLVED || reason == ADDRESS_GUARD))
		reason = LOCAL_LISTENER;
	if (!loopback && !is_dns_or_api(flow))
		peer = listener_at(ctx, sandbox, &flow->address, flow->port);

	/* A wildcard listener matches any address, and one from before the attach has no flow stored. The egress hook
	 * decides when it sees the SYN.
	 */
	if (peer == PEER_OWN || (peer == PEER_FOREIGN && sandbox->flags & SANDBOX_ADOPTED)) {
		flow->path = PATH_OWN;
		flow->reason = reason;
		return PERMIT;
	}
	report_denial(flow, reason, LAYER_CONNECT);
	return REFUSE;
}

INLINE int on_destination(sock_addr_ctx *ctx, bool ipv6, bool connecting)
{
	struct sandbox *sandbox = this_sandbox();
	struct flow *flow = bpf_sk_storage_get(&flows, ctx->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	if (!sandbox || !flow)
		return REFUSE;
	if (ctx->protocol == IPPROTO_UDP)
		return set_datagram_peer(ctx, ipv6, sandbox, flow);
	return connecting && ctx->protocol == IPPROTO_TCP ? open_stream(ctx, ipv6, sandbox, flow) : REFUSE;
}

/* Show a steered client the peer that it asked for: resolvers drop replies from anyone else. */
INLINE int on_peer(sock_addr_ctx *ctx, bool ipv6)
{
	struct sandbox *sandbox = this_sandbox();
	struct flow *flow = bpf_sk_storage_get(&flows, ctx->sk, NULL, 0);
	if (!sandbox || !flow || flow->path != PATH_STEERED)
		return PERMIT;
	struct address address = address_in(ctx, ipv6);
	if (flow->protocol == IPPROTO_TCP ||
	    (is_loopback(&address) && swap16(ctx->user_port) == listener_port(sandbox, &address, false)))
		rewrite(ctx, ipv6, flow->address, flow->port);
	return PERMIT;
}

/* Show a steered client the address that it would have had. Programs connect a socket just to learn that. */
INLINE int on_own_name(sock_addr_ctx *ctx, bool ipv6)
{
	struct sandbox *sandbox = this_sandbox();
	sock_ctx *sk = ctx->sk;
	struct flow *flow = bpf_sk_storage_get(&flows, sk, NULL, 0);
	if (!sandbox || !flow || flow->path != PATH_STEERED || is_loopback(&flow->address))
		return PERMIT;
	if (swap16(sk->dst_port) != listener_port(sandbox, &flow->address, flow->protocol == IPPROTO_TCP))
		return PERMIT;
	struct address *source = (struct address *)find_network(flow, LIST_SOURCE, 0);
	if (source && is_ipv4(source) == is_ipv4(&flow->address) && (ipv6 || is_ipv4(source)))
		rewrite(ctx, ipv6, *source, swap16(ctx->user_port));
	return PERMIT;
}

#define CALL_HOOK(call, body)             \
	SEC("cgroup/" #call)              \
	int on_##call(sock_addr_ctx *ctx) \
	{                                 \
		return body;              \
	}

CALL_HOOK(connect4, on_destination(ctx, false, true))
CALL_HOOK(connect6, on_destination(ctx, true, true))
CALL_HOOK(sendmsg4, on_destination(ctx, false, false))
CALL_HOOK(sendmsg6, on_destination(ctx, true, false))
CALL_HOOK(recvmsg4, on_peer(ctx, false))
CALL_HOOK(recvmsg6, on_peer(ctx, true))
CALL_HOOK(getpeername4, on_peer(ctx, false))
CALL_HOOK(getpeername6, on_peer(ctx, true))
CALL_HOOK(getsockname4, on_own_name(ctx, false))
CALL_HOOK(getsockname6, on_own_name(ctx, true))
