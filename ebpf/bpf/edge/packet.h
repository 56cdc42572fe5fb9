// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Reads a packet's headers at tc, where they need not be in one piece.
#pragma once

#include "types.h"

#define DONT_FRAGMENT 0x4000
#define MORE_FRAGMENTS 0x2000
#define FRAGMENT_OFFSET 0x1fff
#define MAX_EXTENSION_HEADERS 4

enum tcp_flag { FIN = 1, SYN = 2, RST = 4, ACK = 16 };
enum piece { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

// How a TCP header begins. UDP has the ports too, and ICMP its type in their first byte.
struct transport {
	__be16 source_port;
	__be16 destination_port;
	__be32 sequence;
	__be32 acknowledged;
	__u8 words;
	__u8 flags;
	__be16 window;
};

struct packet {
	struct tuple tuple;
	union {
		struct iphdr v4;
		struct ipv6hdr v6;
	};
	struct transport transport;
	// Offsets from the frame's start.
	__u32 network_at;
	__u32 transport_at;
	// As the IP header gives it, with that header.
	__u32 length;
	__be32 datagram_id;
	__u8 piece;
	__u8 has_options;
	__u8 is_plain;
};

static __always_inline bool is_plain_v4(const struct iphdr *ip)
{
	return ip->version == 4 && ip->ihl == 5 && !(ip->frag_off & bpf_htons(MORE_FRAGMENTS | FRAGMENT_OFFSET));
}

static __always_inline void read_v4_addresses(struct tuple *tuple, const struct iphdr *ip)
{
	tuple->source[2] = tuple->destination[2] = V4_MAPPED;
	tuple->source[3] = ip->saddr;
	tuple->destination[3] = ip->daddr;
	tuple->protocol = ip->protocol;
}

static __always_inline void read_v6_addresses(struct tuple *tuple, const struct ipv6hdr *ip)
{
	copy_address(tuple->source, ip->saddr.in6_u.u6_addr32);
	copy_address(tuple->destination, ip->daddr.in6_u.u6_addr32);
	tuple->protocol = ip->nexthdr;
	tuple->ipv6 = true;
}

static __always_inline bool parse_v4(struct __sk_buff *skb, struct packet *it)
{
	if (bpf_skb_load_bytes(skb, it->network_at, &it->v4, sizeof(it->v4)) || it->v4.version != 4 || it->v4.ihl < 5)
		return false;
	read_v4_addresses(&it->tuple, &it->v4);
	it->transport_at = it->network_at + it->v4.ihl * 4;
	it->has_options = it->v4.ihl > 5;
	it->length = bpf_ntohs(it->v4.tot_len);
	it->datagram_id = it->v4.id;
	if (it->v4.frag_off & bpf_htons(FRAGMENT_OFFSET))
		it->piece = LATER_FRAGMENT;
	else if (it->v4.frag_off & bpf_htons(MORE_FRAGMENTS))
		it->piece = FIRST_FRAGMENT;
	return true;
}

static __always_inline bool parse_v6(struct __sk_buff *skb, struct packet *it)
{
	if (bpf_skb_load_bytes(skb, it->network_at, &it->v6, sizeof(it->v6)) || it->v6.version != 6)
		return false;
	read_v6_addresses(&it->tuple, &it->v6);
	it->transport_at = it->network_at + sizeof(it->v6);
	it->length = sizeof(it->v6) + bpf_ntohs(it->v6.payload_len);
	for (int header = 0; header < MAX_EXTENSION_HEADERS && it->piece != LATER_FRAGMENT; header++) {
		__u8 kind = it->tuple.protocol;
		struct {
			__u8 next;
			__u8 further_words;
			__be16 offset;
			__be32 id;
		} extension;

		if (kind != IPPROTO_HOPOPTS && kind != IPPROTO_DSTOPTS && kind != IPPROTO_FRAGMENT)
			break;
		if (bpf_skb_load_bytes(skb, it->transport_at, &extension, sizeof(extension)))
			return false;
		it->tuple.protocol = extension.next;
		it->transport_at += sizeof(extension);
		if (kind == IPPROTO_FRAGMENT) {
			it->piece = extension.offset & bpf_htons(0xfff8) ? LATER_FRAGMENT : FIRST_FRAGMENT;
			it->datagram_id = extension.id;
		} else {
			it->transport_at += extension.further_words * 8;
			it->has_options = true;
		}
	}
	return true;
}

// Fills `it`, which must be all zero, from the IP header at `offset`. An ICMP error need not quote TCP's flags.
CHECKED_ALONE int parse(struct __sk_buff *skb, struct packet *it, __u32 offset)
{
	if (!it)
		return false;
	it->network_at = offset;
	if (skb->protocol == bpf_htons(ETH_P_IP) ? !parse_v4(skb, it) : !parse_v6(skb, it))
		return false;
	if (it->piece == LATER_FRAGMENT)
		return true;
	bool has_flags = it->tuple.protocol == IPPROTO_TCP && offset == ETH_HLEN;
	if (has_flags ? bpf_skb_load_bytes(skb, it->transport_at, &it->transport, sizeof(it->transport)) :
			bpf_skb_load_bytes(skb, it->transport_at, &it->transport, 8))
		return false;
	it->tuple.source_port = it->transport.source_port;
	it->tuple.destination_port = it->transport.destination_port;
	return true;
}

// The same for the usual packet, without a helper: TCP or UDP with no options, whole, and with its headers in one piece.
static __always_inline bool parse_plain(struct __sk_buff *skb, struct packet *it, const bool ipv6)
{
	void *network = (void *)(long)skb->data + ETH_HLEN;
	const __u32 header = ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
	struct transport *transport = network + header;
	struct ipv6hdr *v6 = network;
	struct iphdr *v4 = network;

	if ((void *)(transport + 1) > (void *)(long)skb->data_end || (ipv6 ? v6->version != 6 : !is_plain_v4(v4)))
		return false;
	__u8 protocol = ipv6 ? v6->nexthdr : v4->protocol;
	if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
		return false;
	if (ipv6) {
		it->v6 = *v6;
		read_v6_addresses(&it->tuple, v6);
		it->length = header + bpf_ntohs(v6->payload_len);
	} else {
		it->v4 = *v4;
		read_v4_addresses(&it->tuple, v4);
		it->length = bpf_ntohs(v4->tot_len);
		it->datagram_id = v4->id;
	}
	it->network_at = ETH_HLEN;
	it->transport_at = ETH_HLEN + header;
	it->transport = *transport;
	if (protocol == IPPROTO_UDP)
		__builtin_memset(&it->transport.acknowledged, 0, 8);
	it->tuple.source_port = transport->source_port;
	it->tuple.destination_port = transport->destination_port;
	it->is_plain = true;
	return true;
}

static __always_inline bool parse_frame(struct __sk_buff *skb, struct packet *it)
{
	bool is_plain = skb->protocol == bpf_htons(ETH_P_IP) ? parse_plain(skb, it, false) : parse_plain(skb, it, true);

	return is_plain || parse(skb, it, ETH_HLEN);
}

static __always_inline bool is_tcp(const struct tuple *it)
{
	return it->protocol == IPPROTO_TCP;
}

static __always_inline bool opens_connection(const struct packet *it)
{
	return (it->transport.flags & (SYN | ACK | RST | FIN)) == SYN;
}

static __always_inline __u8 hops_left(const struct packet *it)
{
	return it->tuple.ipv6 ? it->v6.hop_limit : it->v4.ttl;
}

static __always_inline __u32 checksum_at(const struct packet *it)
{
	return it->transport_at + (is_tcp(&it->tuple) ? 16 : 6);
}

// The length that must fit the MTU. One buffer may stand for many segments, and then has no true length in its header.
static __always_inline __u32 length_on_wire(struct __sk_buff *skb, const struct packet *it)
{
	__u32 segment = skb->gso_size;

	if (!segment)
		return it->length;
	// A buffer above 64 KiB may have an extension header that its segments will not have.
	bool is_jumbo = it->tuple.ipv6 && !it->v6.payload_len;
	__u32 network = is_jumbo ? sizeof(it->v6) : it->transport_at - ETH_HLEN;
	return network + (is_tcp(&it->tuple) ? (it->transport.words >> 4) * 4 : 8) + segment;
}
