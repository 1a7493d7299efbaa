/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These functions say whether an address can be the guest's, and where the node routes it. */
#pragma once
#include "tc/maps.h"

/* An UNROUTED address is the node's own, or nobody's. */
enum route_result { BEHIND_LINK, ELSEWHERE, UNROUTED, ROUTE_UNKNOWN };

/* Find where the node routes an address. Routes may depend on `source`, which is optional and only for IPv6. */
GLOBAL enum route_result look_up_route(skb_ctx *skb, const struct link *link, const struct address *address,
				       const struct address *source)
{
	if (!link || !address)
		return ELSEWHERE;
	/* This is struct bpf_fib_lookup, with our address type in place of its unions. */
	struct {
		u8 family, protocol;
		u16 ports[2];
		u16 length; /* This is checked against the MTU, and 0 would mean this packet's length. */
		u32 device, tos;
		struct address source, target;
		u32 unused[4];
	} query = { .family = AF_INET6, .length = 1, .device = link->routed_by, .target = *address };
	_Static_assert(sizeof(query) == sizeof(struct bpf_fib_lookup), "the query must be the kernel's");

	if (!link->routed_by)
		return ROUTE_UNKNOWN;
	if (source)
		query.source = *source;
	if (is_ipv4(address)) {
		query.family = AF_INET;
		query.target = (struct address){ { address->word[3] } };
	}

	long result = bpf_fib_lookup(skb, &query, sizeof(query), 0);
	if (result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH)
		return query.device == link->routed_by ? BEHIND_LINK : ELSEWHERE;
	return result == BPF_FIB_LKUP_RET_FWD_DISABLED ? ROUTE_UNKNOWN :
	       result == BPF_FIB_LKUP_RET_UNSUPP_LWT   ? ELSEWHERE :
							 UNROUTED;
}

/* With another's address as the source, an allowed host's replies would carry data to that other. */
GLOBAL bool may_be_guest(skb_ctx *skb, const struct link *link, const struct address *source)
{
	u32 index = skb->ifindex;
	const struct guest_addresses *own = bpf_map_lookup_elem(&guest_addresses, &index);
	if (own && source) {
		for (int i = 0; i < MOST_GUEST_ADDRESSES; i++)
			if (same_address(&own->listed[i], source))
				return true;
		return false;
	}
	enum route_result place = look_up_route(skb, link, source, NULL);
	return place == BEHIND_LINK || place == ROUTE_UNKNOWN;
}

/* A bridge delivers by MAC, whatever the IP address that we judged. So hand the frame to the node to route. */
INLINE int hand_to_router(skb_ctx *skb, const struct link_context *context)
{
	if (!context->link->bridged)
		return is_multicast_mac(&context->frame.target) ? TC_DROP : TC_NEXT;
	if (same_mac(&context->frame.target, &context->link->router))
		return TC_NEXT;
	return bpf_skb_store_bytes(skb, 0, &context->link->router, sizeof(struct mac), 0) ? TC_DROP : TC_NEXT;
}
