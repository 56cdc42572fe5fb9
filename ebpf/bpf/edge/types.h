// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the edge path keeps. src/edge/layout.rs mirrors the types.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#include "../common.h"

#define MILLISECOND 1000000ULL
#define SECOND (1000 * MILLISECOND)

// Leaves the packet to the device's next program, and then to the kernel.
#define PASS TC_ACT_UNSPEC

// Whether `*length` is from 1 to `most`, tested so that the verifier of Linux 6.1 learns both bounds.
static __always_inline bool is_length(__u64 *length, __u64 most)
{
	__u64 less = *length - 1;

	// Keeps clang from going back to the untested value.
	asm volatile("" : "+r"(less));
	if (less >= most)
		return false;
	asm volatile("" : "+r"(less));
	*length = less + 1;
	return true;
}

// IPv4 addresses are in their mapped form.
struct tuple {
	__be32 source[4];
	__be32 destination[4];
	__be16 source_port;
	__be16 destination_port;
	__u8 protocol;
	__u8 ipv6;
	__u16 zero;
};

// Where a packet leaves.
struct hop {
	__u32 device;
	__u16 mtu;
	// Whether `macs` can be used. If not, the kernel must frame the packet for `next`.
	__u16 is_direct;
	__u32 macs[3];
	struct bpf_redir_neigh next;
};

// A reserved leg stands for a port that conntrack uses, and translates nothing.
enum side { FROM_CLIENT, FROM_BACKEND, RESERVED };

// Both legs of a flow have the same, so that a packet needs only its own.
enum state {
	ANSWERED = 1,
	ESTABLISHED = 2,
	CLIENT_FIN = 4,
	BACKEND_FIN = 8,
	RESET = 16,
	RETIRED = 32,
	CLIENT_RESET = 64,
	BACKEND_RESET = 128,
	// So near the expected sequence number that it was hardly a blind sender's.
	SURE_RESET = 256,
};

// One direction of a flow. Its key is the tuple that packets arrive with.
struct leg {
	struct tuple to;
	__u64 born;
	__u64 seen;
	__u32 state;
	__u32 side;

	// When `hop` was looked up, when a packet last went by the neighbour table, and when one drew an ICMP error.
	__u64 routed;
	__u64 probed;
	__u64 bounced;
	struct hop hop;
	// What the translation adds to a checksum, and the sum of the addresses that it replaces.
	__u32 address_change;
	__u32 port_change;
	__u32 address_sum;
	// TCP's first sequence number from the client, and from this leg's sender its latest acknowledgement.
	__u32 client_sequence;
	__u32 acknowledged;
	// XDP may forward what arrives on this device for this MAC address.
	__u32 xdp_device;
	__u16 xdp_mac[4];
	// What acknowledges this leg's sender: the backend's first sequence number, and later the end of a FIN.
	__u32 awaited;
	// That of the client's SYN.
	__u32 client_timestamp;
};

// A frontend. With no address it is on each of the node's addresses; with no port or protocol it is such an address.
struct door {
	__be32 address[4];
	__be16 port;
	__u8 protocol;
	__u8 ipv6;
};

struct frontend {
	// Never used twice.
	__u32 list;
	// With no backend, the frontend's flows are the kernel's.
	__u32 count;
	// With no draws, a slot is drawn at random. Otherwise each hashes the client to one from `first_slot` on, with
	// the next seed, until that has a backend. Slot 0 takes the rest.
	__u32 seed;
	__u8 draws;
	__u8 first_slot;
	__u8 with_port;
	__u8 zero;
};

struct slot_key {
	struct door door;
	__u32 list;
	__u32 index;
};

struct slot {
	// In an empty slot its port is 0.
	struct endpoint backend;
	// As the packet's priority, this makes the kernel's rules pick the same backend.
	__u32 tag;
	__u64 connections;
};

struct source_key {
	__u32 prefix_length;
	__u32 list;
	__be32 address[4];
};

enum xdp_ability { XDP_TURNS = 1, XDP_REDIRECTS = 2, XDP_RECEIVES = 4 };

struct device {
	// By family. All zero if it has none.
	__be32 sources[2][4];
	__u32 xdp;
};

// Deadlines, which the agent keeps moving.
struct lease {
	__u64 new_flows[2];
	__u64 udp_flows;
};

// Asks for a flow's end, unless it has changed or carried a packet since the agent looked.
struct retirement {
	struct tuple key;
	__u64 born;
	__u64 idle_since;
	__u32 state;
	__u32 zero;
};

_Static_assert(sizeof(struct tuple) == 40 && sizeof(struct leg) == 168 && sizeof(struct retirement) == 64 &&
		       sizeof(struct slot_key) == 28 && sizeof(struct slot) == 32 && sizeof(struct device) == 36,
	       "the loader has the same sizes");

enum counter {
	// What became of a new flow. All but the first leave it to the kernel.
	TAKEN,
	NO_LEASE,
	NOT_OFFERED,
	UNUSUAL_PACKET,
	SOURCE_RANGE,
	UPDATE_UNDER_WAY,
	LOCAL_BACKEND,
	NO_ROUTE,
	NO_NEIGHBOUR,
	NO_SOURCE_ADDRESS,
	OTHER_WAY_BACK,
	NO_PORT,
	TABLE_FULL,
	CONNTRACK_HELPER,
	// What became of a flow's packet.
	FORWARDED_TC,
	FORWARDED_XDP,
	FRAGMENTED,
	ERROR_RELAYED,
	TOO_BIG,
	HOPS_EXCEEDED,
	UNROUTABLE,
	MALFORMED,
	// Packets that direct return has wrapped.
	DIRECT_TC,
	DIRECT_XDP,
	COUNTERS,
};

static __always_inline void copy_address(__be32 *to, const __be32 *from)
{
	to[0] = from[0];
	to[1] = from[1];
	to[2] = from[2];
	to[3] = from[3];
}

// The tuple of an answer to `it`.
static __always_inline void reverse(struct tuple *answer, const struct tuple *it)
{
	copy_address(answer->source, it->destination);
	copy_address(answer->destination, it->source);
	answer->source_port = it->destination_port;
	answer->destination_port = it->source_port;
	answer->protocol = it->protocol;
	answer->ipv6 = it->ipv6;
	answer->zero = 0;
}
