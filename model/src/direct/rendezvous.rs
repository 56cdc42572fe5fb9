//! Ranks nodes for each row by rendezvous hash. Every node and release must come to the same, so it is all whole numbers.

use crate::balance::{apportion, jhash_below};

/// A row goes to one of its best so many, which leaves the search room for as many newcomers.
const CHOICES: usize = 8;
/// How many nodes are asked for a connection, at most.
const SEARCHED: usize = 16;

/// Stands for a node or a backend.
#[derive(Clone, Copy, Debug)]
pub(super) struct Contender([u32; 2]);

impl Contender {
    pub fn named(name: &str) -> Self {
        let word = |bytes: &[u8]| bytes.iter().fold(0, |word, byte| word << 8 | u32::from(*byte));
        let words = Vec::from_iter(name.as_bytes().chunks(4).map(word));
        Self([1, 2].map(|seed| jhash_below(&words, seed, u32::MAX)))
    }

    /// Its place in the row's order, which no weight bears on.
    pub fn rank(self, row: usize) -> (u32, [u32; 2]) {
        (jhash_below(&self.0, row as u32, u32::MAX), self.0)
    }
}

/// The row's best `count` among those with a weight, each with its score. The lowest is the best.
fn best(row: usize, contenders: &[(Contender, u32)], count: usize) -> Vec<(u64, usize)> {
    let score = |(at, (it, weight)): (usize, &(Contender, u32))| {
        Some(((u64::from(it.rank(row).0) << 32).checked_div((*weight).into())?, at))
    };
    let mut scores = Vec::from_iter(contenders.iter().enumerate().filter_map(score));
    if scores.len() > count {
        scores.select_nth_unstable(count);
        scores.truncate(count);
    }
    scores
}

/// For each of `rows`, the position of its contender. Chance alone would be uneven, so each has a quota.
pub(super) fn assign(rows: &[usize], contenders: &[(Contender, u32)]) -> Vec<Option<usize>> {
    let mut winners = vec![None; rows.len()];
    if contenders.iter().all(|it| it.1 == 0) {
        return winners;
    }
    let mut quotas = apportion(rows.len() as u32, &Vec::from_iter(contenders.iter().map(|it| it.1)));
    let of_row = |(place, row): (usize, &usize)| best(*row, contenders, CHOICES).into_iter().map(move |it| (it, place));
    let mut bids = Vec::from_iter(rows.iter().enumerate().flat_map(of_row));
    bids.sort_unstable();
    // The few rows that no exchange finds room for go over a quota, by as little as they can.
    while winners.contains(&None) {
        for &((_, at), place) in &bids {
            if winners[place].is_none() && quotas[at] > 0 {
                (winners[place], quotas[at]) = (Some(at), quotas[at] - 1);
            }
        }
        exchange(&bids, &mut winners, &mut quotas);
        quotas.iter_mut().for_each(|it| *it += 1);
    }
    winners
}

/// Makes room for rows whose choices are all full: one of those hands another row to a contender with quota left.
fn exchange(bids: &[((u64, usize), usize)], winners: &mut [Option<usize>], quotas: &mut [u32]) {
    let homeless = Vec::from_iter(bids.iter().filter(|(_, place)| winners[*place].is_none()));
    for &((_, taker), place) in bids {
        let giver = winners[place].filter(|_| quotas[taker] > 0);
        let is_waiting = |giver, ((_, at), place): &((u64, usize), usize)| *at == giver && winners[*place].is_none();
        if let Some((_, waiting)) = giver.and_then(|giver| homeless.iter().find(|bid| is_waiting(giver, bid))) {
            (winners[*waiting], winners[place], quotas[taker]) = (giver, Some(taker), quotas[taker] - 1);
        }
    }
}

/// The positions of those that may have had the row of late, in the row's order.
pub(super) fn searched(row: usize, contenders: &[(Contender, u32)]) -> Vec<usize> {
    let mut found = Vec::from_iter(best(row, contenders, SEARCHED).into_iter().map(|(_, at)| at));
    found.sort_by_cached_key(|at| contenders[*at].0.rank(row));
    found
}
