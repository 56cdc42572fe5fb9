//! From shares and slow start to each backend's number of slots.

use std::net::SocketAddr;

use crate::annotations::{Group, Shares};

/// How far a group's share of the slots may be from its percentage, and a backend's from its own as a part of that.
const GROUP_ERROR: f64 = 0.002;
const MEMBER_ERROR: f64 = 0.05;

/// A backend in a list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub backend: SocketAddr,
    pub group: Group,
    /// In tenths of its full weight.
    pub warmth: u8,
}

pub(crate) type ByGroup<T> = [T; Shares::MAX_GROUPS + 1];

/// Each group's percentage in a list that has these groups. What an absent group would get goes to the unmatched pods.
///
/// They add up to less than 100 if there are none of those, and to 0 if the list has only groups that are to get nothing.
pub(crate) fn percents(shares: &Shares, present: impl Iterator<Item = Group>) -> ByGroup<u32> {
    let (mut percents, mut has_others) = (ByGroup::default(), false);
    for group in present.map(usize::from) {
        match shares.0.get(group) {
            Some(share) => percents[group] = share.percent.into(),
            None => has_others = true,
        }
    }
    if has_others {
        percents[shares.0.len()] = 100 - percents.iter().sum::<u32>();
    }
    percents
}

pub(super) struct Weights<'a> {
    members: &'a [Member],
    percents: ByGroup<u32>,
}

impl<'a> Weights<'a> {
    pub fn new(members: &'a mut [Member], shares: &Shares, parts: Option<ByGroup<u32>>) -> Self {
        let mut percents = parts.unwrap_or_else(|| percents(shares, members.iter().map(|it| it.group)));
        // Rather than refuse everybody, they serve as one group.
        if percents == ByGroup::default() {
            members.iter_mut().for_each(|it| it.group = 0);
            percents[0] = 100;
        }
        Self { members, percents }
    }

    pub fn members(&self) -> &'a [Member] {
        self.members
    }

    pub fn has_one_group(&self) -> bool {
        self.members.iter().all(|it| it.group == self.members[0].group)
    }

    /// What part of the new connections each member is to get.
    fn fractions(&self) -> Vec<f64> {
        let (warmth, total) = (self.by_group(|at| self.members[at].warmth.into()), self.percents.iter().sum::<u32>());
        let fraction = |it: &Member| {
            let group = usize::from(it.group);
            f64::from(self.percents[group]) / f64::from(total) * f64::from(it.warmth) / warmth[group]
        };
        self.members.iter().map(fraction).collect()
    }

    /// The fewest slots that give each member its fraction closely enough, and at most `limit`.
    pub fn fewest_slots(&self, limit: u32) -> Vec<u32> {
        let fractions = self.fractions();
        let least = fractions.iter().copied().fold(1.0, f64::min);
        for of_least in (1..).map(f64::from).take_while(|it| it / least <= f64::from(limit)) {
            let slots = Vec::from_iter(fractions.iter().map(|it| (it / least * of_least).round() as u32));
            let total = slots.iter().sum::<u32>();
            let is_close = |(slots, wanted): (&u32, &f64)| {
                (f64::from(*slots) / f64::from(total) - wanted).abs() <= MEMBER_ERROR * wanted
            };
            if total <= limit && self.group_error(&slots) <= GROUP_ERROR && slots.iter().zip(&fractions).all(is_close) {
                return slots;
            }
        }
        self.quotas(limit)
    }

    /// Exactly `total` slots. It computes in whole numbers, as every node and release must come to the same.
    pub fn quotas(&self, total: u32) -> Vec<u32> {
        let mut quotas = vec![0; self.members.len()];
        for (group, slots) in (0..).zip(apportion(total, &self.percents)).filter(|(_, slots)| *slots > 0) {
            let warmth = |it: &Member| if it.group == group { it.warmth.into() } else { 0 };
            let of_group = apportion(slots, &Vec::from_iter(self.members.iter().map(warmth)));
            quotas.iter_mut().zip(of_group).for_each(|(quota, more)| *quota += more);
        }
        quotas
    }

    /// The most by which a group's part of these slots misses its percentage.
    pub fn group_error(&self, slots: &[u32]) -> f64 {
        let (got, percent) = (self.by_group(|at| slots[at].into()), f64::from(self.percents.iter().sum::<u32>()));
        let total = got.iter().sum::<f64>();
        got.iter()
            .zip(self.percents)
            .map(|(got, wanted)| (got / total - f64::from(wanted) / percent).abs())
            .fold(0.0, f64::max)
    }

    fn by_group(&self, of_member: impl Fn(usize) -> f64) -> ByGroup<f64> {
        let mut sums = ByGroup::default();
        self.members.iter().enumerate().for_each(|(at, it)| sums[usize::from(it.group)] += of_member(at));
        sums
    }
}

/// Divides `total` by weight. What rounding leaves over goes first to those who have nothing, and then by remainder.
pub(crate) fn apportion(total: u32, weights: &[u32]) -> Vec<u32> {
    let sum = weights.iter().copied().map(u64::from).sum::<u64>();
    let exact = |at: usize| u64::from(weights[at]) * u64::from(total);
    let mut parts = Vec::from_iter((0..weights.len()).map(|at| (exact(at) / sum) as u32));
    let mut order = Vec::from_iter((0..weights.len()).filter(|at| weights[*at] > 0));
    order.sort_by_key(|at| (parts[*at] > 0, std::cmp::Reverse(exact(*at) % sum)));
    let left_over = total - parts.iter().sum::<u32>();
    order.into_iter().take(left_over as usize).for_each(|at| parts[at] += 1);
    parts
}
