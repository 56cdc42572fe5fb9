//! Cuts a transaction that is too long for the socket, as it can be in a user namespace, into several.

use std::borrow::Cow;

use nix::libc;

use super::batch::Part;

/// Transactions of at most `limit` bytes that do in turn what `whole` does at once.
///
/// A chain's rules stay together, and with the message that empties it, unless that alone is too long.
pub fn transactions(whole: &[u8], parts: &[Part], limit: usize) -> Vec<Vec<u8>> {
    let messages = Vec::from_iter(messages(whole));
    let [begin, body @ .., end] = &messages[..] else { return Vec::new() };
    let room = limit.saturating_sub(begin.len() + end.len());
    let chain = |message: &[u8]| match parts.get(sequence(message)) {
        Some(Part::Chain(name)) => Some(name),
        _ => None,
    };
    let belong_together = |before: &&[u8], next: &&[u8]| {
        is(next, libc::NFT_MSG_NEWRULE) && (is(before, libc::NFT_MSG_DELRULE) || chain(before) == chain(next))
    };
    let mut bodies = vec![Vec::new()];
    for run in body.chunk_by(belong_together) {
        let is_too_long = run.iter().map(|message| message.len()).sum::<usize>() > room;
        for unit in run.chunks(if is_too_long { 1 } else { run.len() }).map(<[_]>::concat) {
            match bodies.last_mut().filter(|open| open.is_empty() || open.len() + unit.len() <= room) {
                Some(open) => open.extend(unit),
                None => bodies.push(unit),
            }
        }
    }
    bodies.iter().map(|body| [begin, &body[..], end].concat()).collect()
}

/// Trials of at most `limit` bytes. None leaves anything behind, so each has all but the elements, and some of those.
pub fn trials<'a>(whole: &'a [u8], parts: &[Part], limit: usize) -> Vec<Cow<'a, [u8]>> {
    let is_element = |message: &&[u8]| matches!(parts.get(sequence(message)), Some(Part::Elements(..)));
    let head = Vec::from_iter(messages(whole).take_while(|it| !is_element(it))).concat();
    if whole.len() <= limit || head.len() > limit / 8 * 7 {
        return vec![whole.into()];
    }
    let mut trials = vec![head.clone()];
    for element in messages(whole).filter(is_element) {
        match trials.last_mut().filter(|open| open.len() + element.len() <= limit) {
            Some(open) => open.extend(element),
            None => trials.push([&head, element].concat()),
        }
    }
    trials.into_iter().map(Cow::from).collect()
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        bytes.split_off(..length.next_multiple_of(4))
    })
}

fn is(message: &[u8], command: i32) -> bool {
    message[4..6] == ((libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16).to_ne_bytes()
}

fn sequence(message: &[u8]) -> usize {
    u32::from_ne_bytes([message[8], message[9], message[10], message[11]]) as usize
}

#[cfg(test)]
mod tests {
    use super::super::batch::Batch;
    use super::super::sets::{Element, Packed, Set};
    use super::super::syntax::{Chain, Statement};
    use super::*;
    use model::Family;

    fn chain(number: usize, rules: usize) -> Chain {
        Chain::plain(&format!("c{number}"), vec![vec![Statement::Reset]; rules])
    }

    /// The pieces, which must be short and lose nothing.
    fn cut(fill: impl FnOnce(&mut Batch)) -> Vec<Vec<u8>> {
        let mut batch = Batch::new(Family::V4, "t");
        fill(&mut batch);
        let whole = batch.finish();
        let body = |bytes: &[u8]| {
            let all = Vec::from_iter(messages(bytes));
            all[1..all.len() - 1].concat()
        };
        let pieces = transactions(&whole.bytes, &whole.parts, 4000);
        assert!(pieces.len() > 3 && pieces.iter().all(|piece| piece.len() <= 4000));
        assert_eq!(Vec::from_iter(pieces.iter().flat_map(|piece| body(piece))), body(&whole.bytes));
        pieces
    }

    #[test]
    fn a_chain_that_is_rewritten_is_never_seen_half_done() {
        for piece in cut(|batch| (0..40).for_each(|it| batch.replace_rules(&chain(it, 7)))) {
            assert_eq!((messages(&piece).count() - 2) % 8, 0);
        }
    }

    #[test]
    fn each_trial_has_the_declarations_and_each_element_has_a_trial() {
        let mut batch = Batch::new(Family::V4, "t");
        batch.is_itemised = true;
        batch.add_chain(&chain(0, 3));
        (0..500).for_each(|it| batch.add(&Element::member(Set::ClusterIps, Packed::default().slot(it))));
        let whole = batch.finish_for_trial();
        let (all, trials) = (Vec::from_iter(messages(&whole.bytes)), trials(&whole.bytes, &whole.parts, 4000));
        assert!(trials.iter().all(|trial| trial.len() <= 4000 && messages(trial).take(5).eq(all[..5].to_vec())));
        assert_eq!(Vec::from_iter(trials.iter().flat_map(|trial| messages(trial).skip(5))), all[5..]);
    }

    #[test]
    fn new_chains_long_chains_and_elements_fit() {
        cut(|batch| (0..40).for_each(|it| batch.add_chain(&chain(it, 7))));
        cut(|batch| batch.replace_rules(&chain(0, 500)));
        cut(|batch| (0..5000).for_each(|it| batch.add(&Element::member(Set::ClusterIps, Packed::default().slot(it)))));
    }
}
