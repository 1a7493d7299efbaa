/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Both families use one address type, in which IPv4 is held as ::ffff:a.b.c.d. */
#pragma once
#include "include/base.h"

struct address {
	be32 word[4];
};

INLINE struct address from_ipv4(be32 ip)
{
	return (struct address){ { 0, 0, swap32(0xffff), ip } };
}

INLINE bool is_ipv4(const struct address *a)
{
	return !(a->word[0] | a->word[1]) && a->word[2] == swap32(0xffff);
}

INLINE bool same_address(const struct address *a, const struct address *b)
{
	return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]) |
		 (a->word[3] ^ b->word[3]));
}

INLINE struct address loopback_like(const struct address *a)
{
	return is_ipv4(a) ? from_ipv4(swap32(0x7f000001)) : (struct address){ { 0, 0, 0, swap32(1) } };
}

INLINE bool is_unspecified(const struct address *a)
{
	return !a->word[3] && (is_ipv4(a) || !(a->word[0] | a->word[1] | a->word[2]));
}

INLINE bool is_loopback(const struct address *a)
{
	if (is_ipv4(a))
		return swap32(a->word[3]) >> 24 == 127;
	return !(a->word[0] | a->word[1] | a->word[2]) && a->word[3] == swap32(1);
}

/* The broadcasts meant here are those that the loopback device delivers. */
INLINE bool is_multicast_or_broadcast(const struct address *a)
{
	if (is_ipv4(a))
		return swap32(a->word[3]) >> 28 >= 14 || a->word[3] == swap32(0x7fffffff);
	return swap32(a->word[0]) >> 24 == 0xff;
}
