// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Whether a pod hands every packet to the node, so that a backend's address goes the way of the Service's.
//
// No helper asks a routing table from this hook, so the table is read. The verdict is on the whole pod and not on one
// backend, as a connect that was passed on after its draw would be drawn for again, and skew the spread.
#pragma once

#include "namespace.h"

#define AF_INET 2
#define AF_INET6 10
#define XFRM_POLICY_OUT 1
// An IPv6 node without this flag only borrows a route from below it.
#define RTN_RTINFO 4

// A table that exceeds one of these is not an ordinary pod's.
#define MAX_DEPTH 8
#define MAX_STEPS 96
#define MAX_ROUTES_TO_A_PREFIX 3
// The kernel's count of changes misses some removals, so a verdict also ages. In nanoseconds.
#define VERDICT_LIFE 10000000

enum route_type { UNICAST = 1, LOCAL, BROADCAST, ANYCAST };
enum progress { UNUSUAL, GO_ON, DONE };

// In the host's byte order. An IPv4 address is in its mapped form.
struct address {
	__u64 high;
	__u64 low;
};

struct prefix {
	struct address first;
	__u64 length;
};

struct verdict {
	// The namespace's cookie and the family.
	__u64 key;
	__u64 expires;
	__u32 generation;
	__u32 is_ordinary;
	// What does not go to the gateway. The subnet is the widest that is reached directly.
	struct address own;
	struct prefix subnet;
};

struct survey {
	struct verdict verdict;
	// Those of the default route.
	struct net_device *device;
	struct address gateway;
	struct fib6_info *no_route;
	void *nodes[MAX_DEPTH];
	__u8 next_child[MAX_DEPTH];
	__u64 depth;
};

struct route {
	struct prefix to;
	// Null unless there is exactly one.
	struct fib_nh_common *hop;
	__u64 type;
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 2048);
	__uint(key_size, sizeof(__u64));
	__uint(value_size, sizeof(struct verdict));
} verdicts SEC(".maps");

// A survey is too large for the stack. A map for each CPU would not do, as this hook can be preempted.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, __u8[sizeof(struct survey)]);
} surveys SEC(".maps");

static __always_inline struct address address_v4(__u32 address)
{
	return (struct address){ 0, 0xffffULL << 32 | address };
}

static __always_inline struct address address_of(const __be32 *words)
{
	return (struct address){ (__u64)bpf_ntohl(words[0]) << 32 | bpf_ntohl(words[1]),
				 (__u64)bpf_ntohl(words[2]) << 32 | bpf_ntohl(words[3]) };
}

static __always_inline struct address read_address_v6(const struct in6_addr *place)
{
	__be32 words[4] = {};

	read_kernel(words, sizeof(words), place);
	return address_of(words);
}

static __always_inline bool is_equal(struct address a, struct address b)
{
	return !((a.high ^ b.high) | (a.low ^ b.low));
}

static __always_inline bool is_set(struct address it)
{
	return it.high | it.low;
}

static __always_inline bool is_within(struct address it, const struct prefix *prefix)
{
	__u64 high = it.high ^ prefix->first.high, low = it.low ^ prefix->first.low, length = prefix->length;

	if (length <= 64)
		return !length || !(high >> (64 - length));
	return !(high | low >> ((128 - length) & 63));
}

// All zero for a route without one.
static __always_inline struct address gateway_of(struct fib_nh_common *hop)
{
	__u8 family = READ(hop->nhc_gw_family);

	if (family == AF_INET)
		return address_v4(bpf_ntohl(READ(hop->nhc_gw.ipv4)));
	return family == AF_INET6 ? read_address_v6(&hop->nhc_gw.ipv6) : (struct address){};
}

static __always_inline bool is_of_ipv4(const struct verdict *it)
{
	return it->key & 1;
}

// An ordinary pod has one address and a default route. Its other routes go the same way, or to its own link.
CHECKED_ALONE int is_ordinary_route(struct survey *it, const struct route *route)
{
	if (!it || !route)
		return false;
	struct verdict *verdict = &it->verdict;
	if (route->type == BROADCAST || route->type == ANYCAST)
		return true;
	// A second address could be the source towards some destinations only.
	if (route->type == LOCAL) {
		if (!is_set(verdict->own))
			verdict->own = route->to.first;
		return route->to.length == 128 && is_equal(verdict->own, route->to.first);
	}
	struct fib_nh_common *hop = route->hop;
	if (route->type != UNICAST || !hop || READ(hop->nhc_lwtstate))
		return false;
	struct net_device *device = READ(hop->nhc_dev);
	struct address gateway = gateway_of(hop);

	// Both walks come to the default route first, and IPv6's has seen the pod's address by then.
	if (!it->device) {
		it->device = device;
		it->gateway = gateway;
		if (!is_of_ipv4(verdict))
			return !route->to.length;
		struct in_device *addresses = READ(device->ip_ptr);
		struct in_ifaddr *first = READ(addresses->ifa_list);
		verdict->own = address_v4(bpf_ntohl(READ(first->ifa_local)));
		return route->to.length == 96;
	}
	if (device != it->device)
		return false;
	if (is_equal(gateway, it->gateway))
		return true;
	if (is_set(gateway) || !(is_within(verdict->own, &route->to) || is_within(it->gateway, &route->to)))
		return false;
	if (route->to.length < verdict->subnet.length)
		verdict->subnet = route->to;
	return true;
}

static __always_inline bool push(struct survey *it, void *node)
{
	__u64 depth = it->depth;

	if (!node)
		return true;
	if (depth >= MAX_DEPTH)
		return false;
	it->nodes[depth] = node;
	it->next_child[depth] = 0;
	it->depth = depth + 1;
	return true;
}

// Visits one child in the IPv4 trie, which has the local table too while there is no routing rule.
CHECKED_ALONE int step_v4(struct survey *it)
{
	if (!it)
		return UNUSUAL;
	__u64 top = it->depth - 1;
	if (top >= MAX_DEPTH)
		return DONE;
	struct key_vector *parent = it->nodes[top];
	__u32 index = it->next_child[top]++;
	if (index >> (READ(parent->bits) & 31)) {
		it->depth = top;
		return GO_ON;
	}
	struct key_vector **children = (void *)&parent->leaf, *node = READ(children[index]);
	if (!node || READ(node->bits))
		return push(it, node) ? GO_ON : UNUSUAL;

	// No Service or backend is at a loopback or multicast address.
	__u32 key = READ(node->key);
	if (key >> 24 == 127 || key >> 28 == 0xe)
		return GO_ON;
	struct hlist_node *link = READ(node->leaf.first);
	for (int count = 0; link && count < MAX_ROUTES_TO_A_PREFIX; count++) {
		struct fib_alias *alias = CONTAINER(link, struct fib_alias, fa_list);
		struct fib_info *info = READ(alias->fa_info);
		struct route route = { { address_v4(key), 128 - READ(alias->fa_slen) }, .type = READ(alias->fa_type) };

		if (READ(info->fib_nhs) == 1 && !READ(info->nh))
			route.hop = (void *)&info->fib_nh;
		if (!is_ordinary_route(it, &route))
			return UNUSUAL;
		link = READ(link->next);
	}
	return link ? UNUSUAL : GO_ON;
}

// Where IPv6 is a module, its types may be unknown.
static __always_inline bool knows_ipv6_routes(void)
{
	return bpf_core_type_exists(struct fib6_table) && bpf_core_type_exists(struct fib6_info) &&
	       bpf_core_field_exists(((struct net *)0)->ipv6.fib6_local_tbl);
}

// Loopback, link-local and multicast addresses.
static __always_inline bool is_out_of_reach_v6(const struct prefix *it)
{
	return (!it->first.high && it->first.low == 1) || it->first.high >> 54 == 0xfe80 >> 6 || it->first.high >> 56 == 0xff;
}

// Visits one node of an IPv6 table.
CHECKED_ALONE int step_v6(struct survey *it)
{
	if (!it || !knows_ipv6_routes())
		return UNUSUAL;
	__u64 top = it->depth - 1;
	if (top >= MAX_DEPTH)
		return DONE;
	struct fib6_node *node = it->nodes[top];
	it->depth = top;
	if (!push(it, READ(node->left)) || !push(it, READ(node->right)))
		return UNUSUAL;
	// Routes that depend on the source.
	if (bpf_core_field_exists(node->subtree) && READ(node->subtree))
		return UNUSUAL;
	struct fib6_info *info = READ(node->leaf);
	if (!(READ(node->fn_flags) & RTN_RTINFO) || !info || info == it->no_route)
		return GO_ON;

	struct route route = { { read_address_v6(&info->fib6_dst.addr), READ(info->fib6_dst.plen) } };
	if (is_out_of_reach_v6(&route.to))
		return GO_ON;
	for (int count = 0; info && count < MAX_ROUTES_TO_A_PREFIX; count++) {
		route.type = READ(info->fib6_type);
		route.hop = READ(info->nh) ? 0 : (void *)&info->fib6_nh;
		if (!is_ordinary_route(it, &route))
			return UNUSUAL;
		info = READ(info->fib6_next);
	}
	return info ? UNUSUAL : GO_ON;
}

// The other end of a veth or a netkit. Both keep it first in the private data that follows the device.
static __always_inline struct net_device *peer_of(struct net_device *device)
{
	struct rtnl_link_ops *driver = READ(device->rtnl_link_ops);
	char kind[8] = {};

	read_kernel(kind, sizeof("netkit"), READ(driver->kind));
	bool is_veth = kind[0] == 'v' && kind[1] == 'e' && kind[2] == 't' && kind[3] == 'h' && !kind[4];
	bool is_netkit = kind[0] == 'n' && kind[1] == 'e' && kind[2] == 't' && kind[3] == 'k' && kind[4] == 'i' && kind[5] == 't';
	struct net_device **private = (void *)device + ((bpf_core_type_size(struct net_device) + 31) & ~31);
	return is_veth || is_netkit ? READ(private[0]) : 0;
}

// Whether the default route ends at this node, and not on a LAN, in another pod or at a node that is nested in one.
CHECKED_ALONE int leads_to_node(const struct survey *it)
{
	struct net_device *peer = it ? peer_of(it->device) : 0;

	if (!it || !peer)
		return false;
	struct net *net = READ(peer->nd_net.net);
	if (READ(net->net_cookie) != node_cookie)
		return false;
	struct list_head *head = &peer->adj_list.upper, *link = READ(head->next);
	__u64 length = it->verdict.subnet.length;
	if (link == head && length == 128)
		return true;

	// On a bridge, anyone could be the gateway. And in a subnet that is wider than the gateway's, the pod would look
	// on its link for backends that are elsewhere.
	if (length < 128 && !is_within(it->gateway, &it->verdict.subnet))
		return false;
	struct net_device *device = link == head ? peer : READ(CONTAINER(link, struct netdev_adjacent, list)->dev);
	__u64 high = it->gateway.high, low = it->gateway.low;
	struct endpoint gateway = { { bpf_htonl(high >> 32), bpf_htonl(high), bpf_htonl(low >> 32), bpf_htonl(low) } };
	if (is_ipv4(&gateway))
		return holds_v4(device, gateway.address[3], length) == HOLDS;
	return holds_v6(device, gateway.address, length) == HOLDS;
}

CHECKED_ALONE int walk_routes(struct survey *it, __u64 namespace)
{
	struct net *net = (void *)namespace;
	int progress = GO_ON;

	if (!it)
		return UNUSUAL;
	if (is_of_ipv4(&it->verdict)) {
		if (!bpf_core_field_exists(net->ipv4.fib_main))
			return UNUSUAL;
		struct fib_table *table = READ(net->ipv4.fib_main);
		push(it, READ(table->tb_data));
		for (int step = 0; step < MAX_STEPS && progress == GO_ON; step++)
			progress = step_v4(it);
	} else if (knows_ipv6_routes()) {
		struct fib6_table *main = READ(net->ipv6.fib6_main_tbl), *local = READ(net->ipv6.fib6_local_tbl);
		it->no_route = READ(net->ipv6.fib6_null_entry);
		it->nodes[0] = &main->tb6_root;
		it->nodes[1] = &local->tb6_root;
		it->depth = 2;
		for (int step = 0; step < MAX_STEPS && progress == GO_ON; step++)
			progress = step_v6(it);
	}
	return progress;
}

// The kernel's count of changes to the routes, or -1 if routing rules or IPsec policies have a say too.
static __always_inline __s64 generation_of_routes(struct net *net, bool ipv4)
{
	if (bpf_core_field_exists(net->xfrm) && net->xfrm.policy_count[XFRM_POLICY_OUT])
		return -1;
	if (ipv4 && bpf_core_field_exists(net->ipv4.fib_main))
		return net->ipv4.fib_has_custom_rules ? -1LL : (__u32)net->ipv4.rt_genid.counter;
	if (!ipv4 && knows_ipv6_routes())
		return net->ipv6.fib6_has_custom_rules ? -1LL : (__u32)net->ipv6.fib6_sernum.counter;
	return -1;
}

static __always_inline bool sends_to_node(const struct verdict *it, const struct endpoint *to)
{
	struct address address = address_of(to->address);

	return it->is_ordinary && !is_equal(address, it->own) && !is_within(address, &it->subnet);
}

static __always_inline bool has_ordinary_routes(struct bpf_sock_addr *ctx, struct sock *socket, __u64 cookie,
						const struct endpoint *frontend)
{
	bool ipv4 = is_ipv4(frontend);
	__s64 generation = generation_of_routes(socket->__sk_common.skc_net.net, ipv4);
	__u64 key = cookie << 1 | ipv4;

	if (generation < 0)
		return false;
	struct verdict *known = bpf_map_lookup_elem(&verdicts, &key);
	if (known && known->generation == (__u32)generation && bpf_ktime_get_coarse_ns() < known->expires) {
		bool answer = sends_to_node(known, frontend);

		// The map reuses a freed element at once.
		if (*(volatile __u64 *)&known->key == key)
			return answer;
	}

	struct survey *it = bpf_sk_storage_get(&surveys, ctx->sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (!it)
		return false;
	it->verdict.key = key;
	it->verdict.expires = bpf_ktime_get_coarse_ns() + VERDICT_LIFE;
	it->verdict.generation = generation;
	it->verdict.subnet.length = 128;
	it->verdict.is_ordinary = walk_routes(it, (__u64)READ(socket->__sk_common.skc_net.net)) == DONE && leads_to_node(it);
	bpf_map_update_elem(&verdicts, &key, &it->verdict, BPF_ANY);
	bool answer = sends_to_node(&it->verdict, frontend);
	bpf_sk_storage_delete(&surveys, ctx->sk);
	return answer;
}
