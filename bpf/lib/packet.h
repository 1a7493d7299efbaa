/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This reads the IP and transport headers of a packet. */
#pragma once
#include "include/address.h"
#include "include/reasons.h"

enum tcp_flag { TCP_FIN = 1, TCP_SYN = 2, TCP_RST = 4, TCP_ACK = 16 };

struct packet {
	struct address source, target;
	u16 source_port, target_port;
	u16 protocol;
	u16 flags;
	u32 seq;
	u32 jumbo; /* This is the length of BIG TCP's header, if there is one after the IPv6 header. */
	u32 payload_at;
	u32 payload; /* This is the payload's length, before any segmentation. */
};

/* Before Linux 7, BIG TCP puts this header in an IPv6 GSO packet of over 64 KiB, and takes it out again when it splits
 * the packet. Each of its bytes has only one right value, so it carries nothing.
 */
struct jumbo_header {
	u8 protocol, length, option, option_length;
	be32 payload;
};

INLINE bool has_jumbo_header(skb_ctx *skb, u32 at)
{
	struct jumbo_header header;
	u32 payload = skb->len - at;
	return payload > 0xffff && skb->gso_size && !bpf_skb_load_bytes(skb, at, &header, sizeof(header)) &&
	       header.protocol == IPPROTO_TCP && !header.length && header.option == IPV6_TLV_JUMBO &&
	       header.option_length == sizeof(header.payload) && header.payload == swap32(payload);
}

/* Read the packet whose IP header is at `at`. Options and other extension headers are refused: they would carry
 * bytes that nobody counts, and a routing header sends the packet somewhere else.
 */
GLOBAL enum reason read_packet(skb_ctx *skb, u32 at, struct packet *packet)
{
	union {
		struct {
			u8 version_length, unused[5];
			be16 fragment;
			u8 ttl, protocol;
			be16 checksum;
			be32 source, target;
		} v4;
		struct {
			u8 unused[6], protocol, ttl;
			struct address source, target;
		} v6;
		struct {
			be16 source_port, target_port;
			be32 seq, ack;
			u8 length, flags;
		} l4;
	} header;

	if (!packet)
		return MALFORMED_PACKET;
	*packet = (struct packet){};
	if (bpf_skb_load_bytes(skb, at, &header, sizeof(header.v4)))
		return MALFORMED_PACKET;
	if (header.v4.version_length >> 4 == 4) {
		packet->source = from_ipv4(header.v4.source);
		packet->target = from_ipv4(header.v4.target);
		packet->protocol = header.v4.protocol;
		if (header.v4.version_length != 0x45 || header.v4.fragment & swap16(0x3fff))
			return MALFORMED_PACKET;
		at += sizeof(header.v4);
	} else {
		if (header.v4.version_length >> 4 != 6 || bpf_skb_load_bytes(skb, at, &header, sizeof(header.v6)))
			return MALFORMED_PACKET;
		packet->source = header.v6.source;
		packet->target = header.v6.target;
		packet->protocol = header.v6.protocol;
		/* On the wire a mapped address is IPv6, and must not borrow an IPv4 grant. */
		if (is_ipv4(&packet->source) || is_ipv4(&packet->target))
			return MALFORMED_PACKET;
		at += sizeof(header.v6);
		if (packet->protocol == IPPROTO_HOPOPTS && has_jumbo_header(skb, at)) {
			packet->protocol = IPPROTO_TCP;
			packet->jumbo = sizeof(struct jumbo_header);
			at += sizeof(struct jumbo_header);
		}
	}

	if (packet->protocol == IPPROTO_TCP) {
		if (bpf_skb_load_bytes(skb, at, &header, sizeof(header.l4)) || header.l4.length >> 4 < 5)
			return MALFORMED_PACKET;
		packet->seq = swap32(header.l4.seq);
		packet->flags = header.l4.flags;
		at += (header.l4.length >> 4) * 4;
	} else if (packet->protocol == IPPROTO_UDP) {
		if (bpf_skb_load_bytes(skb, at, &header, 8))
			return MALFORMED_PACKET;
		at += 8;
	} else {
		return PROTOCOL_NOT_ALLOWED;
	}
	packet->source_port = swap16(header.l4.source_port);
	packet->target_port = swap16(header.l4.target_port);

	u32 length = skb->len;
	if (at > length)
		return MALFORMED_PACKET;
	packet->payload_at = at;
	packet->payload = length - at;
	return ALLOWED;
}

INLINE bool opens_connection(const struct packet *packet)
{
	return (packet->flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
}

/* A SYN takes up one sequence number before its data. */
INLINE u32 payload_seq(const struct packet *packet)
{
	return packet->seq + !!(packet->flags & TCP_SYN);
}
