// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Direct return: hashes a client to a node, and wraps its packet for that node's tunnel. Nothing is kept of the flow.
// The rules come to the same node, so whatever is unusual is left to them. src/edge/direct.rs mirrors the types.
#pragma once

#include <linux/udp.h>

#include "hash.h"
#include "rewrite.h"
#include "route.h"

#define ROW_BITS 10
#define SHORTCUT_BITS 8
#define VXLAN_FLAGS 0x08000000
#define TUNNEL_HOPS 64
#define DYNAMIC_PORTS 0xc000
#define ARRIVALS 64
#define ARRIVAL_LIFE (5 * SECOND)

// An IPv4 address is the last word. With constant bounds clang can keep the tuple in registers.
#define FOR_ADDRESS_WORDS(word, tuple)       \
	for (int word = 0; word < 4; word++) \
		if ((tuple)->ipv6 || word == 3)

// Without it the verifier removes all of this.
const volatile __u32 has_direct_return;

struct steering {
	// Clients in this range are pods.
	__be32 pods[4];
	__be32 pod_mask[4];
	__u32 seed;
	__u32 with_port;
	// Each is a place in `peers`, or 0 for a row that is the rules'.
	__u16 rows[1 << ROW_BITS];
	// It comes last, so that a shortcut matches only once its rows have been written.
	struct door door;
	__u32 zero;
};

struct peer {
	struct tuple tunnel;
	__be32 vni;
	__u32 inner_macs[3];
	// The rest is the program's.
	__u64 routed;
	struct hop hop;
	__u32 xdp;
	__u32 zero;
};

// What tc has seen of a device, for XDP, which cannot tell whom a frame is for.
struct arrival {
	__u64 seen;
	__u32 device;
	__u32 xdp;
	__u16 mac[4];
};

_Static_assert(sizeof(struct steering) == 2112 && sizeof(struct peer) == 112, "the loader has the same sizes");

// The loader sets the sizes of the first three.
MAP(steerings, HASH, BPF_F_NO_PREALLOC, 1, struct door, struct steering);
// Copies of steerings, each in the place that its door gives. A search of a hash table takes a seventh of XDP's time.
MAP(shortcuts, ARRAY, 0, 1, __u32, struct steering);
MAP(peers, ARRAY, 0, 1, __u32, struct peer);
MAP(arrivals, ARRAY, 0, ARRIVALS, __u32, struct arrival);

// What lies between the outer IP header and the client's.
struct wrapper {
	struct udphdr udp;
	__be32 flags;
	__be32 vni;
	__u32 macs[3];
	__be16 protocol;
} __attribute__((packed));

static __always_inline __u32 wrapping_length(const bool over_ipv6)
{
	return (over_ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr)) + sizeof(struct wrapper);
}

static __always_inline struct arrival *arrival_by(__u32 device)
{
	__u32 place = device % ARRIVALS;

	return bpf_map_lookup_elem(&arrivals, &place);
}

static __always_inline bool is_for(const struct door *door, const struct tuple *it)
{
	__u32 unlike = (door->port ^ it->destination_port) | (door->protocol ^ it->protocol) | (door->ipv6 ^ it->ipv6);

	FOR_ADDRESS_WORDS(word, it)
		unlike |= door->address[word] ^ it->destination[word];
	return !unlike;
}

static __always_inline struct steering *steering_for(const struct tuple *it)
{
	__u32 place = (it->destination[3] + it->destination_port + it->protocol) * 0x9e3779b1 >> (32 - SHORTCUT_BITS);
	struct steering *shortcut = bpf_map_lookup_elem(&shortcuts, &place);

	if (shortcut && is_for(&shortcut->door, it))
		return shortcut;
	struct door door = { .port = it->destination_port, .protocol = it->protocol, .ipv6 = it->ipv6 };
	copy_address(door.address, it->destination);
	return bpf_map_lookup_elem(&steerings, &door);
}

// A freed element is reused at once, so a packet that meets an update may go to another peer, which passes it on.
static __always_inline struct peer *peer_for(const struct tuple *it, __u32 *hash)
{
	struct steering *steering = steering_for(it);
	__u32 unlike_pods = 0;

	if (!steering)
		return 0;
	FOR_ADDRESS_WORDS(word, it)
		unlike_pods |= (it->source[word] & steering->pod_mask[word]) ^ steering->pods[word];
	*hash = client_hash(it, steering->seed, steering->with_port);
	__u32 place = steering->rows[*hash >> (32 - ROW_BITS)];
	return place && unlike_pods ? bpf_map_lookup_elem(&peers, &place) : 0;
}

// The agent's probes keep the next hop in the neighbour table.
static __always_inline void route_to(void *context, __u32 arrival, struct peer *peer, __u64 now)
{
	struct hop hop = {};

	look_up_hop(context, arrival, &peer->tunnel, &peer->tunnel, &hop);
	struct device *out = edge_device(hop.device);
	peer->xdp = out ? out->xdp : 0;
	peer->hop = hop;
	peer->routed = now;
}

static __always_inline bool can_wrap(void *context, __u32 arrival, struct peer *peer, __u32 length, bool ipv6, __u64 now)
{
	if (!takes_new_flows(ipv6, now))
		return false;
	if (now > peer->routed + ROUTE_LIFE)
		route_to(context, arrival, peer, now);
	return peer->hop.is_direct && length + wrapping_length(peer->tunnel.ipv6) <= peer->hop.mtu;
}

// Writes all from the outer IP header on. The source port spreads flows over links and queues, as the device's does.
static __always_inline void wrap(void *network, const struct peer *peer, __u32 length, __u32 hash, __u16 id,
				 const bool ipv6, const bool over_ipv6)
{
	const struct tuple *tunnel = &peer->tunnel;
	struct wrapper *rest = network + wrapping_length(over_ipv6) - sizeof(*rest);
	__be16 payload = bpf_htons(sizeof(*rest) + length);
	__u32 *words = network;

	if (over_ipv6) {
		words[0] = bpf_htonl(6 << 28);
		words[1] = bpf_htonl((sizeof(*rest) + length) << 16 | IPPROTO_UDP << 8 | TUNNEL_HOPS);
		copy_address(words + 2, tunnel->source);
		copy_address(words + 6, tunnel->destination);
	} else {
		__be32 first = bpf_htonl(0x45 << 24 | (wrapping_length(false) + length)), second = bpf_htonl(id << 16);
		__be32 third = bpf_htonl(TUNNEL_HOPS << 24 | IPPROTO_UDP << 16);
		__be32 source = tunnel->source[3], destination = tunnel->destination[3];

		words[0] = first;
		words[1] = second;
		words[2] = third;
		words[3] = source;
		words[4] = destination;
		((__u16 *)words)[5] = ~fold((__u64)first + second + third + source + destination);
	}
	__u16 *udp = (void *)rest;
	udp[0] = bpf_htons(hash | DYNAMIC_PORTS);
	udp[1] = tunnel->destination_port;
	udp[2] = payload;
	udp[3] = 0;
	words = (void *)(udp + 4);
	words[0] = bpf_htonl(VXLAN_FLAGS);
	words[1] = peer->vni;
	words[2] = peer->inner_macs[0];
	words[3] = peer->inner_macs[1];
	words[4] = peer->inner_macs[2];
	*(__be16 *)(words + 5) = bpf_htons(ipv6 ? ETH_P_IPV6 : ETH_P_IP);
}

static __always_inline void note_arrival(struct __sk_buff *skb, __u64 now)
{
	struct arrival *arrival = arrival_by(skb->ifindex);
	struct arrival seen = { .seen = now, .device = skb->ifindex };

	if (!arrival || (arrival->device == seen.device && now <= arrival->seen + ROUTE_LIFE))
		return;
	struct device *in = edge_device(seen.device);
	if (in && !bpf_skb_load_bytes(skb, 0, seen.mac, ETH_ALEN)) {
		seen.xdp = in->xdp;
		*arrival = seen;
	}
}

static __always_inline int wrap_buffer(struct __sk_buff *skb, const struct packet *it, struct peer *peer, __u32 hash,
				       const bool over_ipv6)
{
	const __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
			    BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN) |
			    (over_ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4);
	const __u32 more = wrapping_length(over_ipv6);
	__be16 protocol = bpf_htons(over_ipv6 ? ETH_P_IPV6 : ETH_P_IP);
	__u32 header[(sizeof(struct ipv6hdr) + sizeof(struct wrapper) + 3) / 4];

	if (bpf_skb_adjust_room(skb, more, BPF_ADJ_ROOM_MAC, flags))
		return PASS;
	wrap(header, peer, it->length, hash, bpf_get_prandom_u32(), it->tuple.ipv6, over_ipv6);
	if (bpf_skb_store_bytes(skb, ETH_HLEN, header, more, BPF_F_RECOMPUTE_CSUM) ||
	    bpf_skb_store_bytes(skb, 2 * ETH_ALEN, &protocol, sizeof(protocol), 0) || write_macs(skb, &peer->hop))
		return drop(MALFORMED);
	count(DIRECT_TC);
	return bpf_redirect(peer->hop.device, 0);
}

// Returns PASS for a packet that is not for a peer.
CHECKED_ALONE int send_direct(struct __sk_buff *skb, const struct packet *it, __u64 now)
{
	__u32 hash;

	// The outer header must be able to tell the length of a buffer of many segments.
	if (!it || it->piece != WHOLE || it->has_options || hops_left(it) <= 1 || it->length + wrapping_length(true) > 0xffff ||
	    (skb->gso_size && ETH_HLEN + it->length != skb->len))
		return PASS;
	struct peer *peer = peer_for(&it->tuple, &hash);
	if (!peer || !can_wrap(skb, skb->ifindex, peer, length_on_wire(skb, it), it->tuple.ipv6, now))
		return PASS;
	note_arrival(skb, now);
	return peer->tunnel.ipv6 ? wrap_buffer(skb, it, peer, hash, true) : wrap_buffer(skb, it, peer, hash, false);
}

static __always_inline int wrap_frame(struct xdp_md *context, const struct peer *peer, __u32 length, __u32 hash, __u16 id,
				      const bool ipv6, const bool over_ipv6)
{
	const int more = wrapping_length(over_ipv6);

	if (bpf_xdp_adjust_head(context, -more))
		return XDP_PASS;
	__u32 *frame = (void *)(long)context->data;
	if ((void *)frame + ETH_HLEN + more > (void *)(long)context->data_end)
		return XDP_DROP;
	frame[0] = peer->hop.macs[0];
	frame[1] = peer->hop.macs[1];
	frame[2] = peer->hop.macs[2];
	((struct ethhdr *)frame)->h_proto = bpf_htons(over_ipv6 ? ETH_P_IPV6 : ETH_P_IP);
	wrap((void *)frame + ETH_HLEN, peer, length, hash, id, ipv6, over_ipv6);
	count(DIRECT_XDP);
	return peer->hop.device == context->ingress_ifindex ? XDP_TX : bpf_redirect(peer->hop.device, 0);
}

static __always_inline bool may_turn(const struct arrival *arrival, __u32 device, const __u16 *mac, const struct peer *peer,
				     __u64 now)
{
	if (!arrival || arrival->device != device || now > arrival->seen + ARRIVAL_LIFE ||
	    (mac[0] ^ arrival->mac[0]) | (mac[1] ^ arrival->mac[1]) | (mac[2] ^ arrival->mac[2]))
		return false;
	return peer->hop.device == device ? arrival->xdp & XDP_TURNS : arrival->xdp & XDP_REDIRECTS && peer->xdp & XDP_RECEIVES;
}

// For a plain packet of this length, whose checksum is finished.
static __always_inline int send_frame_direct(struct xdp_md *context, const __u16 *mac, struct peer *peer, __u32 length,
					     __u32 hash, __u16 checksum, const bool ipv6)
{
	__u64 now = bpf_ktime_get_coarse_ns();
	__u32 device = context->ingress_ifindex;

	if (!can_wrap(context, device, peer, length, ipv6, now) || !may_turn(arrival_by(device), device, mac, peer, now))
		return XDP_PASS;
	// The id matters only if a router on the way fragments, and the checksum differs from packet to packet.
	if (ipv6 && peer->tunnel.ipv6)
		return wrap_frame(context, peer, length, hash, checksum, ipv6, true);
	return wrap_frame(context, peer, length, hash, checksum ^ hash, ipv6, false);
}
