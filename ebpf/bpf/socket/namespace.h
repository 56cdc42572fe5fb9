// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The netfilter hooks and the addresses of a socket's own network namespace.
#pragma once

#include "kernel.h"

#define LOCAL_OUT 3
#define POST_ROUTING 4
// SELinux, Smack and AppArmor hook every namespace, at this priority or its negative.
#define LSM_PRIORITY 225
#define MAX_LSM_HOOKS 2
#define MAX_ADDRESSES 16

// The verifier knows this pointer's type, so fields are plain loads from here on, where a helper would cost a call each.
static __always_inline struct sock *kernel_socket_of(struct bpf_sock *socket)
{
	return (struct sock *)bpf_skc_to_tcp_sock(socket);
}

static __always_inline bool has_own_hook(struct nf_hook_entries *entries, bool is_last_point)
{
	if (!entries)
		return false;
	__u16 count = entries->num_hook_entries;
	if (count > MAX_LSM_HOOKS)
		return true;

	// The pointers to each hook's registration follow the array of hooks. Linux 6.1 allows no such arithmetic on a
	// typed pointer, but does on a copy that has passed through a helper.
	struct nf_hook_entries *copy = READ(entries);
	struct nf_hook_ops **registrations = (void *)&copy->hooks + count * bpf_core_type_size(struct nf_hook_entry);
	for (int index = 0; index < MAX_LSM_HOOKS && index < count; index++) {
		struct nf_hook_ops *hook = READ(registrations[index]);
		int priority = READ(hook->priority);

		if ((priority != -LSM_PRIORITY && !(is_last_point && priority == LSM_PRIORITY)) || READ(hook->priv))
			return true;
	}
	return false;
}

// Whether a rule in the namespace would see a packet on its way out.
static __always_inline bool has_output_hook(struct net *net, bool ipv4)
{
	if (ipv4)
		return has_own_hook(net->nf.hooks_ipv4[LOCAL_OUT], false) ||
		       has_own_hook(net->nf.hooks_ipv4[POST_ROUTING], true);
	return has_own_hook(net->nf.hooks_ipv6[LOCAL_OUT], false) || has_own_hook(net->nf.hooks_ipv6[POST_ROUTING], true);
}

// On loopback an address makes its whole prefix local. One with too many addresses is taken to hold this one.
static __always_inline bool is_on_loopback_v4(struct net_device *loopback, __be32 address)
{
	struct in_ifaddr *entry = loopback->ip_ptr->ifa_list;

	for (int step = 0; step < MAX_ADDRESSES; step++) {
		if (!entry)
			return false;
		if (!((entry->ifa_local ^ address) & entry->ifa_mask))
			return true;
		entry = entry->ifa_next;
	}
	return true;
}

enum holding { LACKS, HOLDS, CANNOT_TELL };

// An address counts if its prefix is at most `length` long, which for IPv4 is that of the mapped form.
static __always_inline int holds_v4(struct net_device *device, __be32 address, __u64 length)
{
	struct in_device *addresses = READ(device->ip_ptr);
	struct in_ifaddr *entry = READ(addresses->ifa_list);

	for (int step = 0; step < MAX_ADDRESSES; step++) {
		if (!entry)
			return LACKS;
		if (READ(entry->ifa_local) == address)
			return 96 + READ(entry->ifa_prefixlen) <= length ? HOLDS : LACKS;
		entry = READ(entry->ifa_next);
	}
	return CANNOT_TELL;
}

static __always_inline int holds_v6(struct net_device *device, const __be32 *address, __u64 length)
{
	// Where IPv6 is a module, the type may be unknown.
	if (!bpf_core_type_exists(struct inet6_ifaddr))
		return CANNOT_TELL;
	struct inet6_dev *addresses = READ(device->ip6_ptr);
	if (!addresses)
		return LACKS;
	struct list_head *head = &addresses->addr_list, *link = head;

	for (int step = 0; step < MAX_ADDRESSES; step++) {
		__be32 held[4] = {};

		link = READ(link->next);
		if (link == head)
			return LACKS;
		struct inet6_ifaddr *entry = CONTAINER(link, struct inet6_ifaddr, if_list);
		read_kernel(held, sizeof(held), &entry->addr);
		if (same_address(held, address))
			return READ(entry->prefix_len) <= length ? HOLDS : LACKS;
	}
	return CANNOT_TELL;
}

static __always_inline bool is_on_loopback(struct net *net, const struct endpoint *to)
{
	struct net_device *loopback = net->loopback_dev;

	return is_ipv4(to) ? is_on_loopback_v4(loopback, to->address[3]) : holds_v6(loopback, to->address, 128) != LACKS;
}
