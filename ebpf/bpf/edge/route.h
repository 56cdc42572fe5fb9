// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Finds where a translated packet leaves, and sends it there.
#pragma once

#include "maps.h"

#define AF_INET 2
#define AF_INET6 10

// How long a leg goes without asking the routing table.
#define ROUTE_LIFE (200 * MILLISECOND)
// The kernel checks a neighbour only when it sends to it, so each leg lets it send a packet this often.
#define PROBE_PERIOD (5 * SECOND)

static __always_inline long ask_fib(void *context, struct bpf_fib_lookup *fib, __u32 arrival, const struct tuple *from,
				    const struct tuple *to, __u16 length)
{
	// The same question as netfilter's, which routes between its two translations.
	*fib = (struct bpf_fib_lookup){
		.family = from->ipv6 ? AF_INET6 : AF_INET,
		.l4_protocol = from->protocol,
		.sport = from->source_port,
		.dport = to->destination_port,
		.tot_len = length,
		.ifindex = arrival,
	};
	if (from->ipv6) {
		copy_address(fib->ipv6_src, from->source);
		copy_address(fib->ipv6_dst, to->destination);
	} else {
		fib->ipv4_src = from->source[3];
		fib->ipv4_dst = to->destination[3];
	}
	return bpf_fib_lookup(context, fib, sizeof(*fib), 0);
}

// Returns the kernel's BPF_FIB_LKUP_RET code. `hop` is written only if `has_hop` holds for that.
static __always_inline long look_up_hop(void *context, __u32 arrival, const struct tuple *from, const struct tuple *to,
					struct hop *hop)
{
	struct bpf_fib_lookup fib;
	__u16 mtu = 0xffff;

	// The route's MTU is told only for a packet that exceeds it.
	long result = ask_fib(context, &fib, arrival, from, to, mtu);
	if (result == BPF_FIB_LKUP_RET_FRAG_NEEDED) {
		mtu = fib.mtu_result;
		result = ask_fib(context, &fib, arrival, from, to, 1);
	}
	if (result != BPF_FIB_LKUP_RET_SUCCESS && result != BPF_FIB_LKUP_RET_NO_NEIGH)
		return result;
	hop->device = fib.ifindex;
	hop->mtu = mtu;
	hop->is_direct = result == BPF_FIB_LKUP_RET_SUCCESS && edge_device(fib.ifindex);
	__builtin_memcpy(hop->macs, fib.dmac, ETH_ALEN);
	__builtin_memcpy((__u8 *)hop->macs + ETH_ALEN, fib.smac, ETH_ALEN);
	hop->next.nh_family = fib.family;
	copy_address(hop->next.ipv6_nh, fib.ipv6_dst);
	return result;
}

static __always_inline bool has_hop(long result)
{
	return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH;
}

static __always_inline bool same_hop(const struct hop *a, const struct hop *b)
{
	return !((a->device ^ b->device) | (a->mtu ^ b->mtu) | (a->is_direct ^ b->is_direct) |
		 (a->macs[0] ^ b->macs[0]) | (a->macs[1] ^ b->macs[1]) | (a->macs[2] ^ b->macs[2]));
}

CHECKED_ALONE int find_hop(struct __sk_buff *skb, __u32 arrival, const struct tuple *from, const struct tuple *to,
			   struct hop *hop)
{
	return from && to && hop ? look_up_hop(skb, arrival, from, to, hop) : -1;
}

static __always_inline bool refresh_hop(struct __sk_buff *skb, const struct tuple *key, struct leg *leg, __u64 now)
{
	struct hop hop = {};

	if (!has_hop(find_hop(skb, skb->ifindex, key, &leg->to, &hop)))
		return false;
	if (!same_hop(&hop, &leg->hop))
		leg->xdp_device = leg->probed = 0;
	leg->hop = hop;
	leg->routed = now;
	return true;
}

// Decides whether XDP may forward the leg's further packets, if they arrive as this one did.
static __always_inline void offer_to_xdp(struct __sk_buff *skb, struct leg *leg)
{
	struct device *in = edge_device(skb->ifindex), *out = edge_device(leg->hop.device);
	bool is_able = false;

	if (in && out && leg->hop.is_direct && !bpf_skb_load_bytes(skb, 0, leg->xdp_mac, ETH_ALEN)) {
		if (skb->ifindex == leg->hop.device)
			is_able = in->xdp & XDP_TURNS;
		else
			is_able = in->xdp & XDP_REDIRECTS && out->xdp & XDP_RECEIVES;
	}
	leg->xdp_device = is_able ? skb->ifindex : 0;
}

static __always_inline int send_by_neighbour(struct hop *hop)
{
	return bpf_redirect_neigh(hop->device, &hop->next, sizeof(hop->next), 0);
}

static __always_inline long write_macs(struct __sk_buff *skb, const struct hop *hop)
{
	__u16 *macs = (void *)(long)skb->data;

	if ((void *)macs + sizeof(hop->macs) > (void *)(long)skb->data_end)
		return -1;
	__builtin_memcpy(macs, (__u16 *)hop->macs, sizeof(hop->macs));
	return 0;
}

static __always_inline int send(struct __sk_buff *skb, struct hop *hop)
{
	if (!hop->is_direct)
		return send_by_neighbour(hop);
	return write_macs(skb, hop) ? TC_ACT_SHOT : bpf_redirect(hop->device, 0);
}
