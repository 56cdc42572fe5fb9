//! Reads nftables' tables over netlink. The numbers of attributes are those of linux/netfilter/nf_tables.h.

mod expressions;

use model::Family;
use nfnetlink::{Attributes, Error, Request, Socket};
use nix::libc;

use self::expressions::{Element, Set};
use super::{Base, Hook, Label, Table, is_left_out, nfproto};

/// The first attribute of every kind of object is its table's name.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USER_DATA: u16 = 7;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_LEN: u16 = 5;
const SET_ELEMENTS: u16 = 3;

/// Of these tables only the hooks are read.
const PROXIES: [&str; 4] = ["fairlead", "fairlead-relay", "fairlead-tunnel", "kube-proxy"];

/// Every IP table that is awake, apart from those `known`.
pub fn read(known: &[(Option<Family>, String)]) -> Result<Vec<Table>, Error> {
    let (mut socket, mut for_sets) = (Socket::open()?, Socket::open()?);
    let mut tables = Vec::new();
    for family in [Some(Family::V4), Some(Family::V6), None] {
        socket.dump(&request(libc::NFT_MSG_GETTABLE, family), |message| {
            let (name, flags) = (text(message.attributes(), TABLE), number(message.attributes(), TABLE_FLAGS));
            if flags.unwrap_or(0) & DORMANT == 0 && !known.contains(&(family, name.into())) {
                tables.push(Table { name: name.into(), family, variant: None, bases: vec![], chains: [].into() });
            }
        })?;
    }
    for table in &mut tables {
        let (name, family) = (table.name.clone(), table.family);
        let about = |command| request(command, family).text(TABLE, &name);
        socket.dump(&about(libc::NFT_MSG_GETCHAIN), |message| {
            let chain = message.attributes();
            if text(chain, TABLE) == name {
                table.chains.insert(text(chain, CHAIN_NAME).into(), Vec::new());
                table.bases.extend(base(chain));
            }
        })?;
        if PROXIES.contains(&&*name) {
            continue;
        }
        let mut sets = std::collections::HashMap::new();
        socket.dump(&about(libc::NFT_MSG_GETRULE), |message| {
            let rule = message.attributes();
            let chain = text(rule, RULE_CHAIN);
            if text(rule, TABLE) == name && !is_left_out(chain) {
                let mut look_up = |name: &str| {
                    let read = || set(&mut for_sets, |command| about(command).text(SET_NAME, name));
                    sets.entry(name.to_owned()).or_insert_with(read).clone()
                };
                let rules =
                    expressions::rules(rule.get(RULE_EXPRESSIONS).unwrap_or_default(), label(rule), &mut look_up);
                table.chains.entry(chain.into()).or_default().extend(rules);
            }
        })?;
    }
    Ok(tables)
}

fn base(chain: Attributes<'_>) -> Option<Base> {
    let hook = chain.get(CHAIN_HOOK)?;
    Some(Base {
        chain: text(chain, CHAIN_NAME).into(),
        hook: *Hook::ALL.get(number(hook, HOOK_NUMBER)? as usize)?,
        priority: number(hook, HOOK_PRIORITY)? as i32,
        is_nat: text(chain, CHAIN_TYPE) == "nat",
        drops: number(chain, CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        packets: 0,
    })
}

fn label(rule: Attributes<'_>) -> Label {
    // Records of a type, a length and a value. `nft` writes the comment first.
    let comment = match rule.get(RULE_USER_DATA).map(Attributes::bytes) {
        Some([0, _, rest @ ..]) => std::ffi::CStr::from_bytes_until_nul(rest).ok(),
        _ => None,
    };
    Label {
        number: rule.get(RULE_HANDLE).and_then(Attributes::array).map_or(0, u64::from_be_bytes),
        text: comment.map(|it| format!("comment {:?}", it.to_string_lossy())).unwrap_or_default().into(),
        packets: 0,
    }
}

fn set(socket: &mut Socket, about: impl Fn(i32) -> Request) -> Option<Set> {
    let declaration = socket.ask(&about(libc::NFT_MSG_GETSET), |message| {
        Some((number(message.attributes(), SET_FLAGS).unwrap_or(0), number(message.attributes(), SET_KEY_LEN)?))
    });
    let ((flags, key_len), mut elements) = (declaration.ok()?, Vec::new());
    let dump = socket.dump(&about(libc::NFT_MSG_GETSETELEM), |message| {
        let list = message.attributes().get(SET_ELEMENTS).unwrap_or_default();
        // One more than the limit shows that the set is too large to follow.
        let room = (expressions::MAX_ELEMENTS + 1).saturating_sub(elements.len());
        elements.extend(list.iter().take(room).map(|(_, element)| Element::read(element)));
    });
    let has_intervals = flags & libc::NFT_SET_INTERVAL as u32 != 0;
    dump.ok().map(|_| Set { key_len: key_len as usize, has_intervals, elements })
}

fn request(command: i32, family: Option<Family>) -> Request {
    Request::new(libc::NFNL_SUBSYS_NFTABLES as u8, command as u8, family.map_or(libc::NFPROTO_INET as u8, nfproto))
}

fn text(attributes: Attributes<'_>, kind: u16) -> &str {
    attributes.get(kind).and_then(Attributes::text).unwrap_or_default()
}

fn number(attributes: Attributes<'_>, kind: u16) -> Option<u32> {
    attributes.get(kind)?.be_u32()
}
