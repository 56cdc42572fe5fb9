// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Gives a closed connection's source port to a new one, before the backend's TIME_WAIT is over.
//
// A backend takes a SYN for a connection in TIME_WAIT if that is ahead of it (RFC 1122 and RFC 6191). Clients begin at
// random numbers, so about one closed port in four suits any given SYN.
#pragma once

#include "track.h"

// For what is still on its way, and for a last ACK that is lost between here and the backend.
#define QUIET (250 * MILLISECOND)
// For a timestamp's rounding, and for a SYN that was slower than the connection's last packet.
#define TIMESTAMP_SLACK 100
#define MAX_OPTIONS 12

enum tcp_option { END_OF_OPTIONS = 0, NO_OPERATION = 1, TIMESTAMPS = 8 };
// In place of a timestamp, which is kept as an odd number. An earlier release left zero.
enum { UNKNOWN_TIMESTAMP = 0, NO_TIMESTAMP = 2 };

CHECKED_ALONE __u32 timestamp_of(struct __sk_buff *skb, const struct packet *it)
{
	if (!it || !is_tcp(&it->tuple))
		return UNKNOWN_TIMESTAMP;
	__u32 at = it->transport_at + 20, end = it->transport_at + (it->transport.words >> 4) * 4;

	for (int count = 0; count < MAX_OPTIONS; count++) {
		__u8 option[6];

		if (at + 10 > end)
			return NO_TIMESTAMP;
		if (bpf_skb_load_bytes(skb, at, option, sizeof(option)))
			break;
		if (option[0] == END_OF_OPTIONS)
			return NO_TIMESTAMP;
		if (option[0] == TIMESTAMPS)
			return (__u32)option[2] << 24 | option[3] << 16 | option[4] << 8 | option[5] | 1;
		at += option[0] == NO_OPERATION ? 1 : option[1];
	}
	return UNKNOWN_TIMESTAMP;
}

static __always_inline bool is_ahead(const struct leg *next, const struct leg *old, __u64 last_seen)
{
	if (next->client_timestamp == UNKNOWN_TIMESTAMP || old->client_timestamp == UNKNOWN_TIMESTAMP ||
	    (__s32)(next->client_sequence - bpf_ntohl(old->acknowledged)) <= 1)
		return false;
	if (next->client_timestamp == NO_TIMESTAMP || old->client_timestamp == NO_TIMESTAMP)
		return true;
	// A timestamp counts milliseconds at most.
	__u32 last = old->client_timestamp + (last_seen - old->born) / MILLISECOND + TIMESTAMP_SLACK;
	return (__s32)(next->client_timestamp - last) > 0;
}

// `old` is the leg from the backend under `key`, and `next` would take its place. Returns whether it has made way.
CHECKED_ALONE int give_way(struct leg *old, const struct tuple *key, const struct leg *next)
{
	if (!old || !key || !next || old->side != FROM_BACKEND)
		return false;
	__u32 state = old->state;
	bool has_fins = state & CLIENT_FIN && state & BACKEND_FIN;

	if (!(has_fins || state & SURE_RESET) || !(state & ESTABLISHED) || state & RETIRED ||
	    next->born < old->seen + QUIET || !is_ahead(next, old, old->seen))
		return false;
	struct leg *partner = partner_of(old, key);
	if (!partner || next->born < partner->seen + QUIET || !is_ahead(next, old, partner->seen))
		return false;
	// Until both FINs are acknowledged, something may still have to be sent again.
	if (!(state & SURE_RESET) &&
	    (bpf_ntohl(old->acknowledged) != partner->awaited || bpf_ntohl(partner->acknowledged) != old->awaited))
		return false;
	// The agent and a client claim the one leg, and a backend the other.
	if (!claim(partner, state))
		return false;
	if (!claim(old, state)) {
		__sync_fetch_and_and(&partner->state, ~RETIRED);
		return false;
	}
	delete_flow(old, key, partner);
	return true;
}
