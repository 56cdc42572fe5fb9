// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Decides, at a flow's first packet, whether the edge path or the kernel carries it. That holds for its lifetime.
#pragma once

#include <linux/errno.h>

#include "hash.h"
#include "reuse.h"
#include "rewrite.h"
#include "route.h"

#define MAX_DRAWS 32
#define PORT_ATTEMPTS 48
// Only after so many may a closed connection give way.
#define FREE_PORT_ATTEMPTS 2
// A prime, so that the attempts do not all fall in one run of used ports.
#define PORT_STRIDE 8191
// Longer than conntrack keeps an idle UDP flow.
#define PASSED_UDP_LIFE (300 * SECOND)

const volatile __u32 first_port = 1;
const volatile __u32 port_count = 1;

// Leaves in `door` the key under which the frontend was found.
static __always_inline struct frontend *find_frontend(const struct tuple *it, struct door *door)
{
	void *map = only_value(&frontends);

	if (!map)
		return 0;
	*door = (struct door){ .port = it->destination_port, .protocol = it->protocol, .ipv6 = it->ipv6 };
	copy_address(door->address, it->destination);
	struct frontend *found = bpf_map_lookup_elem(map, door);
	if (found)
		return found;

	struct door address = *door;
	address.port = address.protocol = 0;
	__builtin_memset(door->address, 0, sizeof(door->address));
	found = bpf_map_lookup_elem(map, door);
	return found && bpf_map_lookup_elem(map, &address) ? found : 0;
}

// Whether one of the node's own sockets would get packets with this tuple.
CHECKED_ALONE int has_socket(struct __sk_buff *skb, struct tuple *it)
{
	struct bpf_sock *socket;

	if (!it)
		return true;
	struct bpf_sock_tuple v4 = { .ipv4 = { it->source[3], it->destination[3], it->source_port, it->destination_port } };
	// A tuple begins as the kernel's IPv6 tuple does.
	struct bpf_sock_tuple *v6 = (void *)it;

	if (is_tcp(it))
		socket = it->ipv6 ? bpf_skc_lookup_tcp(skb, v6, sizeof(v6->ipv6), BPF_F_CURRENT_NETNS, 0) :
				    bpf_skc_lookup_tcp(skb, &v4, sizeof(v4.ipv4), BPF_F_CURRENT_NETNS, 0);
	else
		socket = it->ipv6 ? bpf_sk_lookup_udp(skb, v6, sizeof(v6->ipv6), BPF_F_CURRENT_NETNS, 0) :
				    bpf_sk_lookup_udp(skb, &v4, sizeof(v4.ipv4), BPF_F_CURRENT_NETNS, 0);
	if (!socket)
		return false;
	bpf_sk_release(socket);
	return true;
}

// Adding the leg from the backend is what takes a port. Leaves the port in `answer`, which is that leg's key.
static __always_inline int take_port(struct __sk_buff *skb, struct tuple *answer, struct leg *leg)
{
	__u32 start = bpf_get_prandom_u32() >> 1;

	for (__u32 attempt = 0; attempt < PORT_ATTEMPTS && attempt < port_count + FREE_PORT_ATTEMPTS; attempt++) {
		answer->destination_port = bpf_htons(first_port + (start + attempt * PORT_STRIDE) % port_count);
		struct leg *old = bpf_map_lookup_elem(&flows, answer);
		if ((old && (attempt < FREE_PORT_ATTEMPTS || !give_way(old, answer, leg))) || has_socket(skb, answer))
			continue;
		prepare_checksums(leg, answer);
		int error = bpf_map_update_elem(&flows, answer, leg, BPF_NOEXIST);
		if (error != -EEXIST)
			return error ? TABLE_FULL : TAKEN;
	}
	return NO_PORT;
}

// Both directions must cross devices that have this program, and the client's must come back the way it came.
CHECKED_ALONE int open_flow(struct __sk_buff *skb, struct packet *it, const struct endpoint *backend, __u64 now)
{
	union scratch *room = only_value(&scratch);

	if (!it || !backend || !room)
		return UPDATE_UNDER_WAY;
	struct leg *leg = &room->leg;
	struct hop *onward = &room->onward;
	struct tuple to = it->tuple, answer;
	copy_address(to.destination, backend->address);
	to.destination_port = backend->port;
	int result = find_hop(skb, skb->ifindex, &it->tuple, &to, onward);
	// The kernel gives one answer for its own addresses and for those that it has no route to.
	if (!has_hop(result))
		return result == BPF_FIB_LKUP_RET_NOT_FWDED ? LOCAL_BACKEND : NO_ROUTE;
	struct device *out = edge_device(onward->device);
	if (!out)
		return LOCAL_BACKEND;
	if (!onward->is_direct)
		return NO_NEIGHBOUR;
	if (length_on_wire(skb, it) > onward->mtu)
		return UNUSUAL_PACKET;
	copy_address(to.source, to.ipv6 ? out->sources[1] : out->sources[0]);
	if (!(to.source[0] | to.source[3]))
		return NO_SOURCE_ADDRESS;

	*leg = (struct leg){ .born = now, .seen = now, .side = FROM_BACKEND };
	leg->client_sequence = bpf_ntohl(it->transport.sequence);
	leg->client_timestamp = timestamp_of(skb, it);
	reverse(&leg->to, &it->tuple);
	reverse(&answer, &to);
	if (!has_hop(find_hop(skb, onward->device, &answer, &leg->to, &leg->hop)) || leg->hop.device != skb->ifindex)
		return OTHER_WAY_BACK;
	if (!leg->hop.is_direct)
		return NO_NEIGHBOUR;
	result = take_port(skb, &answer, leg);
	if (result != TAKEN)
		return result;

	reverse(&leg->to, &answer);
	leg->side = FROM_CLIENT;
	leg->hop = *onward;
	leg->routed = now;
	prepare_checksums(leg, &it->tuple);
	// A copy on the stack, which has little room for one more tuple.
	struct tuple *key = &to;
	*key = it->tuple;
	int error = bpf_map_update_elem(&flows, key, leg, BPF_NOEXIST);
	if (error)
		bpf_map_delete_elem(&flows, &answer);
	// If another CPU has opened the flow meanwhile, this packet joins it.
	return !error || error == -EEXIST ? TAKEN : TABLE_FULL;
}

static __always_inline bool admits(__u32 list, const struct tuple *it)
{
	struct source_key key = { .prefix_length = 32 + 128, .list = list };

	copy_address(key.address, it->source);
	return bpf_map_lookup_elem(&sources, &key);
}

// Leaves the slot's number in `key`.
CHECKED_ALONE int choose_slot(struct slot_key *key, const struct frontend *frontend, const struct tuple *it)
{
	void *map = only_value(&slots);

	if (!key || !frontend || !it || !map)
		return 0;
	key->index = frontend->draws ? 0 : ((__u64)bpf_get_prandom_u32() * frontend->count) >> 32;
	struct slot_key drawn = *key;
	for (__u32 draw = 0; draw < MAX_DRAWS && draw < frontend->draws; draw++) {
		__u32 hash = hash_client(it, frontend->seed + draw, frontend->with_port);

		drawn.index = frontend->first_slot + (((__u64)hash * (frontend->count - frontend->first_slot)) >> 32);
		struct slot *slot = bpf_map_lookup_elem(map, &drawn);
		// A slot that is gone belongs to a list that is being replaced, which the caller finds out.
		if (!slot || slot->backend.port) {
			key->index = drawn.index;
			break;
		}
	}
	return 0;
}

static __always_inline __u32 pick(struct __sk_buff *skb, struct packet *it, struct slot_key *key,
				  const struct frontend *frontend, __u64 now)
{
	if (!takes_new_flows(it->tuple.ipv6, now))
		return NO_LEASE;
	if (!frontend->count)
		return NOT_OFFERED;
	void *helped_doors = only_value(&helped);
	if (helped_doors && bpf_map_lookup_elem(helped_doors, &key->door))
		return CONNTRACK_HELPER;
	if (it->piece != WHOLE || it->has_options || hops_left(it) <= 1)
		return UNUSUAL_PACKET;
	if (!admits(key->list, &it->tuple))
		return SOURCE_RANGE;

	choose_slot(key, frontend, &it->tuple);
	void *map = only_value(&slots);
	struct slot *slot = map ? bpf_map_lookup_elem(map, key) : 0;
	if (!slot)
		return UPDATE_UNDER_WAY;
	struct slot picked = *slot;
	// A hash map reuses a freed element at once. A key is never used twice, so if it is still there the copy is good.
	if (bpf_map_lookup_elem(map, key) != slot || !picked.backend.port)
		return UPDATE_UNDER_WAY;

	__u32 outcome = open_flow(skb, it, &picked.backend, now);
	if (outcome == TAKEN)
		__sync_fetch_and_add(&slot->connections, 1);
	else
		// A second draw from the whole list would starve the backends that only the kernel can reach.
		skb->priority = picked.tag;
	return outcome;
}

// For a packet that has no flow here. Returns whether it now has one.
static __always_inline bool admit(struct __sk_buff *skb, struct packet *it, __u64 now)
{
	struct slot_key key = {};

	if (is_tcp(&it->tuple) && !opens_connection(it)) {
		if (it->transport.flags & (FIN | RST) && bpf_map_lookup_elem(&passed, &it->tuple))
			bpf_map_delete_elem(&passed, &it->tuple);
		return false;
	}
	struct frontend *found = find_frontend(&it->tuple, &key.door);
	if (!found)
		return false;
	struct frontend frontend = *found;
	key.list = frontend.list;

	__u64 *seen = bpf_map_lookup_elem(&passed, &it->tuple);
	if (seen && (is_tcp(&it->tuple) || now < *seen + PASSED_UDP_LIFE)) {
		*seen = now;
		return false;
	}
	__u32 outcome = pick(skb, it, &key, &frontend, now);
	count(outcome);
	if (outcome != TAKEN)
		bpf_map_update_elem(&passed, &it->tuple, &now, BPF_ANY);
	return outcome == TAKEN;
}
