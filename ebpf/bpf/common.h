// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What every program shares. src/endpoint.rs mirrors the struct.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// The kernel keeps some helpers for programs whose licence it knows to be compatible with its own.
char LICENSE[] SEC("license") = "GPL and additional rights";

// The verifier checks such a function once, however many paths lead to it. It takes any pointer to be possibly null.
// Linux 6.1 lets no such pointer be a map's key or value, so those are copied to the stack first.
#define CHECKED_ALONE __attribute__((noinline))

// An IPv4 address is held in its mapped form, ::ffff:a.b.c.d.
struct endpoint {
	__be32 address[4];
	__be16 port;
	__u16 zero;
};
_Static_assert(sizeof(struct endpoint) == 20, "the loader has the same size");

#define V4_MAPPED bpf_htonl(0xffff)

static __always_inline bool is_ipv4(const struct endpoint *it)
{
	return !it->address[0] && !it->address[1] && it->address[2] == V4_MAPPED;
}

static __always_inline bool same_address(const __be32 *a, const __be32 *b)
{
	return !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]));
}

static __always_inline bool same_endpoint(const struct endpoint *a, const struct endpoint *b)
{
	return a->port == b->port && same_address(a->address, b->address);
}
