/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The interface hook's state, and the ABI that only it uses. Mirrored in ebpf_egress/kernel/links/structs.py. */
#pragma once
#include "maps.h"

/* TC_NEXT leaves the packet to whatever else is on the link. */
enum { TC_NEXT = -1, TC_DROP = 2 };
enum { ETHERNET = 14, ETH_P_IP = 0x0800, ETH_P_ARP = 0x0806, ETH_P_IPV6 = 0x86dd };
enum { IPPROTO_ICMP = 1, IPPROTO_ICMPV6 = 58, IPV4_HEADER = 20, IPV6_HEADER = 40 };
enum { BPF_MAP_TYPE_HASH_OF_MAPS = 13 };
enum { BPF_F_INGRESS = 1, BPF_F_PSEUDO_HDR = 16, BPF_F_MARK_MANGLED_0 = 32 };

HELPER(10, long, l3_csum_replace, struct __sk_buff *, u32 offset, u64 from, u64 to, u64 size);
HELPER(11, long, l4_csum_replace, struct __sk_buff *, u32 offset, u64 from, u64 to, u64 flags);
HELPER(13, long, clone_redirect, struct __sk_buff *, u32 ifindex, u64 flags);
HELPER(23, long, redirect, u32 ifindex, u64 flags);
HELPER(28, long, csum_diff, const void *from, u32 from_size, const void *to, u32 to_size, u32 seed);
HELPER(38, long, skb_change_tail, struct __sk_buff *, u32 length, u64 flags);
HELPER(69, long, fib_lookup, struct __sk_buff *, void *query, int size, u32 flags);
HELPER(163, long, check_mtu, struct __sk_buff *, u32 ifindex, u32 *mtu, s32 difference, u64 flags);

struct mac {
	u16 part[3];
};

struct ethernet {
	struct mac target, source;
	be16 type;
};

INLINE bool same_mac(const struct mac *a, const struct mac *b)
{
	return !((a->part[0] ^ b->part[0]) | (a->part[1] ^ b->part[1]) | (a->part[2] ^ b->part[2]));
}

INLINE bool is_group(const struct mac *mac)
{
	return mac->part[0] & 1;
}

/* What the daemon says of a link. */
struct link {
	u32 sandbox;
	u32 routed_by; /* the device by which the node routes to the guest: the link, its bridge, or 0 for none */
	struct mac router; /* of that bridge */
	u16 bridged;
};

/* What the hook has learnt of it. */
struct link_state {
	long long credit; /* packets whose headers the guest may yet send for free */
	u64 chatter_paced_to;
	struct mac guest, gateway;
	u16 known; /* `guest` is set, for good */
	u16 next_port;
};

/* A steered connection has a second entry, for the way back, whose key is only its `steered_port`. */
struct connection_key {
	struct address guest, peer;
	u16 guest_port, peer_port;
};

struct connection {
	struct flow flow;
	struct connection_key key;
	u32 first_seq;
	u32 peer_seq; /* what the guest expects next */
	u16 steered_port;
	u8 guest_closed, peer_closed;
};

struct connection_table {
	int (*type)[BPF_MAP_TYPE_LRU_HASH];
	int (*max_entries)[1];
	int (*key_size)[sizeof(struct connection_key)];
	int (*value_size)[sizeof(struct connection)];
};

struct table_key {
	u32 link;
	u32 protocol;
};

MAP(links, HASH, u32, struct link, 8192, BPF_F_NO_PREALLOC);
MAP(link_states, HASH, u32, struct link_state, 8192, BPF_F_NO_PREALLOC);
MAP(steering, ARRAY, u32, u32, 1, 0); /* the node's end of the veth to our listeners */

/* A table for each link and protocol, so that a flood forgets only the flooder's own connections. */
struct {
	int (*type)[BPF_MAP_TYPE_HASH_OF_MAPS];
	int (*max_entries)[16384];
	int (*map_flags)[BPF_F_NO_PREALLOC];
	struct table_key *key;
	struct connection_table *values[];
} connections SEC(".maps");

INLINE void *table_of(u32 link, u32 protocol)
{
	struct table_key key = { link, protocol };
	return bpf_map_lookup_elem(&connections, &key);
}

/* Everything known about the link that a packet is on. */
struct port {
	struct link *link;
	struct link_state *state;
	struct sandbox *sandbox;
	struct ethernet frame;
};

INLINE bool find_port(struct __sk_buff *skb, struct port *port)
{
	u32 index = skb->ifindex;
	port->link = bpf_map_lookup_elem(&links, &index);
	port->state = bpf_map_lookup_elem(&link_states, &index);
	if (!port->link || !port->state)
		return false;
	port->sandbox = bpf_map_lookup_elem(&sandboxes, &port->link->sandbox);
	return port->sandbox && !bpf_skb_load_bytes(skb, 0, &port->frame, sizeof(port->frame));
}
