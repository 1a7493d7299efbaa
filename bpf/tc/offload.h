/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A guest's driver may leave a packet's checksum to the node, and says where to write it. The write comes after
 * our verdict, and its value is the guest's to choose, so it must not fall on an address or a port.
 */
#pragma once
#include "tc/reject.h"

/* No helper gives these fields. libbpf finds them in the running kernel's BTF. */
struct sk_buff {
	u8 ip_summed : 2;
	u16 csum_start, csum_offset, mac_header;
} __attribute__((preserve_access_index));

enum { CHECKSUM_PARTIAL = 3 }; /* The UAPI headers do not have this number. */

#define field_info(skb, field, fact) __builtin_preserve_field_info(((struct sk_buff *)(skb))->field, fact)
#define read_field(to, skb, field)                                                  \
	bpf_probe_read_kernel(to, field_info(skb, field, BPF_CORE_FIELD_BYTE_SIZE), \
			      (u8 *)(skb) + field_info(skb, field, BPF_CORE_FIELD_BYTE_OFFSET))

GLOBAL bool checksum_spares_headers(skb_ctx *skb, const struct packet *packet)
{
	u64 bits = 0;
	if (!packet || read_field(&bits, skb, ip_summed))
		return false;
	u64 top = bits << field_info(skb, ip_summed, BPF_CORE_FIELD_LSHIFT_U64);
	if (top >> field_info(skb, ip_summed, BPF_CORE_FIELD_RSHIFT_U64) != CHECKSUM_PARTIAL)
		return true;

	u16 start = 0, offset = 0, frame = 0;
	if (read_field(&start, skb, csum_start) || read_field(&offset, skb, csum_offset) ||
	    read_field(&frame, skb, mac_header))
		return false;
	u32 usual = transport_at(packet) + (packet->protocol == IPPROTO_UDP ? UDP_CHECKSUM_AT : TCP_CHECKSUM_AT);
	return start + offset >= frame + usual; /* An offset further on is a tunnel's inner checksum. */
}
