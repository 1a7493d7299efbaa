/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This steers a guest's packets to our listeners. They are in a namespace of the daemon's, behind one veth, so steering
 * needs none of the node's routes or firewall, and ends with the daemon. Guests may share an address, so the source
 * address is made from the link's index, and we choose the source port.
 */
#pragma once
#include "lib/orig_dst.h"
#include "lib/verdict.h"
#include "tc/reject.h"

#define STEERED_IPV4 0x40000000 /* This is 64.0.0.0/3, which is seen only in that namespace. */
#define STEERED_IPV6 0xfd000000
#define LINK_INDEX_BITS 0x1fffffff
#define LISTENER_MAC ((struct mac){ { 0x0002, 0, 0x0800 } }) /* This is 02:00:00:00:00:08. */
#define PORTS 65536

INLINE struct address steered_address(bool v4, u32 link)
{
	return v4 ? from_ipv4(swap32(STEERED_IPV4 | link)) :
		    (struct address){ { swap32(STEERED_IPV6), 0, swap32(1), swap32(link) } };
}

INLINE struct address listener_address(bool v4)
{
	return v4 ? from_ipv4(swap32(API_ADDRESS)) : (struct address){ { swap32(STEERED_IPV6), 0, 0, swap32(8) } };
}

/* Give a packet the addresses and ports in `to`, whose `guest` is the source. */
NOINLINE bool translate(skb_ctx *skb, const struct packet *packet, const struct connection_key *to)
{
	bool udp = packet->protocol == IPPROTO_UDP;
	u32 at = transport_at(packet), checksum_at = at + (udp ? UDP_CHECKSUM_AT : TCP_CHECKSUM_AT);
	u64 optional = udp ? BPF_F_MARK_MANGLED_0 : 0;
	be32 old_ports = swap32(packet->source_port << 16 | packet->target_port);
	be32 ports = swap32(to->guest_port << 16 | to->peer_port);
	long change = bpf_csum_diff(&packet->source, 2 * sizeof(struct address), to, 2 * sizeof(struct address), 0);

	if (is_ipv4(&packet->source)) {
		be32 addresses[2] = { to->guest.word[3], to->peer.word[3] };
		if (bpf_skb_store_bytes(skb, ETH_HLEN + 12, addresses, sizeof(addresses), 0) ||
		    bpf_l3_csum_replace(skb, ETH_HLEN + 10, 0, change, 0))
			return false;
	} else if (bpf_skb_store_bytes(skb, ETH_HLEN + 8, to, 2 * sizeof(struct address), 0)) {
		return false;
	}
	return !bpf_skb_store_bytes(skb, at, &ports, sizeof(ports), 0) &&
	       !bpf_l4_csum_replace(skb, checksum_at, 0, change, BPF_F_PSEUDO_HDR | optional) &&
	       !bpf_l4_csum_replace(skb, checksum_at, old_ports, ports, sizeof(ports) | optional);
}

/* Return the veth to our listeners, or 0 if it has gone with the daemon. */
INLINE u32 steering_link(skb_ctx *skb)
{
	u32 first = 0, length = 1;
	u32 *index = bpf_map_lookup_elem(&steering, &first);
	return index && *index && bpf_check_mtu(skb, *index, &length, 0, 0) >= 0 ? *index : 0;
}

struct port_search {
	void *table;
	struct link_state *state;
	struct connection *connection;
};

/* Claim the link's next port. Return 0 if it is taken, so that the search goes on. */
static long claim_next_port(u32 attempt, struct port_search *search)
{
	struct connection_key back = { .guest_port = ++search->state->next_port };
	if (!back.guest_port)
		return 0;
	long error = bpf_map_update_elem(search->table, &back, search->connection, BPF_NOEXIST);
	/* The lookup marks the entry as used. A full table could otherwise evict it for the very next one. */
	if (!error && bpf_map_lookup_elem(search->table, &back))
		search->connection->steered_port = back.guest_port;
	return error != -EEXIST;
}

/* Ports are taken in turn, so that one rests for as long as it can before it is used again. A table holds far fewer
 * entries than there are ports, so the search finds one, and passes each held port only once in a round.
 */
INLINE bool allocate_steered_port(void *table, struct link_state *state, struct connection *connection)
{
	struct port_search search = { table, state, connection };
	bpf_loop(PORTS, claim_next_port, &search, 0);
	return connection->steered_port;
}

/* Say whether a steered connection still has its entry for replies. A table evicts the two entries separately. */
NOINLINE bool holds_steered_port(void *table, const struct connection *connection)
{
	struct connection_key key = { .guest_port = connection->steered_port };
	const struct connection *back = bpf_map_lookup_elem(table, &key);
	return back && back->key.guest_port == connection->key.guest_port &&
	       back->key.peer_port == connection->key.peer_port && same_address(&back->key.peer, &connection->key.peer) &&
	       same_address(&back->key.guest, &connection->key.guest);
}

GLOBAL int steer(skb_ctx *skb, const struct sandbox *sandbox, const struct connection *connection,
		 struct packet *packet, u32 link)
{
	if (!sandbox || !connection || !packet)
		return TC_DROP;
	bool v4 = is_ipv4(&packet->target), stream = packet->protocol == IPPROTO_TCP;
	struct connection_key to = { steered_address(v4, skb->ifindex), listener_address(v4), connection->steered_port,
				     listener_port(sandbox, &packet->target, stream) };
	struct mac listener = LISTENER_MAC;
	if (!translate(skb, packet, &to) || bpf_skb_store_bytes(skb, 0, &listener, sizeof(listener), 0))
		return TC_DROP;

	packet->source_port = to.guest_port;
	enum reason reason =
		!stream || opens_connection(packet) ? record_orig_dst(skb, &connection->flow, packet) : ALLOWED;
	if (!reason)
		return bpf_redirect(link, 0);
	report_denial(&connection->flow, reason, LAYER_PACKET);
	return TC_DROP;
}

/* Reset our own end of a connection that was evicted, which would otherwise hold its place until it timed out. */
INLINE int reset_listener(skb_ctx *skb, struct packet *packet)
{
	struct connection_key key = { packet->source, packet->target, packet->source_port, packet->target_port };
	struct ethernet frame;
	if (packet->protocol != IPPROTO_TCP || packet->flags & TCP_RST ||
	    bpf_skb_load_bytes(skb, 0, &frame, sizeof(frame)))
		return TC_DROP;
	return reject(skb, &frame, packet, &key);
}

/* This runs on the node's end of that veth. It undoes the translation, and sends the packet to the guest. */
SEC("tc")
int from_listeners(skb_ctx *skb)
{
	struct packet packet = {};
	if (read_packet(skb, ETH_HLEN, &packet))
		return TC_DROP;
	u32 link = swap32(packet.target.word[3]) & LINK_INDEX_BITS;
	struct link_state *state = bpf_map_lookup_elem(&link_states, &link);
	void *table = table_of(link, packet.protocol, DNS_PORT); /* Our only UDP listener is the resolver. */
	if (!state || !table)
		return TC_DROP;

	struct connection_key key = { .guest_port = packet.target_port };
	struct connection *back = bpf_map_lookup_elem(table, &key);
	if (!back)
		return reset_listener(skb, &packet);
	key = (struct connection_key){ back->key.peer, back->key.guest, back->key.peer_port, back->key.guest_port };
	if (is_ipv4(&key.guest) != is_ipv4(&packet.source) || !translate(skb, &packet, &key) ||
	    !write_macs(skb, &state->gateway, &state->guest))
		return TC_DROP;
	return bpf_redirect(link, 0);
}
