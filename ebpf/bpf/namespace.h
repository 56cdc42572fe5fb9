// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What a socket's own network namespace would do with a packet, read from the kernel's structures.
#pragma once

#include "common.h"

#include <bpf/bpf_core_read.h>

// Only the fields that are read. The loader finds their real offsets in the running kernel's BTF.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct list_head {
	struct list_head *next;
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
struct netns_nf {
	struct nf_hook_entries *hooks_ipv4[5];
	struct nf_hook_entries *hooks_ipv6[5];
};
struct in_ifaddr {
	struct in_ifaddr *ifa_next;
	__be32 ifa_local;
	__be32 ifa_mask;
};
struct in_device {
	struct in_ifaddr *ifa_list;
};
struct in6_addr {
	char unused;
};
struct inet6_ifaddr {
	struct in6_addr addr;
	struct list_head if_list;
};
struct inet6_dev {
	struct list_head addr_list;
};
struct net_device {
	struct in_device *ip_ptr;
	struct inet6_dev *ip6_ptr;
};
struct net {
	struct net_device *loopback_dev;
	struct netns_nf nf;
};
typedef struct {
	struct net *net;
} possible_net_t;
struct sock_common {
	possible_net_t skc_net;
};
struct sock {
	struct sock_common __sk_common;
	__u8 sk_kern_sock : 1;
};
#pragma clang attribute pop

#define LOCAL_OUT 3
// Where SELinux and Smack hook every namespace.
#define LSM_PRIORITY (-225)
#define MAX_LSM_HOOKS 2
// A loopback with more addresses than this is taken to hold the one in question.
#define MAX_LOOPBACK_ADDRESSES 16

// The verifier knows this pointer's type, so fields are plain loads from here on, where a helper would cost a call each.
static __always_inline struct sock *kernel_socket_of(struct bpf_sock *socket)
{
	return (struct sock *)bpf_skc_to_tcp_sock(socket);
}

static __always_inline bool has_output_hook(struct net *net, bool ipv4)
{
	struct nf_hook_entries *entries;

	if (ipv4)
		entries = net->nf.hooks_ipv4[LOCAL_OUT];
	else
		entries = net->nf.hooks_ipv6[LOCAL_OUT];
	if (!entries)
		return false;
	__u16 count = entries->num_hook_entries;
	if (count > MAX_LSM_HOOKS)
		return true;

	// The pointers to each hook's registration follow the array of hooks. Linux 6.1 allows no such arithmetic on a
	// typed pointer, but does on a copy that has passed through a helper.
	struct nf_hook_entries *copy = 0;
	bpf_probe_read_kernel(&copy, sizeof(copy), &entries);
	struct nf_hook_ops **registrations = (void *)&copy->hooks + count * bpf_core_type_size(struct nf_hook_entry);
	for (int index = 0; index < MAX_LSM_HOOKS && index < count; index++) {
		struct nf_hook_ops *hook = 0;

		bpf_probe_read_kernel(&hook, sizeof(hook), registrations + index);
		if (BPF_CORE_READ(hook, priority) != LSM_PRIORITY || BPF_CORE_READ(hook, priv))
			return true;
	}
	return false;
}

static __always_inline bool is_on_loopback_v4(struct net_device *loopback, __be32 address)
{
	struct in_ifaddr *entry = loopback->ip_ptr->ifa_list;

	for (int step = 0; step < MAX_LOOPBACK_ADDRESSES; step++) {
		if (!entry)
			return false;
		// On loopback an address makes its whole prefix local.
		if (!((entry->ifa_local ^ address) & entry->ifa_mask))
			return true;
		entry = entry->ifa_next;
	}
	return true;
}

static __always_inline bool is_on_loopback_v6(struct net_device *loopback, const __be32 *address)
{
	// Where IPv6 is a module, the type may be unknown.
	if (!bpf_core_type_exists(struct inet6_ifaddr))
		return true;
	struct inet6_dev *device = BPF_CORE_READ(loopback, ip6_ptr);
	if (!device)
		return false;
	struct list_head *head = &device->addr_list, *link = head;
	long link_offset = (long)&((struct inet6_ifaddr *)0)->if_list;

	for (int step = 0; step < MAX_LOOPBACK_ADDRESSES; step++) {
		__be32 held[4] = {};

		link = BPF_CORE_READ(link, next);
		if (link == head)
			return false;
		bpf_probe_read_kernel(held, sizeof(held), &((struct inet6_ifaddr *)((void *)link - link_offset))->addr);
		if (same_address(held, address))
			return true;
	}
	return true;
}

static __always_inline bool is_on_loopback(struct net *net, const struct endpoint *to)
{
	struct net_device *loopback = net->loopback_dev;

	return is_ipv4(to) ? is_on_loopback_v4(loopback, to->address[3]) : is_on_loopback_v6(loopback, to->address);
}
