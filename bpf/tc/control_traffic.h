/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Link control traffic is ARP, neighbour discovery and DHCP, which a guest needs to be on the network at all. None of
 * it is debited, so it must be well formed, stay on the link, and keep to a rate limit.
 */
#pragma once
#include "lib/packet.h"
#include "lib/token_bucket.h"
#include "tc/routes.h"
#include "tc/steering.h"

/* A guest may send 100 frames at once, and ten a second after that. */
#define CONTROL_GAP_NS 100000000ULL
#define CONTROL_BURST 100
#define DHCP_COST 10	   /* A DHCP request counts as this many frames. */
#define DHCP_LIMIT 548	   /* Every server must accept this many bytes. */
#define DISCOVERY_LIMIT 32 /* This many bytes hold a target address and one option. */

enum { DHCP_CLIENT_AT = 12, DHCP_RELAY_AT = 24 };
enum { ROUTER_SOLICITATION = 133, NEIGHBOUR_SOLICITATION = 135, NEIGHBOUR_ADVERTISEMENT = 136, ICMPV6_HOP_LIMIT = 255 };

INLINE bool take_control_tokens(struct link_state *state, u32 cost)
{
	return take_token(&state->control_bucket, cost * CONTROL_GAP_NS, CONTROL_BURST / cost);
}

INLINE bool is_link_scoped(const struct address *a)
{
	return swap32(a->word[0]) >> 22 == 0xfe80 >> 6 || swap32(a->word[0]) >> 16 == 0xff02;
}

NOINLINE enum reason send_arp(skb_ctx *skb, const struct link_context *context)
{
	struct {
		be16 hardware, protocol, lengths, operation;
		struct mac sender;
		u16 sender_ip[2];
		struct mac target;
		u16 target_ip[2];
	} arp;
	if (bpf_skb_load_bytes(skb, ETH_HLEN, &arp, sizeof(arp)) || arp.hardware != swap16(1) ||
	    arp.protocol != swap16(ETH_P_IP) || arp.lengths != swap16(0x0604) ||
	    (arp.operation != swap16(1) && arp.operation != swap16(2)))
		return MALFORMED_PACKET;

	struct address sender = from_ipv4(arp.sender_ip[0] | arp.sender_ip[1] << 16);
	struct address target = from_ipv4(arp.target_ip[0] | arp.target_ip[1] << 16);
	if (!same_mac(&arp.sender, &context->frame.source) ||
	    (sender.word[3] && !may_be_guest(skb, context->link, &sender)))
		return FORGED_SOURCE;
	/* On a bridge the neighbours hear it, so the address asked about must not be a free choice. */
	if (context->link->bridged && look_up_route(skb, context->link, &target, NULL) == ELSEWHERE)
		return MALFORMED_PACKET;
	if (!take_control_tokens(context->state, 1))
		return RATE_LIMITED;

	arp.target = arp.operation == swap16(1) ? (struct mac){} : context->frame.target;
	if (bpf_skb_change_tail(skb, ETH_HLEN + sizeof(arp), 0) ||
	    bpf_skb_store_bytes(skb, ETH_HLEN, &arp, sizeof(arp), 0))
		return MALFORMED_PACKET;
	return ALLOWED;
}

NOINLINE enum reason send_discovery(skb_ctx *skb, const struct link_context *context, const struct packet *packet)
{
	u8 hop_limit = 0, type = 0;
	bpf_skb_load_bytes(skb, ETH_HLEN + 7, &hop_limit, 1);
	bpf_skb_load_bytes(skb, ETH_HLEN + IPV6_HEADER, &type, 1);
	if ((type != ROUTER_SOLICITATION && type != NEIGHBOUR_SOLICITATION && type != NEIGHBOUR_ADVERTISEMENT) ||
	    hop_limit != ICMPV6_HOP_LIMIT || skb->len > ETH_HLEN + IPV6_HEADER + DISCOVERY_LIMIT)
		return PROTOCOL_NOT_ALLOWED;

	/* No router forwards from a link-scoped source, but it would from a global one. */
	const struct address *source = &packet->source, *target = &packet->target;
	if (!is_link_scoped(source) && !is_unspecified(source)) {
		if (!may_be_guest(skb, context->link, source))
			return FORGED_SOURCE;
		bool same_prefix = target->word[0] == source->word[0] && target->word[1] == source->word[1];
		if (!is_link_scoped(target) &&
		    (!same_prefix || look_up_route(skb, context->link, target, source) == ELSEWHERE))
			return PROTOCOL_NOT_ALLOWED;
	}
	return take_control_tokens(context->state, 1) ? ALLOWED : RATE_LIMITED;
}

INLINE bool is_dhcp(const struct packet *packet, bool from_guest)
{
	u16 client = from_guest ? packet->source_port : packet->target_port;
	u16 server = from_guest ? packet->target_port : packet->source_port;
	return packet->protocol == IPPROTO_UDP &&
	       (is_ipv4(&packet->target) ? client == 68 && server == 67 : client == 546 && server == 547);
}

/* A server answers the relay or the client address that a request names, echoing parts of it. */
INLINE bool asks_for_itself(skb_ctx *skb, const struct packet *packet)
{
	be32 client = 0, relay = 0;
	return !bpf_skb_load_bytes(skb, packet->payload_at + DHCP_CLIENT_AT, &client, sizeof(client)) &&
	       !bpf_skb_load_bytes(skb, packet->payload_at + DHCP_RELAY_AT, &relay, sizeof(relay)) && !relay &&
	       (!client || client == packet->source.word[3]);
}

/* A renewal is sent to its server's address, which could be any host's. As a broadcast it stays on the link. */
GLOBAL bool make_broadcast(skb_ctx *skb, const struct packet *packet)
{
	if (!packet)
		return false;
	struct connection_key to = { packet->source, from_ipv4(0xffffffff), packet->source_port, packet->target_port };
	return translate(skb, packet, &to);
}

INLINE enum reason send_dhcp(skb_ctx *skb, const struct link_context *context, const struct packet *packet)
{
	const struct address *source = &packet->source;
	bool v4 = is_ipv4(source);
	if (packet->payload > DHCP_LIMIT || (!v4 && !is_link_scoped(&packet->target)))
		return PROTOCOL_NOT_ALLOWED;
	/* With no server there, the node's ICMP error would quote the request to whoever the source is. */
	if (!is_unspecified(source) && !is_link_scoped(source) && !may_be_guest(skb, context->link, source))
		return FORGED_SOURCE;
	if (v4 && !asks_for_itself(skb, packet))
		return FORGED_SOURCE;
	if (!take_control_tokens(context->state, DHCP_COST))
		return RATE_LIMITED;
	return !v4 || make_broadcast(skb, packet) ? ALLOWED : MALFORMED_PACKET;
}

/* A guest's kernel sends "port unreachable" when a DNS answer comes after its client has given up. */
GLOBAL bool refuses_late_answer(skb_ctx *skb, const struct packet *packet)
{
	if (!packet)
		return false;
	bool v4 = is_ipv4(&packet->target);
	u32 at = transport_at(packet), quoted = at + 8;
	be16 kind = 0, source_port = 0;
	u8 protocol = 0;
	bpf_skb_load_bytes(skb, at, &kind, sizeof(kind));
	bpf_skb_load_bytes(skb, quoted + (v4 ? 9 : 6), &protocol, 1);
	bpf_skb_load_bytes(skb, quoted + ip_header_length(&packet->target), &source_port, sizeof(source_port));
	return packet->protocol == (v4 ? IPPROTO_ICMP : IPPROTO_ICMPV6) && swap16(kind) == (v4 ? 0x0303 : 0x0104) &&
	       protocol == IPPROTO_UDP && swap16(source_port) == DNS_PORT;
}

/* A guest may receive ICMP errors, such as "packet too big", and neighbour discovery. An echo request would be inbound
 * traffic.
 */
INLINE bool is_icmp_error_or_discovery(skb_ctx *skb, const struct packet *packet)
{
	u8 type = 0;
	bool v4 = is_ipv4(&packet->target);
	if (packet->protocol != (v4 ? IPPROTO_ICMP : IPPROTO_ICMPV6) ||
	    bpf_skb_load_bytes(skb, ETH_HLEN + (v4 ? IPV4_HEADER : IPV6_HEADER), &type, 1))
		return false;
	return v4 ? type == 3 || type == 11 :
		    type <= 3 || (type > ROUTER_SOLICITATION && type <= NEIGHBOUR_ADVERTISEMENT);
}
