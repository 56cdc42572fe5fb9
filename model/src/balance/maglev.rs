//! Fills a hash table with backends. The result follows from their addresses alone, so every node has the same.
//!
//! As in Maglev, each backend has its own order of rows, and they take turns. A turn here is one try, whether or not
//! the row is free. So a backend that comes or goes does not shift the others' turns, and fewer rows change hands.

use super::hash::Key;
use super::weights::Member;
use crate::pool::EMPTY;

/// A sparse table has at least this many rows, so that its size holds from one backend to eight.
const MIN_SPARSE_ROWS: u32 = 16;

/// For each row, the index of its member. The members are sorted, and their quotas add up to at most `rows`.
pub(super) fn fill(members: &[Member], quotas: &[u32], rows: u32) -> Vec<u32> {
    let mut table = vec![EMPTY; rows as usize];
    let mut wanting = Vec::from_iter((0..).zip(keys(members)).zip(quotas.iter().copied()).filter(|it| it.1 > 0));
    let mut turn = 0;
    while !wanting.is_empty() {
        wanting.retain_mut(|((index, key), left)| {
            let row = &mut table[key.below(rows, turn) as usize];
            if *row == EMPTY {
                (*row, *left) = (*index, *left - 1);
            }
            *left > 0
        });
        turn += 1;
    }
    table
}

/// One row for each member, after a first slot for the clients that find none.
pub(super) fn fill_sparse(members: &[Member]) -> Vec<u32> {
    let rows = (2 * members.len() as u32).next_power_of_two().max(MIN_SPARSE_ROWS);
    let mut table = fill(members, &vec![1; members.len()], rows);
    table.insert(0, table.iter().copied().find(|it| *it != EMPTY).unwrap_or(EMPTY));
    table
}

/// The port is left out, so that a pod has the same rows on each of a Service's ports.
fn keys(members: &[Member]) -> impl Iterator<Item = Key> {
    let on_one_address = members.chunk_by(|left, right| left.backend.ip() == right.backend.ip());
    on_one_address
        .flat_map(|same| (0u32..).zip(same).map(|(nth, it)| Key::new(it.backend.ip(), Some(nth.to_le_bytes()))))
}
