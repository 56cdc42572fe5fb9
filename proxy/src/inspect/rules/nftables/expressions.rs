//! Turns an nftables rule, which is a program on registers, into tests and actions.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use nfnetlink::Attributes;
use nix::libc;

use super::super::{Action, End, Field, Label, Rule, Term, Test, first_bytes, from_left};
use super::{number, text};

const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_SOURCE: u32 = 1;
const FIB_OF_DESTINATION: u32 = 2;
const FIB_BY_INTERFACE: u32 = 8;
/// A larger set is taken as unknown, as every packet would have to be compared with all of it.
pub const MAX_ELEMENTS: usize = 4096;

#[derive(Clone)]
pub struct Set {
    pub key_len: usize,
    pub has_intervals: bool,
    pub elements: Vec<Element>,
}

#[derive(Clone)]
pub struct Element {
    /// `None` stands for every other key.
    key: Option<u128>,
    ends_an_interval: bool,
    verdict: Option<Action>,
}

impl Element {
    pub fn read(element: Attributes<'_>) -> Self {
        let [key, data, flags] = [1, 2, 3];
        Self {
            key: value(element, key).map(from_left),
            ends_an_interval: number(element, flags).unwrap_or(0) & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0,
            verdict: element.get(data).and_then(verdict),
        }
    }
}

impl Set {
    fn ranges(mut self) -> Vec<(RangeInclusive<u128>, Option<Action>)> {
        self.elements.sort_by_key(|it| (it.key.is_none(), it.key, !it.ends_an_interval));
        let starts = self.elements.iter().enumerate().filter(|(_, element)| !element.ends_an_interval);
        let range = |at: usize, key: Option<u128>| match (key, self.elements.get(at + 1).and_then(|next| next.key)) {
            (None, _) => 0..=u128::MAX,
            (Some(key), next) if self.has_intervals => key..=next.map_or(u128::MAX, |next| next.saturating_sub(1)),
            (Some(key), _) => key..=key,
        };
        starts.map(|(at, element)| (range(at, element.key), element.verdict.clone())).collect()
    }
}

type LookUp<'a> = &'a mut dyn FnMut(&str) -> Option<Set>;

#[derive(Default)]
struct Reader {
    /// What each holds, and its length.
    registers: HashMap<u32, (Term, usize)>,
    tests: Vec<Test>,
    label: Label,
    rules: Vec<Rule>,
}

/// One rule for each action, with the tests that come before it.
pub fn rules(expressions: Attributes<'_>, label: Label, look_up: LookUp<'_>) -> Vec<Rule> {
    let mut reader = Reader { label, ..Reader::default() };
    for (_, expression) in expressions.iter() {
        if reader.read(text(expression, 1), expression.get(2).unwrap_or_default(), look_up).is_none() {
            // It may have tested anything, and written to any register.
            reader.registers.clear();
            reader.tests.push(Test::Unknown);
        }
    }
    reader.rules
}

impl Reader {
    /// `None` if the expression is not understood.
    fn read(&mut self, name: &str, data: Attributes<'_>, look_up: LookUp<'_>) -> Option<()> {
        match name {
            "counter" | "log" | "notrack" => {}
            "meta" if data.get(1).is_none() => self.store_meta(data),
            "ct" if data.get(1).is_none() => {}
            "meta" | "ct" | "payload" | "fib" => {
                let (field, len) = loaded(name, data)?;
                self.registers.insert(number(data, 1)?, (Term { field, mask: first_bytes(len), xor: 0 }, len));
            }
            "immediate" => match value(data, 2) {
                Some(bytes) => {
                    let constant = Term { field: Field::Other, mask: 0, xor: from_left(bytes) };
                    self.registers.insert(number(data, 1)?, (constant, bytes.len()));
                }
                None => self.act(data.get(2).and_then(verdict)),
            },
            "bitwise" => {
                let [source, target, mask, xor] = [1, 2, 4, 5];
                let (term, len) = self.held(data, source)?;
                let (mask, xor) = (from_left(value(data, mask)?), from_left(value(data, xor)?));
                let term = Term { mask: term.mask & mask, xor: (term.xor & mask) ^ xor, ..term };
                self.registers.insert(number(data, target)?, (term, len));
            }
            "cmp" => self.compare(data)?,
            "range" => {
                let [source, operator, first, last] = [1, 2, 3, 4];
                let ranges = vec![from_left(value(data, first)?)..=from_left(value(data, last)?)];
                let negated = number(data, operator)? == libc::NFT_RANGE_NEQ as u32;
                self.tests.push(Test::Within { term: self.held(data, source)?.0, ranges, negated });
            }
            "lookup" => self.look_up(data, look_up(text(data, 1))?)?,
            "reject" => self.act(Some(Action::End(End::Refused))),
            "queue" | "masq" => self.act(Some(Action::End(End::Accepted))),
            "redir" | "nat" => self.act(Some(Action::End(End::Translated))),
            "target" => self.act(Action::of_target(text(data, 1))),
            "match" if text(data, 1) == "comment" => {}
            _ => return None,
        }
        Some(())
    }

    fn held(&self, data: Attributes<'_>, attribute: u16) -> Option<(Term, usize)> {
        self.registers.get(&number(data, attribute)?).copied()
    }

    fn act(&mut self, action: Option<Action>) {
        self.rules.extend(action.map(|action| Rule { tests: self.tests.clone(), action, label: self.label.clone() }));
    }

    fn store_meta(&mut self, data: Attributes<'_>) {
        let [key, source] = [2, 3];
        let number_in = |bits: u128| u32::from_ne_bytes(((bits >> 96) as u32).to_be_bytes());
        let (sets, kept) = self.held(data, source).map_or((0, 0), |(term, _)| {
            (number_in(term.xor), if term.field == Field::Mark { number_in(term.mask) } else { 0 })
        });
        let is_mark = number(data, key) == Some(libc::NFT_META_MARK as u32);
        self.act(is_mark.then_some(Action::Mark { sets, clears: !(sets | kept) }));
    }

    fn compare(&mut self, data: Attributes<'_>) -> Option<()> {
        let [source, operator, other] = [1, 2, 3];
        let (term, bytes) = (self.held(data, source)?.0, value(data, other)?);
        let (compared, other) = (first_bytes(bytes.len()), from_left(bytes));
        let (range, negated) = match number(data, operator)? as i32 {
            libc::NFT_CMP_EQ => (other..=other, false),
            libc::NFT_CMP_NEQ => (other..=other, true),
            libc::NFT_CMP_LTE => (0..=other, false),
            libc::NFT_CMP_GT => (0..=other, true),
            libc::NFT_CMP_GTE => (other..=u128::MAX, false),
            _ => (other..=u128::MAX, true),
        };
        let term = Term { mask: term.mask & compared, xor: term.xor & compared, ..term };
        self.tests.push(Test::Within { term, ranges: vec![range], negated });
        Some(())
    }

    fn look_up(&mut self, data: Attributes<'_>, set: Set) -> Option<()> {
        let [source, target, flags] = [2, 3, 5];
        // A key of several fields is longer than what its first register holds.
        let term = self.held(data, source).filter(|it| it.1 == set.key_len && set.elements.len() <= MAX_ELEMENTS);
        let negated = number(data, flags).unwrap_or(0) & libc::NFT_LOOKUP_F_INV as u32 != 0;
        let test = |ranges| term.map_or(Test::Unknown, |(term, _)| Test::Within { term, ranges, negated });
        if number(data, target) == Some(libc::NFT_REG_VERDICT as u32) {
            for (range, verdict) in set.ranges() {
                self.tests.push(test(vec![range]));
                self.act(verdict);
                self.tests.pop();
            }
        } else {
            self.tests.push(test(set.ranges().into_iter().map(|(range, _)| range).collect()));
            number(data, target).and_then(|target| self.registers.remove(&target));
        }
        Some(())
    }
}

/// The field that an expression loads, and its length.
fn loaded(name: &str, data: Attributes<'_>) -> Option<(Field, usize)> {
    let (key, third) = (number(data, 2)? as i32, number(data, 3));
    Some(match (name, key) {
        ("meta", libc::NFT_META_NFPROTO) => (Field::Family, 1),
        ("meta", libc::NFT_META_L4PROTO) => (Field::Protocol, 1),
        ("meta", libc::NFT_META_MARK) => (Field::Mark, 4),
        ("meta", libc::NFT_META_IIF) => (Field::InIndex, 4),
        ("meta", libc::NFT_META_OIF) => (Field::OutIndex, 4),
        ("meta", libc::NFT_META_IIFNAME) => (Field::InName, 16),
        ("meta", libc::NFT_META_OIFNAME) => (Field::OutName, 16),
        ("ct", libc::NFT_CT_STATE) => (Field::State, 4),
        ("ct", libc::NFT_CT_STATUS) => (Field::Status, 4),
        ("payload", base) => match (base, third?, number(data, 4)? as usize) {
            (libc::NFT_PAYLOAD_NETWORK_HEADER, offset, len @ ..=16) => (Field::Header(offset), len),
            (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2) => (Field::Port, 2),
            (.., len) => (Field::Other, len),
        },
        ("fib", result) => match (result as u32 == FIB_ADDRESS_TYPE, third?) {
            (true, FIB_OF_SOURCE) => (Field::SourceType, 4),
            (true, FIB_OF_DESTINATION) => (Field::DestinationType, 4),
            (false, flags) if flags & FIB_OF_SOURCE != 0 && flags & FIB_BY_INTERFACE != 0 => (Field::SameWayBack, 4),
            (false, flags) if flags & FIB_OF_SOURCE != 0 => (Field::WayBack, 4),
            _ => (Field::Other, 16),
        },
        _ => (Field::Other, 16),
    })
}

fn value(data: Attributes<'_>, attribute: u16) -> Option<&[u8]> {
    Some(data.get(attribute)?.get(DATA_VALUE)?.bytes())
}

fn verdict(data: Attributes<'_>) -> Option<Action> {
    let verdict = data.get(DATA_VERDICT)?;
    Some(match number(verdict, 1)? as i32 {
        libc::NF_ACCEPT => Action::End(End::Accepted),
        libc::NF_DROP => Action::End(End::Refused),
        libc::NFT_RETURN => Action::End(End::Returned),
        libc::NFT_JUMP => Action::jump(text(verdict, 2)),
        libc::NFT_GOTO => Action::Goto(text(verdict, 2).into()),
        _ => return None,
    })
}
