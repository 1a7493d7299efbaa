/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These functions turn a packet into a reset or an ICMP error, so that a guest is refused at once and does not hang. */
#pragma once
#include "lib/packet.h"
#include "tc/maps.h"

#define TCP_HEADER 20
#define TCP_CHECKSUM_AT 16
#define UDP_CHECKSUM_AT 6
#define HOP_LIMIT 64

INLINE u32 ip_header_length(const struct address *address)
{
	return is_ipv4(address) ? IPV4_HEADER : IPV6_HEADER;
}

/* Return where the TCP or UDP header begins in a packet's frame. */
INLINE u32 transport_at(const struct packet *packet)
{
	return ETH_HLEN + ip_header_length(&packet->source) + packet->jumbo;
}

INLINE u32 acknowledged(skb_ctx *skb, const struct packet *packet)
{
	be32 ack = 0;
	bpf_skb_load_bytes(skb, transport_at(packet) + 8, &ack, sizeof(ack));
	return swap32(ack);
}

INLINE u16 fold(u32 sum)
{
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

/* Make the packet `length` bytes of `protocol`, and give the sum of its pseudo-header, or -1. */
GLOBAL long write_ip(skb_ctx *skb, const struct address *source, const struct address *target, u8 protocol, u32 length)
{
	if (!source || !target)
		return -1;
	be32 header[10] = {};
	u32 sum = swap32(protocol << 16 | length);
	if (bpf_skb_change_tail(skb, ETH_HLEN + ip_header_length(source) + length, 0))
		return -1;

	if (is_ipv4(source)) {
		header[0] = swap32(0x45000000 | (IPV4_HEADER + length));
		header[2] = swap32(HOP_LIMIT << 24 | protocol << 16);
		header[3] = source->word[3];
		header[4] = target->word[3];
		header[2] |= fold(bpf_csum_diff(NULL, 0, header, IPV4_HEADER, 0)) << 16;
		if (bpf_skb_store_bytes(skb, ETH_HLEN, header, IPV4_HEADER, 0))
			return -1;
		return bpf_csum_diff(NULL, 0, header + 3, 8, sum);
	}
	header[0] = swap32(6 << 28);
	header[1] = swap32(length << 16 | protocol << 8 | HOP_LIMIT);
	*(struct address *)(header + 2) = *source;
	*(struct address *)(header + 6) = *target;
	if (bpf_skb_store_bytes(skb, ETH_HLEN, header, IPV6_HEADER, 0))
		return -1;
	return bpf_csum_diff(NULL, 0, header + 2, 32, sum);
}

INLINE bool write_macs(skb_ctx *skb, const struct mac *source, const struct mac *target)
{
	struct mac macs[2] = { *target, *source };
	return !bpf_skb_store_bytes(skb, 0, macs, sizeof(macs), 0);
}

/* Turn the packet into a reset. With `ack` set, it answers a SYN. The helper builds the checksum, because it knows
 * whether that is offloaded.
 */
NOINLINE bool write_reset(skb_ctx *skb, const struct connection_key *key, bool to_guest, u32 seq, u64 ack)
{
	u32 ports = to_guest ? key->peer_port << 16 | key->guest_port : key->guest_port << 16 | key->peer_port;
	u32 flags = ack ? TCP_RST | TCP_ACK : TCP_RST;
	be32 tcp[5] = { swap32(ports), swap32(seq), swap32(ack), swap32(5 << 28 | flags << 16) };
	u32 at = ETH_HLEN + ip_header_length(&key->guest);

	long pseudo = write_ip(skb, to_guest ? &key->peer : &key->guest, to_guest ? &key->guest : &key->peer,
			       IPPROTO_TCP, TCP_HEADER);
	return pseudo >= 0 && !bpf_skb_store_bytes(skb, at, tcp, sizeof(tcp), 0) &&
	       !bpf_l4_csum_replace(skb, at + TCP_CHECKSUM_AT, 0, bpf_csum_diff(NULL, 0, tcp, sizeof(tcp), 0), 0) &&
	       !bpf_l4_csum_replace(skb, at + TCP_CHECKSUM_AT, 0, pseudo, BPF_F_PSEUDO_HDR);
}

/* Turn a datagram into an ICMP "administratively prohibited" error that quotes its headers. */
NOINLINE bool write_icmp_prohibited(skb_ctx *skb, const struct connection_key *key)
{
	be32 icmp[2 + (IPV6_HEADER + 8) / 4] = {};
	bool v4 = is_ipv4(&key->guest);
	u32 length = v4 ? 8 + IPV4_HEADER + 8 : sizeof(icmp);
	if (v4 ? bpf_skb_load_bytes(skb, ETH_HLEN, icmp + 2, IPV4_HEADER + 8) :
		 bpf_skb_load_bytes(skb, ETH_HLEN, icmp + 2, IPV6_HEADER + 8))
		return false;

	long pseudo = write_ip(skb, &key->peer, &key->guest, v4 ? IPPROTO_ICMP : IPPROTO_ICMPV6, length);
	if (pseudo < 0)
		return false;
	icmp[0] = swap32(v4 ? 3 << 24 | 13 << 16 : 1 << 24 | 1 << 16);
	icmp[0] |= fold(bpf_csum_diff(NULL, 0, icmp, sizeof(icmp), v4 ? 0 : pseudo)) << 16;
	if (v4)
		return !bpf_skb_store_bytes(skb, ETH_HLEN + IPV4_HEADER, icmp, 8 + IPV4_HEADER + 8, 0);

	/* If the datagram's checksum was offloaded it is still to be written, over a field that we leave unused.
	 * This makes that come to nothing, and cancels out if it was not.
	 */
	u32 at = ETH_HLEN + IPV6_HEADER;
	return !bpf_skb_store_bytes(skb, at, icmp, sizeof(icmp), 0) &&
	       !bpf_l4_csum_replace(skb, at + UDP_CHECKSUM_AT, 0, pseudo, BPF_F_PSEUDO_HDR) &&
	       !bpf_l4_csum_replace(skb, at + UDP_CHECKSUM_AT, 0, ~(u32)pseudo, 0);
}

/* Answer a packet from the guest that will not pass. */
GLOBAL int reject(skb_ctx *skb, const struct ethernet *frame, const struct packet *packet,
		  const struct connection_key *key)
{
	if (!frame || !packet || !key)
		return TC_DROP;
	bool written;
	if (packet->protocol == IPPROTO_UDP) {
		written = !is_multicast_or_broadcast(&key->peer) && write_icmp_prohibited(skb, key);
	} else if (packet->flags & TCP_ACK) {
		written = write_reset(skb, key, true, acknowledged(skb, packet), 0);
	} else {
		written = write_reset(skb, key, true, 0, 1ULL << 32 | (packet->seq + 1));
	}
	if (!written || !write_macs(skb, &frame->target, &frame->source))
		return TC_DROP;
	return bpf_redirect(skb->ifindex, 0);
}

/* Hand the guest a reset in place of a segment that will not pass. */
GLOBAL int pass_as_reset(skb_ctx *skb, const struct connection_key *key, u32 seq)
{
	return key && write_reset(skb, key, true, seq, 0) ? TC_NEXT : TC_DROP;
}

/* Reset both ends of a connection, using up the packet. The peer's reset comes in as if from the guest, and
 * takes the connection's entry with it.
 */
GLOBAL int reset_both(skb_ctx *skb, const struct link_state *state, struct connection *connection)
{
	if (!state || !connection)
		return TC_DROP;
	struct connection_key key = connection->key;
	u32 peer_seq = connection->peer_seq, seq = connection->flow.next_seq + !!connection->guest_closed;

	connection->flow.path = PATH_STOPPED;
	if (write_reset(skb, &key, true, peer_seq, 1ULL << 32 | seq) && write_macs(skb, &state->gateway, &state->guest))
		bpf_clone_redirect(skb, skb->ifindex, 0);
	if (!write_reset(skb, &key, false, seq, 0) || !write_macs(skb, &state->guest, &state->gateway))
		return TC_DROP;
	return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
}
