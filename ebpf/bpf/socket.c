// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The socket path: sends a TCP connect to a backend, or leaves it to the packet path. src/socket/layout.rs mirrors
// the types.
#include "socket/routes.h"

#define TCP 6
#define ALLOW 1
#define SLOTS 8

// The loader has further reasons to pass, which it writes into an entry.
enum outcome {
	TRANSLATED,
	OUTPUT_HOOK,
	ON_LOOPBACK,
	BOUND,
	KERNEL_SOCKET,
	UPDATE_UNDER_WAY,
	POD_ROUTES = 11,
	LOCKDOWN,
	OUTCOMES = 16,
};

// A frontend's first page has list 0 in its key. Its further pages have the list's number.
struct page_key {
	struct endpoint frontend;
	__u32 list;
	__u32 page;
};

struct slot {
	struct endpoint backend;
	__u32 zero;
	__u64 connections;
};

struct page {
	// Never used twice, and never 0.
	__u32 list;
	__u32 count;
	// TRANSLATED, or why sockets of this kind are passed.
	__u8 for_pods;
	__u8 for_node;
	__u8 watched;
	__u8 counted;
	__u32 zero;
	struct slot slots[SLOTS];
};
_Static_assert(sizeof(struct page_key) == 28 && sizeof(struct page) == 272, "the loader has the same sizes");

// A socket's translation, which is also what is reported of its connect.
struct connect {
	struct endpoint frontend;
	struct endpoint backend;
	// The cookie of its network namespace.
	__u64 client;
	__u32 watched;
	__u32 answered;
};
_Static_assert(sizeof(struct connect) == 56, "the loader has the same size");

struct pages {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(struct page_key));
	__uint(value_size, sizeof(struct page));
};

// One slot, into which the loader swaps a larger copy when the map is full.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, struct pages);
} current_pages SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct connect);
} connects SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, OUTCOMES);
	__type(key, __u32);
	__type(value, __u64);
} outcomes SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 * 1024);
} reports SEC(".maps");

static __always_inline __u32 reason_to_pass(struct bpf_sock_addr *ctx, const struct connect *it)
{
	const struct endpoint *to = &it->frontend;
	struct sock *socket = kernel_socket_of(ctx->sk);

	// A kernel client such as NFS would keep the backend's address, and dial that for ever.
	if (!socket || BPF_CORE_READ_BITFIELD(socket, sk_kern_sock))
		return KERNEL_SOCKET;
	// Only the self-test's frontend has no port, and its namespace has no route.
	if (it->client == node_cookie || !to->port)
		return TRANSLATED;
	if (!may_read_kernel)
		return LOCKDOWN;
	struct net *net = socket->__sk_common.skc_net.net;
	if (has_output_hook(net, is_ipv4(to)))
		return OUTPUT_HOOK;
	if (is_on_loopback(net, to))
		return ON_LOOPBACK;
	return has_ordinary_routes(ctx, socket, it->client, to) ? TRANSLATED : POD_ROUTES;
}

static __always_inline __u32 pick(struct bpf_sock_addr *ctx, void *pages, const struct page_key *key, struct page *first,
				  struct connect *it, bool bound)
{
	__u32 list = *(volatile __u32 *)&first->list;

	it->client = bpf_get_netns_cookie(ctx);
	bool is_pod = it->client != node_cookie;
	__u32 outcome = is_pod ? first->for_pods : first->for_node;
	if (outcome == TRANSLATED)
		outcome = bound ? BOUND : reason_to_pass(ctx, it);
	if (outcome != TRANSLATED)
		return outcome;

	__u32 index = ((__u64)bpf_get_prandom_u32() * first->count) >> 32;
	struct page *page = first;
	if (index >= SLOTS) {
		struct page_key further = { .frontend = it->frontend, .list = list, .page = index / SLOTS };

		page = bpf_map_lookup_elem(pages, &further);
		if (!page)
			return UPDATE_UNDER_WAY;
	}
	struct slot *slot = &page->slots[index % SLOTS];
	it->backend = slot->backend;
	it->watched = first->watched;

	// A hash map reuses a freed element at once. If the frontend still has this list, nothing read was freed.
	first = bpf_map_lookup_elem(pages, key);
	if (!first || first->list != list)
		return UPDATE_UNDER_WAY;
	struct connect *kept = bpf_sk_storage_get(&connects, ctx->sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (!kept)
		return UPDATE_UNDER_WAY;
	*kept = *it;
	if (first->counted)
		__sync_fetch_and_add(&slot->connections, 1);
	return TRANSLATED;
}

// Returns whether `it` now has a backend.
static __always_inline bool translate(struct bpf_sock_addr *ctx, struct connect *it, bool bound)
{
	struct page_key key = { .frontend = it->frontend };
	__u32 zero = 0;

	void *pages = bpf_map_lookup_elem(&current_pages, &zero);
	if (!pages)
		return false;
	struct page *first = bpf_map_lookup_elem(pages, &key);
	if (!first)
		return false;
	__u32 outcome = pick(ctx, pages, &key, first, it, bound);
	bool translated = outcome == TRANSLATED;
	__u64 *count = bpf_map_lookup_elem(&outcomes, &outcome);
	if (count)
		__sync_fetch_and_add(count, 1);
	return translated;
}

#define PEER_V4(ctx) { .address = { 0, 0, V4_MAPPED, ctx->user_ip4 }, .port = ctx->user_port }
#define PEER_V6(ctx) \
	{ .address = { ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3] }, .port = ctx->user_port }

static __always_inline void set_peer_v4(struct bpf_sock_addr *ctx, const struct endpoint *peer)
{
	ctx->user_ip4 = peer->address[3];
	ctx->user_port = peer->port;
}

static __always_inline void set_peer_v6(struct bpf_sock_addr *ctx, const struct endpoint *peer)
{
#pragma unroll
	for (int word = 0; word < 4; word++)
		ctx->user_ip6[word] = peer->address[word];
	ctx->user_port = peer->port;
}

SEC("cgroup/connect4")
int connect4(struct bpf_sock_addr *ctx)
{
	struct connect it = { .frontend = PEER_V4(ctx) };
	struct bpf_sock *socket = ctx->sk;

	if (ctx->protocol == TCP && translate(ctx, &it, socket->bound_dev_if | socket->src_ip4))
		set_peer_v4(ctx, &it.backend);
	return ALLOW;
}

// Also sees IPv4 connects that are made through an IPv6 socket.
SEC("cgroup/connect6")
int connect6(struct bpf_sock_addr *ctx)
{
	struct connect it = { .frontend = PEER_V6(ctx) };
	struct bpf_sock *socket = ctx->sk;
	bool bound = socket->bound_dev_if | socket->src_ip6[0] | socket->src_ip6[1] | socket->src_ip6[3];

	if (ctx->protocol == TCP && translate(ctx, &it, bound))
		set_peer_v6(ctx, &it.backend);
	return ALLOW;
}

// The comparison is for a socket that has since been connected elsewhere.
static __always_inline struct endpoint *dialled(struct bpf_sock_addr *ctx, const struct endpoint *peer)
{
	struct connect *it = bpf_sk_storage_get(&connects, ctx->sk, 0, 0);

	return it && same_endpoint(&it->backend, peer) ? &it->frontend : 0;
}

SEC("cgroup/getpeername4")
int getpeername4(struct bpf_sock_addr *ctx)
{
	struct endpoint peer = PEER_V4(ctx), *frontend = dialled(ctx, &peer);

	if (frontend)
		set_peer_v4(ctx, frontend);
	return ALLOW;
}

SEC("cgroup/getpeername6")
int getpeername6(struct bpf_sock_addr *ctx)
{
	struct endpoint peer = PEER_V6(ctx), *frontend = dialled(ctx, &peer);

	if (frontend)
		set_peer_v6(ctx, frontend);
	return ALLOW;
}

// Reports how each connect to a watched frontend fares: answered, ended unanswered, or sent again.
SEC("sockops")
int watch_connects(struct bpf_sock_ops *ctx)
{
	__u32 op = ctx->op;
	bool starts = op == BPF_SOCK_OPS_TCP_CONNECT_CB;
	bool ends = op == BPF_SOCK_OPS_STATE_CB && ctx->args[0] == BPF_TCP_SYN_SENT;
	bool repeats = op == BPF_SOCK_OPS_RTO_CB && ctx->state == BPF_TCP_SYN_SENT;

	if (!starts && !ends && !repeats)
		return ALLOW;
	struct bpf_sock *socket = ctx->sk;
	struct connect *it = socket ? bpf_sk_storage_get(&connects, socket, 0, 0) : 0;
	if (!it || !it->watched)
		return ALLOW;
	if (starts) {
		bpf_sock_ops_cb_flags_set(ctx, ctx->bpf_sock_ops_cb_flags | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RTO_CB_FLAG);
		return ALLOW;
	}
	it->answered = ends && ctx->args[1] == BPF_TCP_ESTABLISHED;
	bpf_ringbuf_output(&reports, it, sizeof(*it), 0);
	it->watched = repeats;
	return ALLOW;
}
