//! Reads a set's elements from the kernel: all of them, or those with given keys.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use model::Family;
use nfnetlink::{Attributes, Message, Request};
use nix::libc;

use super::kernel::{nfta, request};
use super::sets::{Element, Expiring, Packed, Set, Value};
use super::syntax::Verdict;
use super::{Error, Kernel, TABLE};

/// Each key is answered by a datagram of its own, and this many fit the socket's queue.
const KEYS_PER_REQUEST: usize = 64;
/// One tick of the slowest kernel clock.
const SHORTEST_TIMEOUT_MS: u64 = 10;

/// Gets each element, with its count of packets if it has a counter.
pub trait Visit: FnMut(Element, Option<u64>) {}
impl<F: FnMut(Element, Option<u64>)> Visit for F {}

impl Kernel {
    /// For each datagram the kernel walks the set from its start, so this takes time quadratic in the set's size.
    pub(super) fn dump_set(&mut self, family: Family, set: Set, mut visit: impl Visit) -> Result<(), Error> {
        self.dump(family, TABLE, elements_of(family, set), |message| each_in(message, set, &mut visit))
    }

    /// The same, until `stop` is set. Returns whether it got to the end.
    pub(super) fn dump_set_until(
        mut self,
        stop: &AtomicBool,
        family: Family,
        set: Set,
        mut visit: impl Visit,
    ) -> Result<bool, Error> {
        let each = |message: Message<'_>| {
            each_in(message.attributes(), set, &mut visit);
            if stop.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        Ok(self.socket.dump_until(&elements_of(family, set), each)?.is_some())
    }

    /// Visits those of `keys` that are there, in time linear in their number.
    pub(super) fn look_up(
        &mut self,
        family: Family,
        set: Set,
        mut keys: impl Iterator<Item = Packed>,
        mut visit: impl Visit,
    ) -> Result<(), Error> {
        let (mut asked, head) = (Vec::new(), elements_of(family, set));
        let element = |list: Request, key: &Packed| {
            let key = |it: Request| it.nested(nfta::ELEMENT_KEY, |it| it.attribute(nfta::DATA_VALUE, key.as_bytes()));
            list.nested(nfta::LIST_ELEMENT, key)
        };
        // Keys that are not there come in runs, and each ends its request. So a miss is followed by short ones.
        let mut wanted = KEYS_PER_REQUEST;
        loop {
            asked.extend(keys.by_ref().take(KEYS_PER_REQUEST - asked.len()));
            let (count, mut found) = (asked.len().min(wanted), 0);
            if count == 0 {
                return Ok(());
            }
            let request = head.clone().nested(nfta::ELEMENTS, |list| asked[..count].iter().fold(list, element));
            let result = self.socket.ask_for_several(&request, count, |message| {
                found += 1;
                each_in(message.attributes(), set, &mut visit);
            });
            match result {
                Err(error) if !error.is_not_found() => return Err(error.into()),
                Err(_) => (wanted, _) = (1, asked.drain(..=found)),
                Ok(()) => (wanted, _) = (KEYS_PER_REQUEST, asked.drain(..count)),
            }
        }
    }
}

fn elements_of(family: Family, set: Set) -> Request {
    request(libc::NFT_MSG_GETSETELEM, family, TABLE).text(nfta::SET_NAME, &set.name())
}

fn each_in(message: Attributes<'_>, set: Set, visit: &mut impl Visit) {
    for (_, element) in message.get(nfta::ELEMENTS).unwrap_or_default().iter() {
        let counter = element.get(nfta::ELEMENT_EXPRESSION).and_then(|it| it.get(nfta::EXPRESSION_DATA));
        let packets = counter.and_then(|it| it.get(nfta::COUNTER_PACKETS)?.array()).map(u64::from_be_bytes);
        parse_element(set, element).into_iter().for_each(|element| visit(element, packets));
    }
}

fn parse_element(set: Set, element: Attributes<'_>) -> Option<Element> {
    let packed = |kind| Some(Packed::default().bytes(element.get(kind)?.get(nfta::DATA_VALUE)?.bytes()));
    let verdict = || {
        let verdict = element.get(nfta::ELEMENT_DATA)?.get(nfta::DATA_VERDICT)?;
        let chain = verdict.get(nfta::VERDICT_CHAIN)?.text()?.to_owned();
        let is_jump = verdict.get(nfta::VERDICT_CODE)?.be_u32()? as i32 == libc::NFT_JUMP;
        Some(Value::Verdict(if is_jump { Verdict::Jump(chain) } else { Verdict::Goto(chain) }))
    };
    let time = |kind| element.get(kind).and_then(Attributes::array).map(u64::from_be_bytes);
    // A packet renews an element by its rule's timeout, which may have grown. No time left would mean all of it.
    let expiring = time(nfta::ELEMENT_EXPIRATION).map(|left| left.max(SHORTEST_TIMEOUT_MS)).map(|left| {
        let timeout = time(nfta::ELEMENT_TIMEOUT).unwrap_or(0).max(left);
        Value::Expiring(Box::new(Expiring { data: packed(nfta::ELEMENT_DATA), timeout, left }))
    });
    let value = expiring.or_else(|| packed(nfta::ELEMENT_DATA).map(Value::Data)).or_else(verdict);
    Some(Element { set, key: packed(nfta::ELEMENT_KEY)?, value: value.unwrap_or(Value::None) })
}
