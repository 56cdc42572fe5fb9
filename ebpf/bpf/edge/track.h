// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Follows a flow's state, by which the agent expires it, and ends flows.
#pragma once

#include "maps.h"
#include "packet.h"

// How far a sequence number may lie from the expected one. It keeps a blind sender from changing a flow's state.
#define WINDOW (1 << 24)
#define NEAR (1 << 12)
// As in conntrack, a UDP exchange that lasts this long is a stream.
#define UDP_STREAM_AGE (2 * SECOND)
// With no agent to expire flows, a new connection may replace one that has been idle for this long.
#define ABANDONED (120 * SECOND)

// A leg from a backend has none once the client has used its port again.
static __always_inline struct leg *partner_of(const struct leg *leg, const struct tuple *key)
{
	struct tuple answer;

	reverse(&answer, &leg->to);
	struct leg *it = bpf_map_lookup_elem(&flows, &answer);
	if (!it || it->born != leg->born || it->to.destination_port != key->source_port)
		return 0;
	return same_address(it->to.destination, key->source) ? it : 0;
}

static __always_inline void add_state(struct leg *leg, struct leg *partner, __u32 state)
{
	if (state & ~leg->state) {
		__sync_fetch_and_or(&leg->state, state);
		__sync_fetch_and_or(&partner->state, state);
	}
}

// Of the agent and a packet that both mean to end a flow, only one may, or the other would end its successor.
static __always_inline bool claim(struct leg *leg, __u32 state)
{
	return !(state & RETIRED) && __sync_val_compare_and_swap(&leg->state, state, state | RETIRED) == state;
}

static __always_inline void delete_flow(const struct leg *leg, const struct tuple *key, struct leg *partner)
{
	struct tuple own = *key, answer;

	reverse(&answer, &leg->to);
	// Unmarked, the other leg could give way to a successor, which would then go in its place.
	if (partner) {
		__sync_fetch_and_or(&partner->state, RETIRED);
		bpf_map_delete_elem(&flows, &answer);
	}
	bpf_map_delete_elem(&flows, &own);
}

static __always_inline bool changes_tcp_state(const struct leg *leg, __u8 flags)
{
	return (leg->state & (ESTABLISHED | RESET)) != ESTABLISHED || flags & (SYN | FIN | RST);
}

CHECKED_ALONE int track_tcp(struct leg *leg, const struct packet *it)
{
	struct leg *partner = leg && it ? partner_of(leg, &it->tuple) : 0;

	if (!partner)
		return 0;
	__u32 sequence = bpf_ntohl(it->transport.sequence), state = 0;
	__u8 flags = it->transport.flags;
	bool is_plausible = !(leg->state & ESTABLISHED) || sequence - bpf_ntohl(partner->acknowledged) + WINDOW < 2 * WINDOW;
	__u32 own_reset = leg->side == FROM_CLIENT ? CLIENT_RESET : BACKEND_RESET;

	if (flags & RST) {
		state = is_plausible ? RESET | own_reset : 0;
		if (leg->state & ESTABLISHED && sequence - bpf_ntohl(partner->acknowledged) + 1 < NEAR)
			state |= SURE_RESET;
	} else if (flags & SYN) {
		if (leg->side == FROM_BACKEND && !(leg->state & ESTABLISHED)) {
			leg->awaited = sequence;
			state = ANSWERED;
		}
	} else {
		if (flags & ACK && leg->side == FROM_CLIENT && leg->state & ANSWERED &&
		    bpf_ntohl(it->transport.acknowledged) - partner->awaited < WINDOW)
			state = ESTABLISHED;
		if (flags & FIN && is_plausible) {
			__u32 headers = it->transport_at - it->network_at + (it->transport.words >> 4) * 4;

			state |= leg->side == FROM_CLIENT ? CLIENT_FIN : BACKEND_FIN;
			if ((state | leg->state) & ESTABLISHED)
				leg->awaited = sequence + it->length - headers + 1;
		}
		// The side that seemed to reset carries on, so the reset was not its own.
		if (is_plausible && (leg->state & (CLIENT_RESET | BACKEND_RESET)) == own_reset) {
			__sync_fetch_and_and(&leg->state, ~(RESET | SURE_RESET | own_reset));
			__sync_fetch_and_and(&partner->state, ~(RESET | SURE_RESET | own_reset));
		}
	}
	add_state(leg, partner, state);
	return 0;
}

// Runs with each route lookup. Returns whether the flow goes on.
CHECKED_ALONE int track_udp(struct leg *leg, const struct tuple *key, __u64 now)
{
	if (!leg || !key)
		return false;
	struct leg *partner = partner_of(leg, key);
	if (!keeps_udp_flows(now)) {
		if (claim(leg, leg->state))
			delete_flow(leg, key, partner);
		return false;
	}
	if (partner && (leg->side == FROM_BACKEND || leg->state & ANSWERED))
		add_state(leg, partner, now > leg->born + UDP_STREAM_AGE ? ANSWERED | ESTABLISHED : ANSWERED);
	return true;
}

enum reopening { SAME_CONNECTION, NEW_CONNECTION, BEING_RETIRED };

// Judges a SYN that meets a flow, and makes way if it belongs to another connection.
CHECKED_ALONE int reopen(struct leg *leg, const struct packet *it, __u64 now)
{
	if (!leg || !it)
		return SAME_CONNECTION;
	__u32 state = leg->state;
	bool is_closed = state & RESET || (state & CLIENT_FIN && state & BACKEND_FIN);
	bool is_unattended = !takes_new_flows(it->tuple.ipv6, now), is_new, keeps_port = false;

	if (leg->side == FROM_CLIENT) {
		// On a live connection it goes to the backend, whose challenge draws a reset from a client that has started over.
		bool is_other = !(state & ESTABLISHED) && bpf_ntohl(it->transport.sequence) != leg->client_sequence;

		is_new = opens_connection(it) &&
			 (is_closed || is_other || (is_unattended && (!(state & ANSWERED) || now > leg->seen + ABANDONED)));
		// After an orderly close the backend is in TIME_WAIT, so its leg stays and keeps the port out of use.
		keeps_port = is_closed && !(state & RESET);
	} else {
		// The backend answers someone else, such as the masquerade of the proxy that came after this one.
		is_new = (is_closed || is_unattended) && bpf_ntohl(it->transport.acknowledged) - leg->client_sequence > 0xffff;
	}
	if (!is_new)
		return SAME_CONNECTION;
	struct leg *partner = partner_of(leg, &it->tuple);
	if (!claim(leg, state))
		return BEING_RETIRED;
	delete_flow(leg, &it->tuple, keeps_port ? 0 : partner);
	return NEW_CONNECTION;
}

static __always_inline bool retire(const struct retirement *it)
{
	struct leg *leg = bpf_map_lookup_elem(&flows, &it->key);

	if (!leg || leg->born != it->born || leg->seen > it->idle_since)
		return false;
	struct leg *partner = partner_of(leg, &it->key);
	if (partner && (leg->side != FROM_CLIENT || partner->seen > it->idle_since))
		return false;
	if (!claim(leg, it->state))
		return false;
	delete_flow(leg, &it->key, partner);
	return true;
}
