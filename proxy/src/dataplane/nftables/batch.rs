//! One atomic transaction on one table.

use std::collections::BTreeMap;

use nftnl::nftnl_sys::*;
use nix::libc;

use super::expressions::{compile, nfproto, verdict_parts};
use super::ffi::Attribute::{Bytes, Register, Text, U32, U64};
use super::ffi::{self, Encoder, Header, Payload};
use super::set_types::{Declaration, len_of, user_data};
use super::sets::{AFFINITY_CAPACITY, Element, Set, Value, Values};
use super::syntax::Chain;
use crate::model::Family;

/// The user data of each rule. `nft` skips a record of this type and never writes one, so an edited rule lacks it.
pub const SIGNATURE: [u8; 4] = [0xf1, 2, b'F', b'L'];

const TABLE_OWNER: u32 = 2;

/// The order in which messages are sent, whatever the order of the calls.
#[derive(Clone, Copy)]
enum Stage {
    Declarations,
    Rules,
    /// Before additions, so that a key can change its value or its owner.
    ElementDeletions,
    ElementAdditions,
    ChainDeletions,
}

/// What a message does, to name it if the kernel refuses it.
#[derive(Clone, Debug)]
pub enum Part {
    Chain(String),
    /// With the element, if the message has only one.
    Elements(Set, Option<Box<Element>>),
    Other(String),
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Chain(name) => write!(f, "chain {name}"),
            Self::Elements(set, _) => write!(f, "elements of {}", set.name()),
            Self::Other(what) => f.write_str(what),
        }
    }
}

/// The datagram to send, and what each of its messages does.
pub struct Encoded {
    pub family: Family,
    pub bytes: Vec<u8>,
    pub parts: Vec<Part>,
}

pub struct Batch {
    /// Whether elements get counters where `Set::counts` says so.
    pub counts: bool,
    /// Whether each element goes in a message of its own, so that a refusal names it.
    pub is_itemised: bool,
    pub family: Family,
    table: &'static str,
    encoder: Encoder,
    stages: [Vec<u8>; 5],
    /// Elements that wait for enough others to fill a message, by set and by whether they are additions.
    waiting: BTreeMap<(Set, bool), ffi::Set>,
    /// By sequence number.
    parts: Vec<Part>,
}

impl Batch {
    pub fn new(family: Family, table: &'static str) -> Self {
        let parts = vec![Part::Other("the transaction".into())];
        Self {
            family,
            table,
            encoder: Encoder::new(),
            stages: Default::default(),
            waiting: BTreeMap::new(),
            parts,
            counts: false,
            is_itemised: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.len() == 1 && self.waiting.is_empty()
    }

    pub fn add_table(&mut self) {
        self.table_message(libc::NFT_MSG_NEWTABLE, 0, "adding the table");
    }

    /// Adds a table that no other program can change, and that goes when the socket which commits it is closed.
    pub fn add_owned_table(&mut self) {
        self.table_message(libc::NFT_MSG_NEWTABLE, TABLE_OWNER, "adding the table");
    }

    /// Empties every chain, before anything that is declared later.
    pub fn flush_table(&mut self) {
        let object = ffi::Rule::new().with(NFTNL_RULE_TABLE, Text(self.table));
        let part = Part::Other("flushing the table".into());
        self.push(Stage::Declarations, libc::NFT_MSG_DELRULE, &Payload::Rule(&object), part);
    }

    pub fn delete_set(&mut self, set: Set) {
        let part = Part::Other(format!("deleting set {}", set.name()));
        self.push(Stage::Declarations, libc::NFT_MSG_DELSET, &Payload::Set(&set_object(self.table, set)), part);
    }

    pub fn delete_rule(&mut self, chain: &str, handle: u64) {
        let object = self.rule_object(chain).with(NFTNL_RULE_HANDLE, U64(handle));
        let part = Part::Other(format!("deleting a rule of chain {chain}"));
        self.push(Stage::Rules, libc::NFT_MSG_DELRULE, &Payload::Rule(&object), part);
    }

    pub fn delete_table(&mut self) {
        self.table_message(libc::NFT_MSG_DELTABLE, 0, "deleting the table");
    }

    pub fn delete_table_at_the_end(&mut self) {
        let object = ffi::Table::new().with(NFTNL_TABLE_NAME, Text(self.table));
        let part = Part::Other("deleting the table".into());
        self.push(Stage::ChainDeletions, libc::NFT_MSG_DELTABLE, &Payload::Table(&object), part);
    }

    pub fn add_set(&mut self, set: Set) {
        let declaration = Declaration::of(set, self.family, self.counts);
        let mut object = set_object(self.table, set)
            .with(NFTNL_SET_ID, U32(self.parts.len() as u32))
            .with(NFTNL_SET_FLAGS, U32(declaration.flags))
            .with(NFTNL_SET_KEY_TYPE, U32(declaration.key_type))
            .with(NFTNL_SET_KEY_LEN, U32(declaration.key_len))
            .with(NFTNL_SET_USERDATA, Bytes(&user_data(set, self.family)));
        if let Some(value_type) = declaration.value_type {
            object = object.with(NFTNL_SET_DATA_TYPE, U32(value_type));
        }
        if let Values::Fields(fields) = set.values() {
            object = object.with(NFTNL_SET_DATA_LEN, U32(len_of(fields, self.family)));
        }
        if set.has_ranges() {
            let lengths: Vec<u8> = set.key(self.family).iter().map(|field| field.len(self.family) as u8).collect();
            object = object.with(NFTNL_SET_DESC_CONCAT, Bytes(&lengths));
        }
        if declaration.counts {
            object.count();
        }
        if set.is_dynamic() {
            object = object.with(NFTNL_SET_DESC_SIZE, U32(AFFINITY_CAPACITY));
        }
        self.push(
            Stage::Declarations,
            libc::NFT_MSG_NEWSET,
            &Payload::Set(&object),
            Part::Other(format!("set {}", set.name())),
        );
    }

    pub fn add_chain(&mut self, chain: &Chain) {
        let mut object = self.chain_object(&chain.name);
        if let Some(hook) = chain.hook {
            object = object
                .with(NFTNL_CHAIN_TYPE, Text(if hook.nat { "nat" } else { "filter" }))
                .with(NFTNL_CHAIN_HOOKNUM, U32(hook.point as u32))
                .with(NFTNL_CHAIN_PRIO, U32(hook.priority as u32));
        }
        self.push(
            Stage::Declarations,
            libc::NFT_MSG_NEWCHAIN,
            &Payload::Chain(&object),
            Part::Chain(chain.name.clone()),
        );
        self.append_rules(chain);
    }

    pub fn replace_rules(&mut self, chain: &Chain) {
        self.flush_chain(&chain.name);
        self.append_rules(chain);
    }

    /// Flushes first, so that chains which lead to each other can go together.
    pub fn delete_chain(&mut self, name: &str) {
        self.flush_chain(name);
        let object = self.chain_object(name);
        self.push(
            Stage::ChainDeletions,
            libc::NFT_MSG_DELCHAIN,
            &Payload::Chain(&object),
            Part::Other(format!("deleting chain {name}")),
        );
    }

    pub fn add(&mut self, element: &Element) {
        self.element(element, true);
    }

    pub fn delete(&mut self, element: &Element) {
        self.element(element, false);
    }

    pub fn finish(mut self) -> Encoded {
        for ((set, adding), elements) in std::mem::take(&mut self.waiting) {
            self.push_elements(set, adding, &elements, None);
        }
        // Additions are nearly all of a large batch, so the rest is joined to them rather than they being copied.
        let [declarations, rules, deletions, mut bytes, chain_deletions] = self.stages;
        let head = [self.encoder.begin(), &declarations, &rules, &deletions].concat();
        bytes.splice(..0, head);
        bytes.extend(chain_deletions);
        bytes.extend(self.encoder.end());
        Encoded { family: self.family, bytes, parts: self.parts }
    }

    fn table_message(&mut self, command: i32, flags: u32, description: &str) {
        let object = ffi::Table::new().with(NFTNL_TABLE_NAME, Text(self.table)).with(NFTNL_TABLE_FLAGS, U32(flags));
        self.push(Stage::Declarations, command, &Payload::Table(&object), Part::Other(description.into()));
    }

    fn flush_chain(&mut self, name: &str) {
        let object = self.rule_object(name);
        self.push(
            Stage::Rules,
            libc::NFT_MSG_DELRULE,
            &Payload::Rule(&object),
            Part::Other(format!("flushing chain {name}")),
        );
    }

    pub fn append_rules(&mut self, chain: &Chain) {
        for statements in &chain.rules {
            let mut object = self.rule_object(&chain.name).with(NFTNL_RULE_USERDATA, Bytes(&SIGNATURE));
            compile(self.family, statements, &mut object);

            self.push(Stage::Rules, libc::NFT_MSG_NEWRULE, &Payload::Rule(&object), Part::Chain(chain.name.clone()));
        }
    }

    fn element(&mut self, element: &Element, adding: bool) {
        let mut object = ffi::Element::new().with(NFTNL_SET_ELEM_KEY, Register(&element.key.0));
        match &element.value {
            Value::RangeEnd(end) => object = object.with(NFTNL_SET_ELEM_KEY_END, Register(&end.0)),
            Value::Data(data) if adding => object = object.with(NFTNL_SET_ELEM_DATA, Register(&data.0)),
            Value::Expiring { data, timeout, left } if adding => {
                object = object.with(NFTNL_SET_ELEM_TIMEOUT, U64(*timeout)).with(NFTNL_SET_ELEM_EXPIRATION, U64(*left));
                if let Some(data) = data {
                    object = object.with(NFTNL_SET_ELEM_DATA, Register(&data.0));
                }
            }
            Value::Verdict(verdict) if adding => {
                let (code, chain) = verdict_parts(verdict);
                object = object.with(NFTNL_SET_ELEM_VERDICT, code);
                if let Some(chain) = chain {
                    object = object.with(NFTNL_SET_ELEM_CHAIN, chain);
                }
            }
            _ => {}
        }
        if adding && self.counts && element.set.counts() {
            object.count();
        }
        let (key, table) = ((element.set, adding), self.table);
        let elements = self.waiting.entry(key).or_insert_with(|| set_object(table, element.set));
        elements.push(object);
        if (elements.is_full() || self.is_itemised)
            && let Some(elements) = self.waiting.remove(&key)
        {
            self.push_elements(element.set, adding, &elements, self.is_itemised.then(|| element.clone().into()));
        }
    }

    fn push_elements(&mut self, set: Set, adding: bool, elements: &ffi::Set, only: Option<Box<Element>>) {
        let (stage, command) = if adding {
            (Stage::ElementAdditions, libc::NFT_MSG_NEWSETELEM)
        } else {
            (Stage::ElementDeletions, libc::NFT_MSG_DELSETELEM)
        };
        self.push(stage, command, &Payload::Elements(elements), Part::Elements(set, only));
    }

    fn push(&mut self, stage: Stage, command: i32, payload: &Payload<'_>, part: Part) {
        let flags = match command {
            libc::NFT_MSG_NEWRULE => libc::NLM_F_CREATE | libc::NLM_F_APPEND,
            libc::NFT_MSG_NEWTABLE | libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_NEWSET | libc::NFT_MSG_NEWSETELEM => {
                libc::NLM_F_CREATE
            }
            _ => 0,
        };
        let (family, sequence) = (nfproto(self.family) as u16, self.parts.len() as u32);
        let header = Header { command: command as u16, family, flags: flags as u16, sequence };
        self.stages[stage as usize].extend_from_slice(self.encoder.message(&header, payload));
        self.parts.push(part);
    }

    fn chain_object(&self, name: &str) -> ffi::Chain {
        ffi::Chain::new().with(NFTNL_CHAIN_TABLE, Text(self.table)).with(NFTNL_CHAIN_NAME, Text(name))
    }

    fn rule_object(&self, chain: &str) -> ffi::Rule {
        ffi::Rule::new().with(NFTNL_RULE_TABLE, Text(self.table)).with(NFTNL_RULE_CHAIN, Text(chain))
    }
}

fn set_object(table: &str, set: Set) -> ffi::Set {
    ffi::Set::new().with(NFTNL_SET_TABLE, Text(table)).with(NFTNL_SET_NAME, Text(&set.name()))
}
