/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These functions find who is at the other end of traffic that stays on the node. */
#pragma once
#include "include/maps.h"
#include "lib/packet.h"

#define CGROUP_DEPTH 24

enum peer { PEER_NONE, PEER_OWN, PEER_OUR_LISTENER, PEER_FOREIGN };

INLINE struct sandbox *this_sandbox(void)
{
	return bpf_map_lookup_elem(&sandboxes, bpf_get_local_storage(&cgroups, 0));
}

/* Find the socket that would receive a packet. The caller releases it. */
INLINE sock_ctx *receiver(volatile void *ctx, u16 protocol, const struct address *source, u16 source_port,
			  const struct address *target, u16 target_port)
{
	struct {
		be32 source, target;
		be16 source_port, target_port;
	} v4 = { source->word[3], target->word[3], swap16(source_port), swap16(target_port) };
	struct {
		struct address source, target;
		be16 source_port, target_port;
	} v6 = { *source, *target, v4.source_port, v4.target_port };

	if (protocol == IPPROTO_TCP)
		return is_ipv4(target) ? bpf_sk_lookup_tcp(ctx, &v4, sizeof(v4), BPF_F_CURRENT_NETNS, 0) :
					 bpf_sk_lookup_tcp(ctx, &v6, sizeof(v6), BPF_F_CURRENT_NETNS, 0);
	return is_ipv4(target) ? bpf_sk_lookup_udp(ctx, &v4, sizeof(v4), BPF_F_CURRENT_NETNS, 0) :
				 bpf_sk_lookup_udp(ctx, &v6, sizeof(v6), BPF_F_CURRENT_NETNS, 0);
}

/* Say whether a socket is our listener for this sandbox. The mark is stored with the socket, so a process that takes
 * over the port of a dead daemon does not have it.
 */
INLINE bool serves(sock_ctx *sk, const struct sandbox *sandbox)
{
	u32 *served = bpf_sk_storage_get(&listeners, sk, NULL, 0);
	return served && *served == sandbox->number;
}

/* Find who listens at an address, as far as connect() can tell: it sees our socket storage, but not a socket's cgroup.
 */
NOINLINE enum peer listener_at(sock_addr_ctx *ctx, const struct sandbox *sandbox, const struct address *address,
			       u16 port)
{
	sock_ctx *sk = receiver(ctx, IPPROTO_TCP, address, 0, address, port);
	if (!sk)
		return PEER_NONE;
	struct flow *stored = bpf_sk_storage_get(&flows, sk, NULL, 0);
	enum peer peer = stored && stored->sandbox == sandbox->number ? PEER_OWN : PEER_FOREIGN;
	if (serves(sk, sandbox))
		peer = PEER_OUR_LISTENER;
	bpf_sk_release(sk);
	return peer;
}

INLINE bool in_sandbox(sock_ctx *sk, const struct sandbox *sandbox)
{
#pragma nounroll
	for (int level = 1; level <= CGROUP_DEPTH; level++) {
		u64 id = bpf_sk_ancestor_cgroup_id(sk, level);
		if (!id || id == sandbox->cgroup_id)
			return id;
	}
	return false;
}

/* Find who owns the socket at the far end of a packet on the loopback device. */
NOINLINE enum peer peer_of(skb_ctx *skb, const struct sandbox *sandbox, const struct packet *packet, bool outgoing)
{
	u32 leaves_by = skb->ifindex, came_by = skb->ingress_ifindex;
	if ((outgoing ? leaves_by : came_by) != LOOPBACK_IFINDEX || is_multicast_or_broadcast(&packet->target))
		return PEER_FOREIGN;
	const struct address *near = outgoing ? &packet->source : &packet->target;
	const struct address *far = outgoing ? &packet->target : &packet->source;
	u16 near_port = outgoing ? packet->source_port : packet->target_port;
	u16 far_port = outgoing ? packet->target_port : packet->source_port;

	/* A socket bound to a device hides from this lookup, yet gets what is sent to that device's address. So
	 * beyond loopback, finding nobody proves nothing; nor does finding a socket that may share its port.
	 */
	bool certain = is_loopback(far);
	if (!certain && packet->protocol == IPPROTO_UDP)
		return PEER_FOREIGN;
	/* A SYN goes to the listener, whatever is left of an earlier connection on the same ports. */
	if (outgoing && opens_connection(packet) && !packet->payload)
		near_port = 0;

	sock_ctx *sk = receiver(skb, packet->protocol, near, near_port, far, far_port);
	if (!sk)
		return certain ? PEER_NONE : PEER_FOREIGN;
	enum peer peer = PEER_FOREIGN;
	if (serves(sk, sandbox))
		peer = PEER_OUR_LISTENER;
	else if (in_sandbox(sk, sandbox) && (certain || !sk->bound_dev_if))
		peer = PEER_OWN;
	bpf_sk_release(sk);
	return peer;
}
