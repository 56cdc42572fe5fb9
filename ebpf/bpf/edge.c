// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The edge path: translates flows from outside to backends on other nodes, and forwards them past the network stack.
#include <linux/if_packet.h>

#include "edge/admit.h"
#include "edge/direct.h"
#include "edge/fragments.h"
#include "edge/icmp.h"
#include "edge/track.h"
#include "edge/xdp.h"

// Once a flow is here, the kernel knows nothing of it. So what cannot be forwarded is dropped, and never passed.
CHECKED_ALONE int forward(struct __sk_buff *skb, struct packet *it, struct leg *leg, __u64 now)
{
	if (!it || !leg)
		return TC_ACT_SHOT;
	if (hops_left(it) <= 1)
		return bounce(skb, it, leg, 0, now);
	if (now > leg->routed + ROUTE_LIFE) {
		if (!is_tcp(&it->tuple) && !track_udp(leg, &it->tuple, now))
			return PASS;
		if (!refresh_hop(skb, &it->tuple, leg, now))
			return drop(UNROUTABLE);
	}
	bool is_too_big = length_on_wire(skb, it) > leg->hop.mtu;
	if (is_too_big && (it->tuple.ipv6 || it->v4.frag_off & bpf_htons(DONT_FRAGMENT)))
		return bounce(skb, it, leg, leg->hop.mtu, now);

	leg->seen = now;
	if (is_tcp(&it->tuple) && it->piece != LATER_FRAGMENT) {
		if (it->transport.flags & ACK)
			leg->acknowledged = it->transport.acknowledged;
		if (changes_tcp_state(leg, it->transport.flags))
			track_tcp(leg, it);
	}
	if (it->is_plain && !is_too_big ? translate_in_place(skb, it, leg) : translate(skb, it, leg))
		return drop(MALFORMED);
	if (is_too_big)
		return send_in_pieces(skb, it, &leg->hop);
	count(FORWARDED_TC);
	if (now <= leg->probed + PROBE_PERIOD)
		return send(skb, &leg->hop);
	leg->probed = now;
	offer_to_xdp(skb, leg);
	return send_by_neighbour(&leg->hop);
}

SEC("classifier")
int fairlead_edge(struct __sk_buff *skb)
{
	struct packet it = {};

	// A tagged frame is for a VLAN device, and comes by again if that is named too.
	if (skb->pkt_type != PACKET_HOST || skb->vlan_present ||
	    (skb->protocol != bpf_htons(ETH_P_IP) && skb->protocol != bpf_htons(ETH_P_IPV6)))
		return PASS;
	if (!parse_frame(skb, &it) || ETH_HLEN + it.length > skb->len)
		return PASS;
	if (it.tuple.protocol != IPPROTO_TCP && it.tuple.protocol != IPPROTO_UDP)
		return is_icmp_error(&it) ? relay_error(skb, &it) : PASS;

	__u64 now = bpf_ktime_get_coarse_ns();
	int direct = has_direct_return ? send_direct(skb, &it, now) : PASS;
	if (direct != PASS)
		return direct;
	if (it.piece == LATER_FRAGMENT && !recall_ports(&it, now))
		return PASS;
	struct leg *leg = bpf_map_lookup_elem(&flows, &it.tuple);
	if (leg && leg->side == RESERVED)
		return PASS;
	if (leg && it.transport.flags & SYN) {
		int verdict = reopen(leg, &it, now);

		if (verdict == BEING_RETIRED)
			return TC_ACT_SHOT;
		if (verdict == NEW_CONNECTION)
			leg = 0;
	}
	if (!leg && it.piece != LATER_FRAGMENT && admit(skb, &it, now))
		leg = bpf_map_lookup_elem(&flows, &it.tuple);
	if (it.piece == FIRST_FRAGMENT)
		note_first_fragment(&it, leg ? 1 : 0, now);
	return leg ? forward(skb, &it, leg, now) : PASS;
}

SEC("xdp.frags")
int fairlead_xdp(struct xdp_md *context)
{
	struct ethhdr *frame = (void *)(long)context->data;

	if ((void *)(frame + 1) > (void *)(long)context->data_end)
		return XDP_PASS;
	if (frame->h_proto == bpf_htons(ETH_P_IP))
		return forward_frame(context, false);
	return frame->h_proto == bpf_htons(ETH_P_IPV6) ? forward_frame(context, true) : XDP_PASS;
}

// Never attached. The agent runs it on a request, as only a program can test a flow and claim it in one step.
SEC("classifier")
int fairlead_retire(struct __sk_buff *skb)
{
	struct retirement request;

	return !bpf_skb_load_bytes(skb, ETH_HLEN, &request, sizeof(request)) && retire(&request);
}
