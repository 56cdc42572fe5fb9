//! The rules in nftables that give a helper, be they native or iptables-nft's.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use model::Family;
use nfnetlink::{Attributes, Dump, Error, Request, Socket};
use nix::libc::{
    NFNL_SUBSYS_NFTABLES, NFPROTO_IPV4, NFPROTO_IPV6, NFT_CMP_EQ, NFT_CMP_GTE, NFT_CMP_LTE, NFT_META_L4PROTO,
    NFT_MSG_GETGEN, NFT_MSG_GETOBJ, NFT_MSG_GETRULE, NFT_MSG_GETSET, NFT_MSG_GETSETELEM, NFT_PAYLOAD_NETWORK_HEADER,
    NFT_PAYLOAD_TRANSPORT_HEADER, NFT_SET_EVAL, NFT_SET_INTERVAL,
};

use super::{Reach, ports_of_match, target_names_a_helper};

/// The kernel's numbers for attributes, by what holds them.
mod attribute {
    pub const GENERATION: u16 = 1;
    /// Of an object, a rule and a list of elements alike.
    pub const TABLE: u16 = 1;
    pub const OBJECT_TYPE: u16 = 3;
    pub const RULE_EXPRESSIONS: u16 = 4;
    pub const EXPRESSION: [u16; 2] = [1, 2];
    pub const LIST_SET: u16 = 2;
    pub const LIST_ELEMENTS: u16 = 3;
    pub const ELEMENT_KEY: u16 = 1;
    pub const VALUE: u16 = 1;
    pub const SET_NAME: u16 = 2;
    pub const SET_FLAGS: u16 = 3;
}
const HELPER_OBJECT: u32 = 3;
/// The only table in which the kernel allows iptables' CT target.
const RAW: &str = "raw";

#[derive(Default)]
pub(super) struct Finder {
    socket: Option<Socket>,
    /// The ruleset's, when `found` was read whole.
    generation: Option<u32>,
    found: Vec<Reach>,
}

fn request(command: i32, family: u8) -> Request {
    Request::new(NFNL_SUBSYS_NFTABLES as u8, command as u8, family)
}

impl Finder {
    /// Reads only after a commit, and only tables that can hold such a rule.
    pub fn find(&mut self) -> Result<&[Reach], Error> {
        // After a failure the socket may hold the rest of an answer, so it is not put back.
        let mut socket = self.socket.take().map_or_else(Socket::open, Ok)?;
        let generation =
            socket.ask(&request(NFT_MSG_GETGEN, 0), |it| it.attributes().get(attribute::GENERATION)?.be_u32())?;
        if self.generation != Some(generation) {
            let (found, is_whole) = read(&mut socket)?;
            // A dump that a commit has interrupted may have missed a rule, so it only adds.
            self.found.retain(|it| !is_whole && !found.contains(it));
            self.found.extend(found);
            self.generation = is_whole.then_some(generation);
        }
        self.socket = Some(socket);
        Ok(&self.found)
    }
}

fn read(socket: &mut Socket) -> Result<(Vec<Reach>, bool), Error> {
    let mut tables = BTreeSet::from([NFPROTO_IPV4, NFPROTO_IPV6].map(|family| (family as u8, RAW.to_owned())));
    let objects = request(NFT_MSG_GETOBJ, 0).attribute(attribute::OBJECT_TYPE, &HELPER_OBJECT.to_be_bytes());
    let dumped = socket.dump(&objects, |object| {
        let table = object.attributes().get(attribute::TABLE).and_then(Attributes::text);
        tables.extend(object.family().zip(table.map(str::to_owned)));
    })?;
    let (mut found, mut is_whole) = (Vec::new(), dumped == Dump::Consistent);
    for (family, table) in tables {
        let (mut rules, of_table) = (Vec::new(), |command| request(command, family).text(attribute::TABLE, &table));
        let dumped = socket.dump(&of_table(NFT_MSG_GETRULE), |rule| {
            let expressions = rule.attributes().get(attribute::RULE_EXPRESSIONS);
            rules.extend(expressions.map(|it| Rule::read(family, it)).filter(|it| it.helps));
        })?;
        is_whole &= dumped == Dump::Consistent;
        for Rule { protocol, mut ports, set, .. } in rules {
            if let (None, Some(set)) = (&ports, set) {
                ports = match ports_in_set(socket, of_table, &set) {
                    Err(error) if error.is_not_found() => None,
                    result => result?,
                };
            }
            let family = Family::ALL.into_iter().find(|it| it.pick(NFPROTO_IPV4, NFPROTO_IPV6) == i32::from(family));
            found.push(Reach { family, protocol, ports });
        }
    }
    Ok((found, is_whole))
}

/// `None` unless the set is a plain list of ports that only a commit can change.
fn ports_in_set(
    socket: &mut Socket,
    of_table: impl Fn(i32) -> Request,
    set: &str,
) -> Result<Option<Vec<RangeInclusive<u16>>>, Error> {
    let flags = socket.ask(&of_table(NFT_MSG_GETSET).text(attribute::SET_NAME, set), |it| {
        Some(it.attributes().get(attribute::SET_FLAGS).and_then(Attributes::be_u32).unwrap_or(0))
    });
    if flags? & (NFT_SET_EVAL | NFT_SET_INTERVAL) as u32 != 0 {
        return Ok(None);
    }
    let mut ports = Vec::new();
    let dumped = socket.dump(&of_table(NFT_MSG_GETSETELEM).text(attribute::LIST_SET, set), |list| {
        let elements = list.attributes().get(attribute::LIST_ELEMENTS).unwrap_or_default();
        ports.extend(elements.iter().map(|(_, it)| port_in(it.get(attribute::ELEMENT_KEY)).map(|it| it..=it)));
    })?;
    Ok(ports.into_iter().collect::<Option<_>>().filter(|_| dumped == Dump::Consistent))
}

fn port_in(data: Option<Attributes<'_>>) -> Option<u16> {
    data?.get(attribute::VALUE)?.array().map(u16::from_be_bytes)
}

/// What the expression before has put in a register.
#[derive(Clone, Copy)]
enum Loaded {
    Protocol,
    Port,
    /// The port, which has been found to be at least this.
    PortFrom(u16),
}

/// A rule's tests up to the statement that gives a helper.
#[derive(Default)]
struct Rule {
    is_ipv4: bool,
    helps: bool,
    protocol: Option<u8>,
    ports: Option<Vec<RangeInclusive<u16>>>,
    /// A set or a map in which the port must be.
    set: Option<String>,
}

impl Rule {
    fn read(family: u8, expressions: Attributes<'_>) -> Self {
        let (mut rule, mut loaded) = (Self { is_ipv4: i32::from(family) == NFPROTO_IPV4, ..Self::default() }, None);
        for (_, expression) in expressions.iter() {
            let [name, data] = attribute::EXPRESSION.map(|it| expression.get(it).unwrap_or_default());
            loaded = rule.note(name.text().unwrap_or_default(), data, loaded);
            if rule.helps {
                break;
            }
        }
        rule
    }

    /// The numbers are those of each expression's attributes in the kernel's nf_tables.h. A test counts only if it
    /// directly follows its load, and reads the same register.
    fn note(&mut self, name: &str, data: Attributes<'_>, loaded: Option<(Loaded, i32)>) -> Option<(Loaded, i32)> {
        let number = |kind| data.get(kind).and_then(Attributes::be_u32).map(|it| it as i32);
        let text = |kind| data.get(kind).and_then(Attributes::text);
        let tested = |source| loaded.filter(|it| Some(it.1) == number(source)).map(|it| it.0);
        match name {
            "meta" if number(2)? == NFT_META_L4PROTO => return Some((Loaded::Protocol, number(1)?)),
            "payload" => match (number(2)?, number(3)?, number(4)?) {
                (NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2) => return Some((Loaded::Port, number(1)?)),
                // IPv4's protocol field, as older iptables-nft tests it.
                (NFT_PAYLOAD_NETWORK_HEADER, 9, 1) if self.is_ipv4 => return Some((Loaded::Protocol, number(1)?)),
                _ => {}
            },
            "cmp" => match (tested(1)?, number(2)?) {
                (Loaded::Protocol, NFT_CMP_EQ) => {
                    self.protocol = data.get(3)?.get(attribute::VALUE)?.array().map(|[it]| it)
                }
                (Loaded::Port, NFT_CMP_EQ) => self.ports = port_in(data.get(3)).map(|it| vec![it..=it]),
                (Loaded::Port, NFT_CMP_GTE) => return Some((Loaded::PortFrom(port_in(data.get(3))?), number(1)?)),
                (Loaded::PortFrom(first), NFT_CMP_LTE) => self.ports = Some(vec![first..=port_in(data.get(3))?]),
                _ => {}
            },
            "range" if matches!(tested(1)?, Loaded::Port) && number(2)? == 0 => {
                self.ports = Some(vec![port_in(data.get(3))?..=port_in(data.get(4))?]);
            }
            "lookup" if matches!(tested(2)?, Loaded::Port) && number(5).unwrap_or(0) == 0 => {
                self.set = text(1).map(str::to_owned);
            }
            "match" => {
                self.ports = ports_of_match(text(1)?, number(2)? as u32, data.get(3)?.bytes()).or(self.ports.take())
            }
            "target" => self.helps = target_names_a_helper(text(1)?, data.get(3)?.bytes()),
            // A map does not say what kind of object it gives.
            "objref" => {
                self.helps = number(1).is_none_or(|kind| kind == HELPER_OBJECT as i32);
                if matches!(tested(3)?, Loaded::Port) {
                    self.set = text(4).map(str::to_owned);
                }
            }
            _ => {}
        }
        None
    }
}
