/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This checks the SNI of a tunnel. Checking the address is not enough, since hosts on a CDN share addresses. */
#pragma once
#include "lib/client_hello.h"
#include "lib/packet.h"
#include "lib/verdict.h"

MAP(hellos, SK_STORAGE, int, struct hello, 0, BPF_F_NO_PREALLOC);

enum hello_verdict { HELLO_PASS, HELLO_WAIT, HELLO_DENY };

/* The SNI must be a name that this sandbox resolved to this address. A ClientHello with no SNI passes only under a rule
 * for the address.
 */
INLINE enum reason judge_sni(struct flow *flow, struct hello *hello)
{
	struct grant *grant;
	if (hello->named) {
		hello->name.sandbox = flow->sandbox;
		u32 *name = bpf_map_lookup_elem(&names, &hello->name);
		grant = name ? find_grant(flow, *name, flow->port) : NULL;
	} else {
		grant = find_network(flow, IPPROTO_TCP, flow->port);
	}
	if (!grant || grant->path == PATH_STEERED)
		return hello->named ? SERVER_NAME_MISMATCH : SERVER_NAME_MISSING;

	enum reason reason = take_grant(flow, grant, bpf_ktime_get_boot_ns());
	flow->path = PATH_TUNNEL;
	return reason;
}

/* Dropping the start of a ClientHello makes TCP send it again with the next write, so that nothing leaves before we
 * have seen the SNI. That works only while all that is queued fits one burst, which on a real network is two segments.
 * If the same bytes come again, no more are coming to join them.
 */
INLINE bool can_hold(sock_ctx *sk, const struct hello *hello, u32 length)
{
	tcp_sock_ctx *tcp = bpf_tcp_sock(sk);
	u32 segment = tcp ? tcp->mss_cache : 0;
	return length != hello->held && length != segment && length < 2 * segment;
}

/* Take a segment of a tunnel whose ClientHello has not been accepted yet. A denial is reported here. */
NOINLINE enum hello_verdict check_client_hello(skb_ctx *skb, sock_ctx *sk, struct flow *flow,
					       const struct packet *packet)
{
	u32 known = flow->next_seq - payload_seq(packet);
	if ((s32)known < 0)
		return HELLO_WAIT; /* After a gap, we cannot tell what these bytes are. */
	if (known >= packet->payload)
		return HELLO_PASS;

	struct hello *hello = bpf_sk_storage_get(&hellos, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	if (!hello)
		return HELLO_WAIT;
	bool untouched = !(hello->header_read | hello->field);
	read_client_hello(skb, hello, packet->payload_at + known, packet->payload_at + packet->payload);

	enum reason reason = hello->fault;
	if (!reason && !hello->checked && (hello->named || hello->done)) {
		reason = judge_sni(flow, hello);
		hello->checked = true;
	}
	if (reason) {
		report_named_denial(flow, reason, LAYER_TLS, &hello->name, hello->digest);
		return HELLO_DENY;
	}

	if (hello->done) {
		flow->verified = true;
		bpf_sk_storage_delete(&hellos, sk);
	} else if (untouched && !hello->checked && !(packet->flags & TCP_SYN) && can_hold(sk, hello, packet->payload)) {
		__builtin_memset(hello, 0, sizeof(*hello));
		hello->held = packet->payload;
		return HELLO_WAIT;
	}
	return HELLO_PASS;
}
