//! One atomic transaction on one table.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use model::Family;
use nfnetlink::Request;
use nftnl::nftnl_sys::*;
use nftnl::{ChainType, Hook, MsgType, NlMsg, ProtoFamily};
use nix::libc;

use super::expressions::{compile, nfproto};
use super::ffi::Attribute::{Bytes, Register, Text, U32, U64};
use super::ffi::{self, Custom, Encoder};
use super::kernel::{nfta, request};
use super::ranges;
use super::set_types::{Declaration, len_of, user_data};
use super::sets::{AFFINITY_CAPACITY, Element, Set, SetNames, Value, Values};
use super::syntax::{Chain, HookPoint, Statement, Verdict};

/// The user data of each rule: [`SIGNED`], and a record with a hash of the rule. So a start, too, can tell that a chain
/// is right. `nft` skips records of these types and never writes one, so an edited rule lacks them.
pub type Signature = [u8; 12];
pub const SIGNED: [u8; 4] = [0xf1, 2, b'F', b'L'];

const TABLE_OWNER: u32 = 2;
const COUNTER: Custom = Custom(c"counter", &[]);

/// The order in which messages are sent, whatever the order of the calls.
#[derive(Clone, Copy)]
enum Section {
    Declarations,
    Rules,
    /// Before additions, so that a key can change its value or its owner.
    ElementDeletions,
    ElementAdditions,
    /// Of chains, and of what only they have named.
    Deletions,
}

/// What a message does, to name it if the kernel refuses it.
#[derive(Clone, Debug)]
pub enum Part {
    Chain(String),
    Set(Set),
    /// With the element, if the message has only one.
    Elements(Set, Option<Box<Element>>),
    Other(String),
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Chain(name) => write!(f, "chain {name}"),
            Self::Set(set) => write!(f, "set {}", set.name()),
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
    pub names: SetNames,
    pub family: Family,
    table_name: &'static str,
    table: Rc<nftnl::Table>,
    encoder: Encoder,
    sections: [Vec<u8>; 5],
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
            table_name: table,
            table: Rc::new(nftnl::Table::new(c_string(table), nfproto(family))),
            encoder: Encoder::new(),
            sections: Default::default(),
            waiting: BTreeMap::new(),
            parts,
            counts: false,
            is_itemised: false,
            names: SetNames::default(),
        }
    }

    /// For a table of the family netdev, whose rules are about IPv4. It can have no sets.
    pub fn for_devices(table: &'static str) -> Self {
        Self { table: Rc::new(nftnl::Table::new(c_string(table), ProtoFamily::NetDev)), ..Self::new(Family::V4, table) }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.len() == 1 && self.waiting.is_empty()
    }

    pub fn add_table(&mut self) {
        self.push(Section::Declarations, MsgType::Add, &*self.table.clone(), Part::Other("adding the table".into()));
    }

    /// Adds a table that no other program can change, and that goes when the socket which commits it is closed.
    pub fn add_owned_table(&mut self) {
        let request = self.request(libc::NFT_MSG_NEWTABLE).attribute(nfta::TABLE_FLAGS, &TABLE_OWNER.to_be_bytes());
        self.push_request(Section::Declarations, &request, "adding the table".into());
    }

    /// Empties every chain, before anything that is declared later.
    pub fn flush_table(&mut self) {
        self.push_request(Section::Declarations, &self.request(libc::NFT_MSG_DELRULE), "flushing the table".into());
    }

    /// Before anything that is declared later.
    pub fn delete_set(&mut self, set: Set) {
        self.delete_set_in(Section::Declarations, &self.names.of(set));
    }

    pub fn delete_set_at_the_end(&mut self, name: &str) {
        self.delete_set_in(Section::Deletions, name);
    }

    fn delete_set_in(&mut self, section: Section, name: &str) {
        let request = self.request(libc::NFT_MSG_DELSET).text(nfta::SET_NAME, name);
        self.push_request(section, &request, format!("deleting set {name}"));
    }

    pub fn delete_rule(&mut self, chain: &str, handle: u64) {
        self.delete_rules(chain, Some(handle), format!("deleting a rule of chain {chain}"));
    }

    pub fn delete_table(&mut self) {
        self.push(Section::Declarations, MsgType::Del, &*self.table.clone(), Part::Other("deleting the table".into()));
    }

    pub fn delete_table_at_the_end(&mut self) {
        self.push(Section::Deletions, MsgType::Del, &*self.table.clone(), Part::Other("deleting the table".into()));
    }

    pub fn add_set(&mut self, set: Set) {
        let declaration = Declaration::of(set, self.family, self.counts);
        let mut object = set_object(self.table_name, &self.names.of(set))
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
        if set.has_intervals() {
            let lengths = Vec::from_iter(set.key(self.family).iter().map(|field| field.len(self.family) as u8));
            object = object.with(NFTNL_SET_DESC_CONCAT, Bytes(&lengths));
        }
        match set {
            Set::Budgets(..) => object.attach(Custom(c"limit", &budget(1))),
            _ if declaration.has_expression => object.attach(COUNTER),
            _ => {}
        }
        if set.is_dynamic() {
            object = object.with(NFTNL_SET_DESC_SIZE, U32(AFFINITY_CAPACITY));
        }
        let message = ffi::SetMessage::Declaration(&object, nfproto(self.family));
        self.push(Section::Declarations, MsgType::Add, &message, Part::Set(set));
    }

    pub fn add_chain(&mut self, chain: &Chain) {
        let table = self.table.clone();
        let mut object = nftnl::Chain::new(c_string(&chain.name), &table);
        if let Some(hook) = chain.hook {
            object.set_type(if hook.nat { ChainType::Nat } else { ChainType::Filter });
            let point = match hook.point {
                HookPoint::Prerouting => Hook::PreRouting,
                HookPoint::Input => Hook::In,
                HookPoint::Forward => Hook::Forward,
                HookPoint::Output => Hook::Out,
                HookPoint::Postrouting => Hook::PostRouting,
            };
            object.set_hook(point, hook.priority);
        }
        self.push(Section::Declarations, MsgType::Add, &object, Part::Chain(chain.name.clone()));
        self.append_rules(chain);
    }

    pub fn add_ingress_chain(&mut self, chain: &Chain, device: &str) {
        let table = self.table.clone();
        let mut object = nftnl::Chain::new(c_string(&chain.name), &table);
        object.set_type(ChainType::Filter);
        // The family's ingress hook has this one's number.
        object.set_hook(Hook::PreRouting, 0);
        object.set_device(c_string(device));
        self.push(Section::Declarations, MsgType::Add, &object, Part::Chain(chain.name.clone()));
        self.append_rules(chain);
    }

    pub fn replace_rules(&mut self, chain: &Chain) {
        self.flush_chain(&chain.name);
        self.append_rules(chain);
    }

    /// Flushes first, so that chains which lead to each other can go together.
    pub fn delete_chain(&mut self, name: &str) {
        self.flush_chain(name);
        let table = self.table.clone();
        let part = Part::Other(format!("deleting chain {name}"));
        self.push(Section::Deletions, MsgType::Del, &nftnl::Chain::new(c_string(name), &table), part);
    }

    pub fn add(&mut self, element: &Element) {
        self.element(element, true);
    }

    pub fn delete(&mut self, element: &Element) {
        self.element(element, false);
    }

    pub fn finish(self) -> Encoded {
        let mut encoded = self.finish_for_trial();
        encoded.bytes.extend(Encoder::new().end());
        encoded
    }

    pub fn finish_for_trial(mut self) -> Encoded {
        for ((set, adding), elements) in std::mem::take(&mut self.waiting) {
            self.push_elements(set, adding, &elements, None);
        }
        // Additions are nearly all of a large batch, so the rest is joined to them rather than they being copied.
        let [declarations, rules, element_deletions, mut bytes, deletions] = self.sections;
        let head = [self.encoder.begin(), &declarations, &rules, &element_deletions].concat();
        bytes.splice(..0, head);
        bytes.extend(deletions);
        Encoded { family: self.family, bytes, parts: self.parts }
    }

    fn flush_chain(&mut self, name: &str) {
        self.delete_rules(name, None, format!("flushing chain {name}"));
    }

    /// Without a handle, all of them.
    fn delete_rules(&mut self, chain: &str, handle: Option<u64>, what: String) {
        let table = self.table.clone();
        let chain = nftnl::Chain::new(c_string(chain), &table);
        let mut rule = nftnl::Rule::new(&chain);
        handle.into_iter().for_each(|handle| rule.set_handle(handle));
        self.push(Section::Rules, MsgType::Del, &rule, Part::Other(what));
    }

    pub fn append_rules(&mut self, chain: &Chain) {
        for statements in &chain.rules {
            let signature = self.encode_rule(&chain.name, statements);
            let message = self.encoder.append(nfta::RULE_USER_DATA, signature);
            self.sections[Section::Rules as usize].extend_from_slice(message);
            self.parts.push(Part::Chain(chain.name.clone()));
        }
    }

    /// Those that the chain's rules would get. It adds nothing to the batch.
    pub fn signatures(&mut self, chain: &Chain) -> Vec<Option<Signature>> {
        chain.rules.iter().map(|statements| Some(self.encode_rule(&chain.name, statements))).collect()
    }

    /// A build that hashes differently merely writes the rules again.
    fn encode_rule(&mut self, chain: &str, statements: &[Statement]) -> Signature {
        let chain = nftnl::Chain::new(c_string(chain), &self.table);
        let mut rule = nftnl::Rule::new(&chain);
        compile(self.family, &self.names, statements, &mut rule);
        let message = self.encoder.message(&rule, self.parts.len() as u32, MsgType::Add);
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&message[size_of::<libc::nlmsghdr>()..]);
        *[&SIGNED[..], &[0xf2, 6], &hash.to_ne_bytes()].concat().first_chunk().expect("it is longer")
    }

    fn element(&mut self, element: &Element, adding: bool) {
        let (key, end) = ranges::bounds(element.set, element.key);
        let mut object = ffi::Element::new().with(NFTNL_SET_ELEM_KEY, Register(key.as_bytes()));
        if let Some(end) = end {
            object = object.with(NFTNL_SET_ELEM_KEY_END, Register(end.as_bytes()));
        }
        match &element.value {
            _ if !adding => {}
            Value::Data(data) => object = object.with(NFTNL_SET_ELEM_DATA, Register(data.as_bytes())),
            Value::Expiring(it) => {
                object = object.with(NFTNL_SET_ELEM_TIMEOUT, U64(it.timeout));
                object = object.with(NFTNL_SET_ELEM_EXPIRATION, U64(it.left));
                if let Some(data) = &it.data {
                    object = object.with(NFTNL_SET_ELEM_DATA, Register(data.as_bytes()));
                }
            }
            Value::Verdict(verdict @ (Verdict::Jump(chain) | Verdict::Goto(chain))) => {
                let code = if matches!(verdict, Verdict::Jump(_)) { libc::NFT_JUMP } else { libc::NFT_GOTO };
                object = object.with(NFTNL_SET_ELEM_VERDICT, U32(code as u32)).with(NFTNL_SET_ELEM_CHAIN, Text(chain));
            }
            Value::Budget(packets) => object.attach(Custom(c"limit", &budget(*packets))),
            Value::None | Value::Verdict(_) => {}
        }
        if adding && self.counts && element.set.counts() {
            object.attach(COUNTER);
        }
        let (key, table) = ((element.set, adding), self.table_name);
        let elements = self.waiting.entry(key).or_insert_with(|| set_object(table, &self.names.of(element.set)));
        elements.push(object);
        if (elements.is_full() || self.is_itemised)
            && let Some(elements) = self.waiting.remove(&key)
        {
            self.push_elements(element.set, adding, &elements, self.is_itemised.then(|| element.clone().into()));
        }
    }

    fn push_elements(&mut self, set: Set, adding: bool, elements: &ffi::Set, only: Option<Box<Element>>) {
        let (section, action) =
            if adding { (Section::ElementAdditions, MsgType::Add) } else { (Section::ElementDeletions, MsgType::Del) };
        self.push(
            section,
            action,
            &ffi::SetMessage::Elements(elements, nfproto(self.family)),
            Part::Elements(set, only),
        );
    }

    fn push(&mut self, section: Section, action: MsgType, object: &dyn NlMsg, part: Part) {
        let message = self.encoder.message(object, self.parts.len() as u32, action);
        self.sections[section as usize].extend_from_slice(message);
        self.parts.push(part);
    }

    /// For the messages that nftnl has no type for.
    fn request(&self, command: i32) -> Request {
        request(command, self.family, self.table_name)
    }

    fn push_request(&mut self, section: Section, request: &Request, what: String) {
        request.append_numbered(&mut self.sections[section as usize], 0, self.parts.len() as u32);
        self.parts.push(Part::Other(what));
    }
}

/// No name from the kernel or from Fairlead holds a NUL.
pub fn c_string(name: &str) -> CString {
    CString::new(name).unwrap_or_default()
}

/// A limit begins with its whole burst, and this one hardly ever regains any.
fn budget(packets: u32) -> [(u32, ffi::Attribute<'static>); 3] {
    [(NFTNL_EXPR_LIMIT_RATE, U64(1)), (NFTNL_EXPR_LIMIT_UNIT, U64(3600)), (NFTNL_EXPR_LIMIT_BURST, U32(packets))]
}

fn set_object(table: &str, name: &str) -> ffi::Set {
    ffi::Set::new().with(NFTNL_SET_TABLE, Text(table)).with(NFTNL_SET_NAME, Text(name))
}
