//! Cuts a transaction that is too long for the socket, as it can be in a user namespace, into several.

use nix::libc;

/// Transactions of at most `limit` bytes that do in turn what `whole` does at once.
///
/// A chain's rules stay with the message before them, which empties it. Such a run may be longer than the limit.
pub fn transactions(whole: &[u8], limit: usize) -> Vec<Vec<u8>> {
    let messages = Vec::from_iter(messages(whole));
    let [begin, body @ .., end] = &messages[..] else { return Vec::new() };
    let (mut done, mut open) = (Vec::new(), begin.to_vec());
    for run in body.chunk_by(|_, next| is_rule(next)).map(<[_]>::concat) {
        if open.len() > begin.len() && open.len() + run.len() + end.len() > limit {
            done.push([&std::mem::replace(&mut open, begin.to_vec())[..], end].concat());
        }
        open.extend(run);
    }
    done.push([&open[..], end].concat());
    done
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        bytes.split_off(..length.next_multiple_of(4))
    })
}

fn is_rule(message: &[u8]) -> bool {
    message[4..6] == ((libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWRULE) as u16).to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use super::super::batch::Batch;
    use super::super::sets::{Element, Packed, Set};
    use super::super::syntax::{Chain, Statement};
    use super::*;
    use crate::model::Family;

    #[test]
    fn every_message_is_kept_in_order_and_no_chain_is_cut() {
        let mut batch = Batch::new(Family::V4, "t");
        (0..40).for_each(|it| batch.replace_rules(&Chain::plain(&format!("c{it}"), vec![vec![Statement::Reset]; 7])));
        (0..5000).for_each(|it| batch.add(&Element::member(Set::ClusterIps, Packed::default().slot(it))));
        let whole = batch.finish().bytes;
        let body = |bytes: &[u8]| {
            let all = Vec::from_iter(messages(bytes));
            assert!(!is_rule(all[1]));
            all[1..all.len() - 1].concat()
        };

        let pieces = transactions(&whole, 4000);
        assert!(pieces.len() > 20 && pieces.iter().all(|piece| piece.len() <= 4000));
        assert_eq!(Vec::from_iter(pieces.iter().flat_map(|piece| body(piece))), body(&whole));
        assert_eq!(transactions(&whole, whole.len()), [whole]);
    }
}
