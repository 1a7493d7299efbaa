/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A guest's driver may leave a packet's checksum to the node, and says where to write it. The write comes after
 * our verdict, and its value is the guest's to choose, so it must not fall on an address or a port.
 */
#pragma once
#include "link_refusals.h"

HELPER(113, long, probe_read_kernel, void *to, u32 size, const void *from);

/* No helper gives these. libbpf finds them in the running kernel's BTF. */
struct sk_buff {
	u8 ip_summed : 2;
	u16 csum_start, csum_offset, mac_header;
} __attribute__((preserve_access_index));

enum { FIELD_AT = 0, FIELD_SIZE = 1, FIELD_LEFT_SHIFT = 4, FIELD_RIGHT_SHIFT = 5 };
enum { CHECKSUM_PARTIAL = 3 };

#define about(skb, field, fact) __builtin_preserve_field_info(((struct sk_buff *)(skb))->field, fact)
#define read_field(to, skb, field) \
	bpf_probe_read_kernel(to, about(skb, field, FIELD_SIZE), (u8 *)(skb) + about(skb, field, FIELD_AT))

SHARED bool checksum_spares_headers(struct __sk_buff *skb, const struct packet *packet)
{
	u64 bits = 0;
	if (!packet || read_field(&bits, skb, ip_summed))
		return false;
	if (bits << about(skb, ip_summed, FIELD_LEFT_SHIFT) >> about(skb, ip_summed, FIELD_RIGHT_SHIFT) != CHECKSUM_PARTIAL)
		return true;

	u16 start = 0, offset = 0, frame = 0;
	if (read_field(&start, skb, csum_start) || read_field(&offset, skb, csum_offset) ||
	    read_field(&frame, skb, mac_header))
		return false;
	u32 usual = ETHERNET + ip_header_length(&packet->source) +
		    (packet->protocol == IPPROTO_UDP ? UDP_CHECKSUM_AT : TCP_CHECKSUM_AT);
	return start + offset >= frame + usual; /* further on is a tunnel's inner checksum */
}
