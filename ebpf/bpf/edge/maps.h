// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The edge path's maps. The first three are pinned, and each agent makes the others anew.
#pragma once

#include "types.h"

#define MAP(name, kind, flags, entries, key_type, value_type) \
	struct {                                              \
		__uint(type, BPF_MAP_TYPE_##kind);            \
		__uint(map_flags, flags);                     \
		__uint(max_entries, entries);                 \
		__uint(key_size, sizeof(key_type));           \
		__uint(value_size, sizeof(value_type));       \
	} name SEC(".maps")

// One slot, into which the loader swaps a larger copy when the map is full.
#define GROWING(name, key_type, value_type)               \
	struct name##_map {                               \
		__uint(type, BPF_MAP_TYPE_HASH);          \
		__uint(map_flags, BPF_F_NO_PREALLOC);     \
		__uint(max_entries, 1);                   \
		__uint(key_size, sizeof(key_type));       \
		__uint(value_size, sizeof(value_type));   \
	};                                                \
	struct {                                          \
		__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); \
		__uint(max_entries, 1);                   \
		__type(key, __u32);                       \
		__array(values, struct name##_map);       \
	} name SEC(".maps")

struct first_fragment {
	__u64 seen;
	__be16 source_port;
	__be16 destination_port;
	__u32 zero;
};

// The longest packet that can be fragmented here.
#define LONGEST 9216

// What is too large for the stack.
union scratch {
	struct {
		struct leg leg;
		struct hop onward;
	};
	__u8 bytes[2 * LONGEST];
};

// Not an LRU map, which would evict live flows. The loader sets its size.
MAP(flows, HASH, BPF_F_NO_PREALLOC, 1, struct tuple, struct leg);
// Flows that were left to the kernel, and when each was last seen.
MAP(passed, LRU_HASH, 0, 65536, struct tuple, __u64);
// The key has a datagram's id in place of its ports.
MAP(fragments, LRU_HASH, 0, 4096, struct tuple, struct first_fragment);

GROWING(frontends, struct door, struct frontend);
GROWING(slots, struct slot_key, struct slot);
// The frontends whose flows may need a conntrack helper.
GROWING(helped, struct door, __u8);
MAP(sources, LPM_TRIE, BPF_F_NO_PREALLOC, 1 << 24, struct source_key, __u8);
MAP(devices, HASH, BPF_F_NO_PREALLOC, 1024, __u32, struct device);
MAP(lease, ARRAY, 0, 1, __u32, struct lease);
MAP(counters, PERCPU_ARRAY, 0, COUNTERS, __u32, __u64);
MAP(scratch, PERCPU_ARRAY, 0, 1, __u32, union scratch);

static __always_inline void *only_value(void *map)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

static __always_inline void count(__u32 counter)
{
	__u64 *value = bpf_map_lookup_elem(&counters, &counter);

	if (value)
		*value += 1;
}

static __always_inline int drop(__u32 counter)
{
	count(counter);
	return TC_ACT_SHOT;
}

static __always_inline struct device *edge_device(__u32 index)
{
	return bpf_map_lookup_elem(&devices, &index);
}

static __always_inline bool takes_new_flows(bool ipv6, __u64 now)
{
	struct lease *it = only_value(&lease);

	return it && now < (ipv6 ? it->new_flows[1] : it->new_flows[0]);
}

// Only the agent can move a UDP flow off a backend that is gone, so such flows must not outlast it for long.
static __always_inline bool keeps_udp_flows(__u64 now)
{
	struct lease *it = only_value(&lease);

	return it && now < it->udp_flows;
}
