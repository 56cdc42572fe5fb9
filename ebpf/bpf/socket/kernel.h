// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The kernel's structures that the socket path reads, and the one way to read where a typed pointer does not reach.
#pragma once

#include "../common.h"

#include <bpf/bpf_core_read.h>

// Only the fields that are read. The loader finds their real offsets in the running kernel's BTF.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
typedef struct {
	int counter;
} atomic_t;
typedef struct {
	struct net *net;
} possible_net_t;
struct list_head {
	struct list_head *next;
};
struct hlist_node {
	struct hlist_node *next;
};
struct hlist_head {
	struct hlist_node *first;
};

struct nf_hook_ops {
	void *priv;
	int priority;
};
struct nf_hook_entry {
	void *priv;
};
struct nf_hook_entries {
	__u16 num_hook_entries;
	struct nf_hook_entry hooks[1];
};

struct in_ifaddr {
	struct in_ifaddr *ifa_next;
	__be32 ifa_local;
	__be32 ifa_mask;
	__u8 ifa_prefixlen;
};
struct in_device {
	struct in_ifaddr *ifa_list;
};
struct in6_addr {
	char unused;
};
struct inet6_ifaddr {
	struct in6_addr addr;
	__u32 prefix_len;
	struct list_head if_list;
};
struct inet6_dev {
	struct list_head addr_list;
};
struct rtnl_link_ops {
	const char *kind;
};
struct net_device {
	struct in_device *ip_ptr;
	struct inet6_dev *ip6_ptr;
	struct rtnl_link_ops *rtnl_link_ops;
	possible_net_t nd_net;
	struct {
		struct list_head upper;
	} adj_list;
};
struct netdev_adjacent {
	struct net_device *dev;
	struct list_head list;
};

struct fib_nh_common {
	struct net_device *nhc_dev;
	__u8 nhc_gw_family;
	void *nhc_lwtstate;
	union {
		__be32 ipv4;
		struct in6_addr ipv6;
	} nhc_gw;
};
// In both families a next hop begins with the common part.
struct fib_nh {
	char unused;
};
struct fib6_nh {
	char unused;
};
struct fib_info {
	int fib_nhs;
	void *nh;
	struct fib_nh fib_nh[1];
};
struct fib_alias {
	struct hlist_node fa_list;
	struct fib_info *fa_info;
	__u8 fa_type;
	__u8 fa_slen;
};
struct key_vector {
	__u32 key;
	__u8 bits;
	// An inner node has its children here instead.
	struct hlist_head leaf;
};
struct fib_table {
	struct key_vector *tb_data;
};
struct rt6key {
	struct in6_addr addr;
	int plen;
};
struct fib6_info {
	struct fib6_info *fib6_next;
	struct rt6key fib6_dst;
	__u8 fib6_type;
	void *nh;
	struct fib6_nh fib6_nh[1];
};
struct fib6_node {
	struct fib6_node *left;
	struct fib6_node *right;
	struct fib6_node *subtree;
	struct fib6_info *leaf;
	__u16 fn_flags;
};
struct fib6_table {
	struct fib6_node tb6_root;
};

struct netns_nf {
	struct nf_hook_entries *hooks_ipv4[5];
	struct nf_hook_entries *hooks_ipv6[5];
};
struct netns_ipv4 {
	struct fib_table *fib_main;
	bool fib_has_custom_rules;
	atomic_t rt_genid;
};
struct netns_ipv6 {
	struct fib6_info *fib6_null_entry;
	struct fib6_table *fib6_main_tbl;
	struct fib6_table *fib6_local_tbl;
	bool fib6_has_custom_rules;
	atomic_t fib6_sernum;
};
struct netns_xfrm {
	unsigned int policy_count[6];
};
struct net {
	struct net_device *loopback_dev;
	__u64 net_cookie;
	struct netns_nf nf;
	struct netns_ipv4 ipv4;
	struct netns_ipv6 ipv6;
	struct netns_xfrm xfrm;
};
struct sock_common {
	possible_net_t skc_net;
};
struct sock {
	struct sock_common __sk_common;
	__u8 sk_kern_sock : 1;
};
#pragma clang attribute pop

const volatile __u64 node_cookie;
// Lockdown refuses a program that can reach the helper. With 0 here, the verifier sees that none can.
const volatile __u32 may_read_kernel = 1;

// What cannot be read is zero.
static __always_inline void read_kernel(void *to, __u32 length, const void *from)
{
	if (may_read_kernel)
		bpf_probe_read_kernel(to, length, from);
}

#define READ(place)                                           \
	({                                                    \
		typeof(place) value_ = 0;                     \
		read_kernel(&value_, sizeof(value_), &place); \
		value_;                                       \
	})

#define CONTAINER(link, type, field) ((type *)((void *)(link) - (long)&((type *)0)->field))
