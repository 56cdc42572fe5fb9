// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Writes translated headers, and keeps their checksums right.
#pragma once

#include "packet.h"

#define BOTH_ADDRESSES 32

static __always_inline __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

// The checksum after `change` has been added to what it covers (RFC 1624).
static __always_inline __u16 adjusted(__u16 checksum, __u64 change)
{
	return ~fold((__u16)~checksum + change);
}

static __always_inline __u32 address_change(struct tuple *from, struct tuple *to)
{
	return bpf_csum_diff((__be32 *)from, BOTH_ADDRESSES, (__be32 *)to, BOTH_ADDRESSES, 0);
}

// Works out once what every packet of the leg needs for its checksums.
static __always_inline void prepare_checksums(struct leg *leg, struct tuple *key)
{
	leg->address_change = address_change(key, &leg->to);
	leg->port_change = bpf_csum_diff((__be32 *)&key->source_port, 4, (__be32 *)&leg->to.source_port, 4, 0);
	// The prefix of a mapped address is 0xffff, which is a zero in this arithmetic.
	leg->address_sum = bpf_csum_diff(0, 0, (__be32 *)key, BOTH_ADDRESSES, 0);
}

static __always_inline void readdress_v4(struct iphdr *ip, const struct tuple *to, __u32 change, __u8 hops_spent)
{
	ip->saddr = to->source[3];
	ip->daddr = to->destination[3];
	ip->ttl -= hops_spent;
	ip->check = adjusted(ip->check, (__u64)change + (__u16)~bpf_htons(hops_spent << 8));
}

static __always_inline void readdress_v6(struct ipv6hdr *ip, const struct tuple *to, __u8 hops_spent)
{
	copy_address(ip->saddr.in6_u.u6_addr32, to->source);
	copy_address(ip->daddr.in6_u.u6_addr32, to->destination);
	ip->hop_limit -= hops_spent;
}

// Like the others here, returns 0 on success.
static __always_inline long write_addresses(struct __sk_buff *skb, struct packet *it, const struct tuple *to,
					    __u32 change, __u8 hops_spent)
{
	if (it->tuple.ipv6) {
		readdress_v6(&it->v6, to, hops_spent);
		return bpf_skb_store_bytes(skb, it->network_at, &it->v6, sizeof(it->v6), 0);
	}
	readdress_v4(&it->v4, to, change, hops_spent);
	return bpf_skb_store_bytes(skb, it->network_at, &it->v4, sizeof(it->v4), BPF_F_INVALIDATE_HASH);
}

static __always_inline long write_ports(struct __sk_buff *skb, const struct packet *it, const struct tuple *to)
{
	return bpf_skb_store_bytes(skb, it->transport_at, &to->source_port, 4, BPF_F_INVALIDATE_HASH);
}

// Two steps, as a checksum that the device is to finish covers the addresses but not yet the ports.
static __always_inline long adjust_checksum(struct __sk_buff *skb, const struct packet *it, const struct leg *leg)
{
	__u64 optional = is_tcp(&it->tuple) ? 0 : BPF_F_MARK_MANGLED_0;

	return bpf_l4_csum_replace(skb, checksum_at(it), 0, leg->address_change, optional | BPF_F_PSEUDO_HDR) ||
	       bpf_l4_csum_replace(skb, checksum_at(it), 0, leg->port_change, optional);
}

// Also brings the copy of the IP header in `it` up to date.
static __always_inline long translate(struct __sk_buff *skb, struct packet *it, const struct leg *leg)
{
	if (write_addresses(skb, it, &leg->to, leg->address_change, 1))
		return -1;
	return it->piece != LATER_FRAGMENT && (adjust_checksum(skb, it, leg) || write_ports(skb, it, &leg->to));
}

// As the program writes directly, the kernel first unshares the head of any cloned packet, also one that is passed on.
// A NIC's packets are not clones.
static __always_inline long rewrite_headers(void *network, void *end, const struct leg *leg, const bool ipv6)
{
	struct transport *transport = network + (ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));

	if ((void *)transport + 4 > end)
		return -1;
	transport->source_port = leg->to.source_port;
	transport->destination_port = leg->to.destination_port;
	if (ipv6)
		readdress_v6(network, &leg->to, 1);
	else
		readdress_v4(network, &leg->to, leg->address_change, 1);
	return 0;
}

static __always_inline long translate_in_place(struct __sk_buff *skb, const struct packet *it, const struct leg *leg)
{
	if (adjust_checksum(skb, it, leg))
		return -1;
	bpf_set_hash_invalid(skb);
	void *network = (void *)(long)skb->data + ETH_HLEN, *end = (void *)(long)skb->data_end;
	return it->tuple.ipv6 ? rewrite_headers(network, end, leg, true) : rewrite_headers(network, end, leg, false);
}

// Readies the buffer for other contents. A new length ends segmentation offload. No helper ends checksum offload, but
// the kernel does so when the place where the checksum starts is cut away.
static __always_inline long forget_offloads(struct __sk_buff *skb)
{
	const int cut = 128;

	return bpf_skb_change_tail(skb, ETH_HLEN + 2 * cut, 0) || bpf_skb_adjust_room(skb, -cut, BPF_ADJ_ROOM_MAC, 0) ||
	       bpf_skb_adjust_room(skb, cut, BPF_ADJ_ROOM_MAC, 0);
}
