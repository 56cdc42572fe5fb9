// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// XDP forwards the plain packets of flows that tc has set up and of direct return, and hands everything else to tc untouched.
#pragma once

#include "direct.h"
#include "rewrite.h"
#include "route.h"
#include "track.h"

// Extends the hop's life if the routing table still gives the same.
static __always_inline bool confirm_hop(struct xdp_md *context, const struct tuple *key, struct leg *leg, __u64 now)
{
	struct hop hop = {};

	if (!(leg->state & ESTABLISHED) || now > leg->probed + PROBE_PERIOD || (!is_tcp(key) && !keeps_udp_flows(now)))
		return false;
	if (look_up_hop(context, context->ingress_ifindex, key, &leg->to, &hop) || !same_hop(&hop, &leg->hop))
		return false;
	leg->routed = now;
	return true;
}

// A virtual device can deliver a packet whose checksum holds only the pseudo-header's sum. XDP cannot pass that fact on.
static __always_inline bool looks_unfinished(const struct leg *leg, __u16 checksum, __u32 transport_length)
{
	return checksum == fold((__u64)leg->address_sum + bpf_htons(leg->to.protocol) + bpf_htons(transport_length));
}

// The same without a leg.
static __always_inline bool is_pseudo_sum(const struct tuple *it, __u16 checksum, __u32 transport_length)
{
	__u64 sum = bpf_htons(it->protocol) + bpf_htons(transport_length);

	FOR_ADDRESS_WORDS(word, it)
		sum += (__u64)it->source[word] + it->destination[word];
	return checksum == fold(sum);
}

static __always_inline int forward_frame(struct xdp_md *context, const bool ipv6)
{
	void *start = (void *)(long)context->data, *end = (void *)(long)context->data_end;
	const __u32 header = ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
	struct transport *transport = start + ETH_HLEN + header;
	struct ipv6hdr *v6 = start + ETH_HLEN;
	struct iphdr *v4 = start + ETH_HLEN;
	struct tuple key = {};

	if ((void *)transport + 8 > end)
		return XDP_PASS;
	if (ipv6) {
		if (v6->version != 6 || v6->hop_limit <= 1)
			return XDP_PASS;
		read_v6_addresses(&key, v6);
	} else {
		if (!is_plain_v4(v4) || v4->ttl <= 1)
			return XDP_PASS;
		read_v4_addresses(&key, v4);
	}
	key.source_port = transport->source_port;
	key.destination_port = transport->destination_port;
	__u32 hash, length = ipv6 ? header + bpf_ntohs(v6->payload_len) : bpf_ntohs(v4->tot_len);
	__u16 *mac = start;
	// Not every device can send a frame that lies in several buffers.
	if (ETH_HLEN + length > end - start)
		return XDP_PASS;

	struct peer *peer = has_direct_return ? peer_for(&key, &hash) : 0;
	if (peer) {
		__u16 checksum = ((__u16 *)transport)[3];

		if (is_tcp(&key)) {
			if ((void *)(transport + 1) + sizeof(checksum) > end)
				return XDP_PASS;
			checksum = *(volatile __u16 *)(transport + 1);
		}
		if (is_pseudo_sum(&key, checksum, length - header))
			return XDP_PASS;
		return send_frame_direct(context, mac, peer, length, hash, checksum, ipv6);
	}

	// Only this copy has to lie in memory.
	struct tuple flow = key;
	struct leg *leg = bpf_map_lookup_elem(&flows, &flow);
	if (!leg || leg->xdp_device != context->ingress_ifindex ||
	    (mac[0] ^ leg->xdp_mac[0]) | (mac[1] ^ leg->xdp_mac[1]) | (mac[2] ^ leg->xdp_mac[2]))
		return XDP_PASS;

	if (length > leg->hop.mtu)
		return XDP_PASS;
	__u64 now = bpf_ktime_get_coarse_ns();
	if (now > leg->routed + ROUTE_LIFE && !confirm_hop(context, &flow, leg, now))
		return XDP_PASS;

	__u64 change = (__u64)leg->address_change + leg->port_change;
	if (is_tcp(&flow)) {
		__u16 *checksum = (void *)(transport + 1);

		if ((void *)(checksum + 1) > end || changes_tcp_state(leg, transport->flags) ||
		    looks_unfinished(leg, *checksum, length - header))
			return XDP_PASS;
		if (transport->flags & ACK)
			leg->acknowledged = transport->acknowledged;
		*checksum = adjusted(*checksum, change);
		// Keeps clang from merging the two branches' stores, whose bounds the verifier knows apart.
		asm volatile("" ::: "memory");
	} else {
		__u16 *checksum = (void *)transport + 6;

		if (looks_unfinished(leg, *checksum, length - header))
			return XDP_PASS;
		if (*checksum)
			*checksum = adjusted(*checksum, change) ?: 0xffff;
	}
	rewrite_headers(start + ETH_HLEN, end, leg, ipv6);
	__builtin_memcpy(mac, (__u16 *)leg->hop.macs, sizeof(leg->hop.macs));
	leg->seen = now;
	count(FORWARDED_XDP);
	return leg->hop.device == context->ingress_ifindex ? XDP_TX : bpf_redirect(leg->hop.device, 0);
}
