/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These maps hold the interface hook's state. ebpf_egress/kernel/links/structs.py repeats the layouts. */
#pragma once
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include "include/maps.h"
#include "lib/verdict.h"

/* TC_NEXT leaves the packet to whatever else is on the link. */
enum { TC_NEXT = TC_ACT_UNSPEC, TC_DROP = TC_ACT_SHOT };
enum { IPV4_HEADER = 20, IPV6_HEADER = 40 };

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

INLINE bool is_multicast_mac(const struct mac *mac)
{
	return mac->part[0] & 1;
}

/* The daemon writes this for each link. */
struct link {
	u32 sandbox;
	/* The node routes to the guest by this device: the link, its bridge, or 0 for none. */
	u32 routed_by;
	struct mac router; /* This is the MAC of that bridge. */
	u16 bridged;
};

/* The hook writes this as it learns about the link. */
struct link_state {
	long long credit; /* The guest may still send the headers of this many packets for free. */
	u64 control_bucket;
	struct mac guest, gateway;
	u16 known; /* This says that `guest` is set. It never changes after that. */
	u16 next_port;
};

/* A pod's addresses are known before it runs, so its sources are checked against these and not the node's routes. */
#define MOST_GUEST_ADDRESSES 8
struct guest_addresses {
	struct address listed[MOST_GUEST_ADDRESSES]; /* A shorter list is filled up with its first address. */
};

/* A steered connection has a second entry, for replies, whose key is only its `steered_port`. */
struct connection_key {
	struct address guest, peer;
	u16 guest_port, peer_port;
};

struct connection {
	struct flow flow;
	struct connection_key key;
	u32 first_seq;
	u32 peer_seq; /* The guest expects this sequence number next. */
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
MAP(guest_addresses, HASH, u32, struct guest_addresses, 8192, BPF_F_NO_PREALLOC);
MAP(steering, ARRAY, u32, u32, 1, 0); /* This holds the node's end of the veth to our listeners. */

/* Each link has its own tables, so that a flood evicts only the flooder's own connections. There is one for TCP, one
 * for UDP, and one for DNS over UDP, whose flows are many and never close, and would push out the others.
 */
#define DNS_TABLE 256 /* No IP protocol has this number. */

struct {
	int (*type)[BPF_MAP_TYPE_HASH_OF_MAPS];
	int (*max_entries)[3 * 8192];
	int (*map_flags)[BPF_F_NO_PREALLOC];
	struct table_key *key;
	struct connection_table *values[];
} connections SEC(".maps");

INLINE void *table_of(u32 link, u32 protocol, u16 peer_port)
{
	struct table_key key = { link, protocol == IPPROTO_UDP && peer_port == DNS_PORT ? DNS_TABLE : protocol };
	return bpf_map_lookup_elem(&connections, &key);
}

/* This is everything that is known about the link that a packet is on. */
struct link_context {
	struct link *link;
	struct link_state *state;
	struct sandbox *sandbox;
	struct ethernet frame;
};

INLINE bool find_link_context(skb_ctx *skb, struct link_context *context)
{
	u32 index = skb->ifindex;
	context->link = bpf_map_lookup_elem(&links, &index);
	context->state = bpf_map_lookup_elem(&link_states, &index);
	if (!context->link || !context->state)
		return false;
	context->sandbox = bpf_map_lookup_elem(&sandboxes, &context->link->sandbox);
	return context->sandbox && !bpf_skb_load_bytes(skb, 0, &context->frame, sizeof(context->frame));
}
