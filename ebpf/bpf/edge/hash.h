// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What nftables' jhash gives for a client: Bob Jenkins's lookup3 of its address and, in a word of its own, its port.
#pragma once

#include "types.h"

static __always_inline __u32 rotated(__u32 word, int bits)
{
	return word << bits | word >> (32 - bits);
}

static __always_inline void stir(__u32 *target, __u32 *source, __u32 next, int bits)
{
	*target = (*target - *source) ^ rotated(*source, bits);
	*source += next;
}

static __always_inline __u32 finish(__u32 target, __u32 source, int bits)
{
	return (target ^ source) - rotated(source, bits);
}

static __always_inline __u32 client_hash(const struct tuple *it, __u32 seed, bool with_port)
{
	__u32 a = 0xdeadbeef + seed + (it->ipv6 ? 16 : 4) + (with_port ? 4 : 0), b = a, c = a;

	if (it->ipv6) {
		a += it->source[0];
		b += it->source[1];
		c += it->source[2];
		stir(&a, &c, b, 4);
		stir(&b, &a, c, 6);
		stir(&c, &b, a, 8);
		stir(&a, &c, b, 16);
		stir(&b, &a, c, 19);
		stir(&c, &b, a, 4);
	}
	a += it->source[3];
	b += with_port ? it->source_port : 0;
	c = finish(c, b, 14);
	a = finish(a, c, 11);
	b = finish(b, a, 25);
	c = finish(c, b, 16);
	a = finish(a, c, 4);
	b = finish(b, a, 14);
	return finish(c, b, 24);
}

CHECKED_ALONE int hash_client(const struct tuple *it, __u32 seed, int with_port)
{
	return it ? client_hash(it, seed, with_port) : 0;
}
