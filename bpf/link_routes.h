/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Asking the node's routes whether an address can be the guest's. */
#pragma once
#include "link_maps.h"

enum { FIB_SUCCESS = 0, FIB_FORWARDING_OFF = 5, FIB_TUNNEL = 6, FIB_NO_NEIGHBOUR = 7 };

enum whereabouts { BEHIND_LINK, ELSEWHERE, UNROUTED /* the node's own, or nobody's */, UNKNOWABLE };

/* Routes may depend on a packet's `source`, which is optional and only for IPv6. */
SHARED enum whereabouts locate(struct __sk_buff *skb, const struct link *link, const struct address *address,
			       const struct address *source)
{
	if (!link || !address)
		return ELSEWHERE;
	struct {
		u8 family, protocol;
		u16 ports[2];
		u16 length; /* to check against the MTU; 0 would mean this packet's */
		u32 device, tos;
		struct address source, target;
		u32 unused[4];
	} query = { .family = AF_INET6, .length = 1, .device = link->routed_by, .target = *address };

	if (!link->routed_by)
		return UNKNOWABLE;
	if (source)
		query.source = *source;
	if (is_ipv4(address)) {
		query.family = AF_INET;
		query.target = (struct address){ { address->word[3] } };
	}

	long result = bpf_fib_lookup(skb, &query, sizeof(query), 0);
	if (result == FIB_SUCCESS || result == FIB_NO_NEIGHBOUR)
		return query.device == link->routed_by ? BEHIND_LINK : ELSEWHERE;
	return result == FIB_FORWARDING_OFF ? UNKNOWABLE : result == FIB_TUNNEL ? ELSEWHERE : UNROUTED;
}

/* With another's address as the source, an allowed host's replies would carry data to that other. */
INLINE bool may_be_guest(struct __sk_buff *skb, const struct link *link, const struct address *source)
{
	enum whereabouts place = locate(skb, link, source, NULL);
	return place == BEHIND_LINK || place == UNKNOWABLE;
}

/* A bridge delivers by MAC, whatever the IP address that we judged. So hand the frame to the node to route. */
INLINE int hand_to_router(struct __sk_buff *skb, const struct port *port)
{
	if (!port->link->bridged)
		return is_group(&port->frame.target) ? TC_DROP : TC_NEXT;
	if (same_mac(&port->frame.target, &port->link->router))
		return TC_NEXT;
	return bpf_skb_store_bytes(skb, 0, &port->link->router, sizeof(struct mac), 0) ? TC_DROP : TC_NEXT;
}
