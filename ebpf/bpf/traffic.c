// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// For benchmarks: sends a burst of frames, and times their way through a node. src/traffic.rs mirrors the types.
#include <linux/pkt_cls.h>

#include "common.h"

// Fewer than a device takes in one poll, so each stage is done with all of them before the next begins.
#define BURST 60
#define FRAME_WORDS 8
#define SCRIPTED_WORDS 10
// Where an IPv4 UDP frame has its addresses and ports, in units of two bytes.
#define ENDS_AT 13
#define ENDS_LENGTH 6
// In the same units: the IP id, the low half of the source address, the destination, and parts of the datagram.
enum { ID = 9, SOURCE_LOW = 14, DESTINATION = 15, SOURCE_PORT = 17, UDP_LENGTH = 19, PAYLOAD = 21 };
#define VXLAN_LENGTH 50
// Above the number, in the IP id of a scripted frame.
#define SCRIPTED 0xfa

// A frame to send, and how it should come back. The last word of each is the pair's number.
struct pair {
	__u64 sent[FRAME_WORDS];
	__u16 expected[4 * FRAME_WORDS];
};

struct burst {
	__u64 first_pair;
	__u64 sent;
	__u64 arrived;
	__u64 last_sent_at;
	__u64 first_arrived_at;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct pair);
} pairs SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct burst);
} bursts SEC(".maps");

// The frames of one burst as the benchmark has written them, or as they came back. Each has its number as its IP id.
struct script {
	__u64 frames[BURST][SCRIPTED_WORDS];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__type(value, struct script);
} scripts SEC(".maps");

const volatile __u32 frame_length = 8 * FRAME_WORDS;
const volatile __u32 pair_count = 1;
const volatile __u32 trigger_port;
const volatile __u32 feed_device;
const volatile __u32 link_device;
// With these, the one pair stands for so many flows, and only the frame's destination and length are compared.
const volatile __u32 flow_count;
// With this, the VXLAN headers in a second pair go before each frame.
const volatile __u32 is_tunnelled;

static __always_inline void *element(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

// On loopback, turns one datagram into a burst. No receiver runs before it returns.
SEC("classifier")
int multiply(struct __sk_buff *skb)
{
	__be16 port;

	if (skb->len != frame_length || bpf_skb_load_bytes(skb, 2 * (ENDS_AT + ENDS_LENGTH - 1), &port, sizeof(port)) ||
	    bpf_ntohs(port) != trigger_port)
		return TC_ACT_UNSPEC;
	for (int frame = 0; frame < BURST; frame++)
		bpf_clone_redirect(skb, feed_device, 0);
	return TC_ACT_STOLEN;
}

// Each number goes where the frame has zeros, and so does its complement, which keeps both checksums right.
static __always_inline void make_flow(__u16 *frame, __u32 flow)
{
	__u16 address = bpf_htons(1 + flow % 1000), port = bpf_htons(1024 + flow / 1000);

	frame[SOURCE_LOW] = address;
	frame[SOURCE_PORT] = port;
	frame[ID] = frame[PAYLOAD] = ~address;
	frame[PAYLOAD + 1] = ~port;
}

static __always_inline bool put_in_tunnel(struct xdp_md *context)
{
	struct pair *wrapper = element(&pairs, 1);

	if (!wrapper || bpf_xdp_adjust_head(context, -VXLAN_LENGTH))
		return false;
	__u16 *frame = (void *)(long)context->data;
	if ((void *)frame + VXLAN_LENGTH > (void *)(long)context->data_end)
		return false;
	__builtin_memcpy(frame, wrapper->sent, VXLAN_LENGTH);
	return true;
}

// Sends each on as a bare frame, so that the node makes its socket buffer as it would for a real device.
SEC("xdp")
int generate(struct xdp_md *context)
{
	__u64 *frame = (void *)(long)context->data;
	struct burst *burst = element(&bursts, 0);
	struct pair *pair = burst ? element(&pairs, (burst->first_pair + burst->sent) % pair_count) : 0;

	if (!pair || (void *)(frame + FRAME_WORDS) > (void *)(long)context->data_end)
		return XDP_DROP;
	__builtin_memcpy(frame, pair->sent, sizeof(pair->sent));
	if (flow_count)
		make_flow((void *)frame, (burst->first_pair + burst->sent) % flow_count);
	if (is_tunnelled && !put_in_tunnel(context))
		return XDP_DROP;
	if (++burst->sent == BURST)
		burst->last_sent_at = bpf_ktime_get_ns();
	return bpf_redirect(link_device, 0);
}

SEC("xdp")
int absorb(struct xdp_md *context)
{
	__u64 *frame = (void *)(long)context->data;

	if ((void *)(frame + FRAME_WORDS) > (void *)(long)context->data_end)
		return XDP_PASS;
	struct pair *pair = element(&pairs, flow_count ? 0 : frame[FRAME_WORDS - 1]);
	struct burst *burst = element(&bursts, 0);
	if (!pair || !burst)
		return XDP_PASS;
	for (int at = ENDS_AT; at <= UDP_LENGTH; at++) {
		bool counts = flow_count ? at >= DESTINATION && at != SOURCE_PORT : at != UDP_LENGTH;

		if (counts && ((__u16 *)frame)[at] != pair->expected[at])
			return XDP_PASS;
	}
	if (!burst->arrived++)
		burst->first_arrived_at = bpf_ktime_get_ns();
	return XDP_DROP;
}

SEC("xdp")
int play(struct xdp_md *context)
{
	__u64 *frame = (void *)(long)context->data;
	struct burst *burst = element(&bursts, 0);
	struct script *script = element(&scripts, 0);
	__u64 number = burst ? burst->sent : BURST;

	if (!script || number >= BURST || (void *)(frame + SCRIPTED_WORDS) > (void *)(long)context->data_end)
		return XDP_DROP;
	__builtin_memcpy(frame, script->frames[number], sizeof(script->frames[0]));
	if (++burst->sent == BURST)
		burst->last_sent_at = bpf_ktime_get_ns();
	return bpf_redirect(link_device, 0);
}

SEC("xdp")
int record(struct xdp_md *context)
{
	__u8 *frame = (void *)(long)context->data;
	struct burst *burst = element(&bursts, 0);
	struct script *script = element(&scripts, 1);

	if (!burst || !script || (void *)(frame + 8 * FRAME_WORDS) > (void *)(long)context->data_end)
		return XDP_PASS;
	__u64 number = frame[2 * ID + 1];
	if (frame[12] != 0x08 || frame[13] || frame[2 * ID] != SCRIPTED || number >= BURST)
		return XDP_PASS;
	if (!burst->arrived++)
		burst->first_arrived_at = bpf_ktime_get_ns();
	__builtin_memcpy(script->frames[number], (__u64 *)frame, 8 * FRAME_WORDS);
	return XDP_DROP;
}
