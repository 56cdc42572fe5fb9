//! From statements to the kernel's expressions, in the form that `nft` itself would send, so that it can list them.

use std::ffi::CStr;
use std::ops::Range;

use ipnet::IpNet;
use model::{Direct, Family};
use nftnl::expr::{self, Bitwise, Cmp, CmpOp, Conntrack, ConntrackStatus, Immediate, Meta, Payload, Register};
use nftnl::nftnl_sys::*;
use nftnl::{ProtoFamily, Rule};
use nix::libc;

use super::batch::c_string;
use super::draw::FIRST_STEERED_SLOT;
use super::ffi::Attribute::{self, Text, U8, U32, U64};
use super::ffi::Custom;
use super::sets::{Packed, SetNames, Values};
use super::syntax::{Field, Lookup, Relation, Statement, Verdict, address_offsets, netmask};
use super::tags;

/// The first 32-bit register, where the one that nftnl's own expressions use begins. Concatenations run on from it.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;
/// Beyond the longest concatenation.
const SPARE_REGISTER: u32 = REGISTER + 12;
/// Beyond the longest key that ends in a slot, with room for an address and a port.
const CLIENT_REGISTER: u32 = REGISTER + 8;
const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;

// From linux/netfilter/nf_tables.h and its neighbours, where the libc crate lacks them.
const FIB_RESULT_OIF: u32 = 1;
const FIB_RESULT_ADDRTYPE: u32 = 3;
const FIB_SADDR: u32 = 1;
const FIB_DADDR: u32 = 2;
const FIB_IIF: u32 = 8;
const STATE_INVALID: u32 = 1;
const EXTHDR_OP_TCP_OPTION: u32 = 1;
const DYNSET_OP_DELETE: i32 = 2;
const NAT_PORTS_GIVEN: u32 = 1 << 1;
const NAT_RANDOM_FULLY: u32 = 1 << 4;
const CSUM_L4_PSEUDO_HEADER: u32 = 1;
const IPV4_CHECKSUM_OFFSET: u32 = 10;

pub fn compile(family: Family, names: &SetNames, statements: &[Statement], rule: &mut Rule<'_>) {
    let mut compiler = Compiler { family, names, rule };
    statements.iter().for_each(|statement| compiler.statement(statement));
}

pub fn nfproto(family: Family) -> ProtoFamily {
    family.pick(ProtoFamily::Ipv4, ProtoFamily::Ipv6)
}

fn code(constant: i32) -> Attribute<'static> {
    U32(constant as u32)
}

struct Compiler<'a, 'rule> {
    family: Family,
    names: &'a SetNames,
    rule: &'a mut Rule<'rule>,
}

impl Compiler<'_, '_> {
    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::ProtocolIs(protocol) => {
                self.rule.add_expr(&Meta::L4Proto);
                self.compare(true, &[*protocol as u8]);
            }
            Statement::Within(field, range) => self.within(*field, range, true),
            Statement::NotWithin(field, range) => self.within(*field, range, false),
            Statement::IsLocal(field, local) => {
                let side = if *field == Field::Source { FIB_SADDR } else { FIB_DADDR };
                self.route(side, FIB_RESULT_ADDRTYPE, *local, libc::RTN_LOCAL);
            }
            Statement::IsNotUnicast => self.route(FIB_DADDR, FIB_RESULT_ADDRTYPE, false, libc::RTN_UNICAST),
            Statement::HasWayBack(has) => self.route(FIB_SADDR | FIB_IIF, FIB_RESULT_OIF, !has, 0),
            Statement::IsIpv4 => {
                self.meta(libc::NFT_META_PROTOCOL, NFTNL_EXPR_META_DREG, REGISTER);
                self.compare(true, &(libc::ETH_P_IP as u16).to_be_bytes());
            }
            Statement::AllowFragmenting => {
                self.load(&[Field::FragmentBits], REGISTER);
                self.mask(&[0xbf, 0xff], &[0; 2]);
                self.store(Field::FragmentBits);
            }
            Statement::IsIcmp => {
                self.rule.add_expr(&Meta::L4Proto);
                self.compare(true, &[self.family.pick(libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6) as u8]);
            }
            Statement::IsForOtherHost => {
                self.meta(libc::NFT_META_PKTTYPE, NFTNL_EXPR_META_DREG, REGISTER);
                self.compare(false, &[libc::PACKET_HOST]);
            }
            Statement::IsInvalid(invalid) => {
                self.rule.add_expr(&Conntrack::State);
                self.has_bit(STATE_INVALID, *invalid);
            }
            Statement::Compare(field, mask, relation, value) => {
                let unused = 4 - field.len(self.family) as usize;
                self.load(&[*field], REGISTER);
                mask.iter().for_each(|mask| self.mask(&mask.to_be_bytes()[unused..], &[0; 4][unused..]));
                let operator = match relation {
                    Relation::Equal => CmpOp::Eq,
                    Relation::Unequal => CmpOp::Neq,
                    Relation::Above => CmpOp::Gt,
                    Relation::Below => CmpOp::Lt,
                };
                self.rule.add_expr(&Cmp::new(operator, &value.to_be_bytes()[unused..]));
            }
            Statement::Write(field, value) => {
                self.constant(&value.as_bytes()[..field.len(self.family) as usize]);
                self.store(*field);
            }
            Statement::NoTrack => self.add(c"notrack", []),
            Statement::LimitSegments(size) => {
                self.constant(&size.to_be_bytes());
                let attributes = [
                    (NFTNL_EXPR_EXTHDR_SREG, U32(REGISTER)),
                    (NFTNL_EXPR_EXTHDR_OP, U32(EXTHDR_OP_TCP_OPTION)),
                    (NFTNL_EXPR_EXTHDR_TYPE, U8(libc::TCP_MAXSEG as u8)),
                    (NFTNL_EXPR_EXTHDR_OFFSET, U32(2)),
                    (NFTNL_EXPR_EXTHDR_LEN, U32(2)),
                ];
                self.add(c"exthdr", attributes);
            }
            Statement::SendCopy(lookup, device) => {
                self.lookup(lookup, (NFTNL_EXPR_LOOKUP_DREG, U32(REGISTER)));
                let device_register = REGISTER + 4;
                self.load(&[Field::Constant(device.index())], device_register);
                self.add(
                    c"dup",
                    [(NFTNL_EXPR_DUP_SREG_ADDR, U32(REGISTER)), (NFTNL_EXPR_DUP_SREG_DEV, U32(device_register))],
                );
            }
            Statement::RouteCopy => {
                self.load(&[Field::Destination], REGISTER);
                self.add(c"dup", [(NFTNL_EXPR_DUP_SREG_ADDR, U32(REGISTER))]);
            }
            Statement::Interface(name) => {
                let mut padded = name.clone().into_bytes();
                padded.resize(libc::IFNAMSIZ, 0);
                self.rule.add_expr(&Meta::IifName);
                self.compare(true, &padded);
            }
            Statement::InterfacePrefix(prefix) | Statement::NotInterfacePrefix(prefix) => {
                self.rule.add_expr(&Meta::IifName);
                self.compare(matches!(statement, Statement::InterfacePrefix(_)), prefix.as_bytes());
            }
            Statement::HasMark(mark) => {
                self.rule.add_expr(&Meta::Mark { set: false });
                self.has_bit(*mark, true);
            }
            Statement::MarkIs(mark) => {
                self.rule.add_expr(&Meta::Mark { set: false });
                self.compare(true, &mark.to_ne_bytes());
            }
            Statement::PriorityIs(mask, value) => {
                self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_DREG, REGISTER);
                self.mask(&mask.to_ne_bytes(), &[0; 4]);
                self.compare(true, &value.to_ne_bytes());
            }
            Statement::Chance(part, whole) => {
                self.load(&[Field::Slot(*whole)], REGISTER);
                // The kernel compares bytes.
                let to_big_endian = [
                    (NFTNL_EXPR_BYTEORDER_SREG, U32(REGISTER)),
                    (NFTNL_EXPR_BYTEORDER_DREG, U32(REGISTER)),
                    (NFTNL_EXPR_BYTEORDER_OP, code(libc::NFT_BYTEORDER_HTON)),
                    (NFTNL_EXPR_BYTEORDER_LEN, U32(4)),
                    (NFTNL_EXPR_BYTEORDER_SIZE, U32(4)),
                ];
                self.add(c"byteorder", to_big_endian);
                self.rule.add_expr(&Cmp::new(CmpOp::Lt, part.to_be()));
            }
            Statement::SourcePortFrom(port) | Statement::SourcePortIs(port) => {
                let operator = if matches!(statement, Statement::SourcePortIs(_)) { CmpOp::Eq } else { CmpOp::Gte };
                // UDP has its ports in the same place.
                self.rule.add_expr(&Payload::Transport(expr::TransportHeaderField::Tcp(expr::TcpHeaderField::Sport)));
                self.rule.add_expr(&Cmp::new(operator, port.to_be()));
            }
            Statement::PortIs(port) => {
                self.load(&[Field::Port], REGISTER);
                self.compare(true, &port.to_be_bytes());
            }
            Statement::Trace => {
                self.rule.add_expr(&expr::Immediate::new(1u8, expr::Register::Reg1));
                self.meta(libc::NFT_META_NFTRACE, NFTNL_EXPR_META_SREG, REGISTER);
            }
            Statement::IsTranslated(translated) => self.has_status(ConntrackStatus::DST_NAT, *translated),
            Statement::IsFirst => self.has_status(ConntrackStatus::CONFIRMED, false),
            Statement::IsOriginal => {
                self.add(
                    c"ct",
                    [(NFTNL_EXPR_CT_KEY, code(libc::NFT_CT_DIRECTION)), (NFTNL_EXPR_CT_DREG, U32(REGISTER))],
                );
                self.compare(true, &[0]);
            }
            Statement::In(lookup) => self.lookup(lookup, (NFTNL_EXPR_LOOKUP_FLAGS, U32(0))),
            Statement::NotIn(lookup) => self.lookup(lookup, (NFTNL_EXPR_LOOKUP_FLAGS, code(libc::NFT_LOOKUP_F_INV))),
            Statement::SetMark(mark) => self.change_mark(*mark, *mark),
            Statement::ClearMark(mark) => self.change_mark(*mark, 0),
            Statement::SetPriority(bits) => self.change_priority(*bits, *bits),
            Statement::ClearPriority(bits) => self.change_priority(*bits, 0),
            Statement::Copy(target, source) => {
                self.load(&[*source], REGISTER);
                self.store(*target);
            }
            Statement::Load(target, lookup) => {
                self.lookup(lookup, (NFTNL_EXPR_LOOKUP_DREG, U32(REGISTER)));
                self.store(*target);
            }
            Statement::Update(key, value, seconds) => {
                self.dynset(libc::NFT_DYNSET_OP_UPDATE, key, *value, Some(*seconds))
            }
            Statement::Delete(key, value) => self.dynset(DYNSET_OP_DELETE, key, *value, None),
            Statement::Dispatch(lookup) => self.lookup(lookup, (NFTNL_EXPR_LOOKUP_DREG, U32(VERDICT_REGISTER))),
            Statement::Translate(lookup) => {
                self.lookup(lookup, (NFTNL_EXPR_LOOKUP_DREG, U32(REGISTER)));
                let attributes = [
                    (NFTNL_EXPR_NAT_TYPE, code(libc::NFT_NAT_DNAT)),
                    (NFTNL_EXPR_NAT_FAMILY, U32(nfproto(self.family) as u32)),
                    (NFTNL_EXPR_NAT_REG_ADDR_MIN, U32(REGISTER)),
                ];
                let port = (NFTNL_EXPR_NAT_REG_PROTO_MIN, U32(REGISTER + Field::Destination.len(self.family) / 4));
                let has_port = lookup.1.values() != Values::Fields(&[Field::Destination]);
                self.add(c"nat", attributes.into_iter().chain(has_port.then_some(port)));
            }
            Statement::TranslateTo(address) => {
                self.constant(Packed::default().address(*address).as_bytes());
                self.translate_address();
            }
            Statement::TranslateToItself => {
                self.load(&[Field::Destination], REGISTER);
                self.translate_address();
            }
            Statement::Masquerade => self.add(c"masq", [(NFTNL_EXPR_MASQ_FLAGS, U32(NAT_RANDOM_FULLY))]),
            Statement::MasqueradeWithin(first, last) => {
                self.rule.add_expr(&Immediate::new(first.to_be(), Register::Reg1));
                self.rule.add_expr(&Immediate::new(last.to_be(), Register::Reg2));
                let attributes = [
                    (NFTNL_EXPR_MASQ_FLAGS, U32(NAT_RANDOM_FULLY | NAT_PORTS_GIVEN)),
                    (NFTNL_EXPR_MASQ_REG_PROTO_MIN, U32(Register::Reg1.to_raw())),
                    (NFTNL_EXPR_MASQ_REG_PROTO_MAX, U32(Register::Reg2.to_raw())),
                ];
                self.add(c"masq", attributes);
            }
            Statement::Reset => self.rule.add_expr(&expr::Verdict::Reject(expr::RejectionType::TcpRst)),
            Statement::Unreachable => {
                // "Port unreachable" has a different code in each family. nftnl knows only the one for both.
                let kind = (NFTNL_EXPR_REJECT_TYPE, code(libc::NFT_REJECT_ICMP_UNREACH));
                self.add(c"reject", [kind, (NFTNL_EXPR_REJECT_CODE, U8(self.family.pick(3, 4)))]);
            }
            Statement::Verdict(verdict) => self.rule.add_expr(&match verdict {
                Verdict::Drop => expr::Verdict::Drop,
                Verdict::Return => expr::Verdict::Return,
                Verdict::Jump(chain) => expr::Verdict::Jump { chain: c_string(chain) },
                Verdict::Goto(chain) => expr::Verdict::Goto { chain: c_string(chain) },
            }),
        }
    }

    fn translate_address(&mut self) {
        let (nat_type, family) = (expr::NatType::DNat, nfproto(self.family));
        self.rule.add_expr(&expr::Nat { nat_type, family, ip_register: Register::Reg1, port_register: None });
    }

    fn add<'a>(&mut self, name: &CStr, attributes: impl IntoIterator<Item = (u32, Attribute<'a>)>) {
        self.rule.add_expr(&Custom(name, &Vec::from_iter(attributes)));
    }

    /// Loads `fields` one after another, and returns the next free register.
    fn load(&mut self, fields: &[Field], mut register: u32) -> u32 {
        for &field in fields {
            let conntrack =
                |key| [(NFTNL_EXPR_CT_KEY, code(key)), (NFTNL_EXPR_CT_DIR, U8(0)), (NFTNL_EXPR_CT_DREG, U32(register))];
            match field {
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, NFTNL_EXPR_META_DREG, register),
                Field::Priority => self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_DREG, register),
                Field::OriginalSource => {
                    self.add(c"ct", conntrack(self.family.pick(libc::NFT_CT_SRC_IP, libc::NFT_CT_SRC_IP6)))
                }
                Field::OriginalDestination => {
                    self.add(c"ct", conntrack(self.family.pick(libc::NFT_CT_DST_IP, libc::NFT_CT_DST_IP6)))
                }
                Field::Slot(slots) => self.random(slots, 0, register),
                Field::Constant(number) => self.random(1, number, register),
                Field::SourceHash(seed) => {
                    let end = self.load(&[Field::OriginalSource], SPARE_REGISTER);
                    self.hash(SPARE_REGISTER..end, 0..u32::MAX, seed, register);
                }
                Field::TaggedSlot => {
                    self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_DREG, SPARE_REGISTER);
                    self.hash(SPARE_REGISTER..SPARE_REGISTER + 1, 0..tags::SLOTS, tags::SEED, register);
                }
                Field::HashedSlot(hashing, seed) => {
                    let (end, first) = (self.load(Field::of_client(hashing), CLIENT_REGISTER), hashing.first_slot());
                    self.hash(CLIENT_REGISTER..end, first..first + hashing.rows, seed, register);
                }
                Field::SenderHash | Field::DestinationHash => {
                    let address = if field == Field::SenderHash { Field::Source } else { Field::Destination };
                    let end = self.load(&[address], CLIENT_REGISTER);
                    self.hash(CLIENT_REGISTER..end, 0..u32::MAX, Direct::SEED, register);
                }
                Field::Row { with_port, is_quoted } => {
                    let end = self.load(&Field::of_row(with_port, is_quoted, self.family), CLIENT_REGISTER);
                    self.hash(CLIENT_REGISTER..end, 0..Direct::ROWS as u32, Direct::SEED, register);
                }
                Field::SteeredSlot(rows) => self.random(rows, FIRST_STEERED_SLOT, register),
                Field::SourcePrefix(len) => {
                    assert_eq!(register, REGISTER, "only a key's first field can be masked");
                    self.load_prefix(Field::Source, len);
                }
                Field::Source
                | Field::Destination
                | Field::Port
                | Field::SourcePort
                | Field::Raw { .. }
                | Field::Transport { .. }
                | Field::Hops
                | Field::FragmentBits => {
                    self.payload(field, &[(NFTNL_EXPR_PAYLOAD_DREG, U32(register))]);
                }
            }
            register += field.padded_len(self.family) / 4;
        }
        register
    }

    fn random(&mut self, modulus: u32, offset: u32, register: u32) {
        let attributes = [
            (NFTNL_EXPR_NG_DREG, U32(register)),
            (NFTNL_EXPR_NG_TYPE, code(libc::NFT_NG_RANDOM)),
            (NFTNL_EXPR_NG_MODULUS, U32(modulus)),
            (NFTNL_EXPR_NG_OFFSET, U32(offset)),
        ];
        self.add(c"numgen", attributes);
    }

    /// Hashes the `input` registers to one of `results`, in `register`.
    fn hash(&mut self, input: Range<u32>, results: Range<u32>, seed: u32, register: u32) {
        let attributes = [
            (NFTNL_EXPR_HASH_SREG, U32(input.start)),
            (NFTNL_EXPR_HASH_DREG, U32(register)),
            (NFTNL_EXPR_HASH_LEN, U32(4 * (input.end - input.start))),
            (NFTNL_EXPR_HASH_MODULUS, U32(results.end - results.start)),
            (NFTNL_EXPR_HASH_SEED, U32(seed)),
        ];
        let offset = (results.start > 0).then_some((NFTNL_EXPR_HASH_OFFSET, U32(results.start)));
        self.add(c"hash", attributes.into_iter().chain(offset));
    }

    fn route(&mut self, question: u32, result: u32, equal: bool, value: u8) {
        let result = (NFTNL_EXPR_FIB_RESULT, U32(result));
        self.add(c"fib", [(NFTNL_EXPR_FIB_DREG, U32(REGISTER)), result, (NFTNL_EXPR_FIB_FLAGS, U32(question))]);
        self.compare(equal, &u32::from(value).to_ne_bytes());
    }

    fn constant(&mut self, value: &[u8]) {
        self.add(
            c"immediate",
            [(NFTNL_EXPR_IMM_DREG, U32(REGISTER)), (NFTNL_EXPR_IMM_DATA, Attribute::Register(value))],
        );
    }

    /// Writes a field of the network header, and keeps the IP, TCP and UDP checksums right.
    fn store(&mut self, field: Field) {
        if field == Field::Priority {
            return self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_SREG, REGISTER);
        }
        let is_address = matches!(field, Field::Source | Field::Destination);
        let header_checksum = self.family.pick(libc::NFT_PAYLOAD_CSUM_INET, libc::NFT_PAYLOAD_CSUM_NONE);
        let attributes = [
            (NFTNL_EXPR_PAYLOAD_SREG, U32(REGISTER)),
            (NFTNL_EXPR_PAYLOAD_CSUM_TYPE, code(header_checksum)),
            (NFTNL_EXPR_PAYLOAD_CSUM_OFFSET, U32(self.family.pick(IPV4_CHECKSUM_OFFSET, 0))),
            (NFTNL_EXPR_PAYLOAD_FLAGS, U32(if is_address { CSUM_L4_PSEUDO_HEADER } else { 0 })),
        ];
        self.payload(field, &attributes);
    }

    fn payload(&mut self, field: Field, more: &[(u32, Attribute<'_>)]) {
        let (source, destination) = address_offsets(self.family);
        let (base, offset) = match field {
            Field::Port => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2),
            Field::SourcePort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0),
            Field::Raw { offset, .. } => (libc::NFT_PAYLOAD_NETWORK_HEADER, offset),
            Field::Transport { offset, .. } => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset),
            Field::Hops => (libc::NFT_PAYLOAD_NETWORK_HEADER, self.family.pick(8, 7)),
            Field::FragmentBits => (libc::NFT_PAYLOAD_NETWORK_HEADER, 6),
            Field::Source => (libc::NFT_PAYLOAD_NETWORK_HEADER, source),
            _ => (libc::NFT_PAYLOAD_NETWORK_HEADER, destination),
        };
        let place = [
            (NFTNL_EXPR_PAYLOAD_BASE, code(base)),
            (NFTNL_EXPR_PAYLOAD_OFFSET, U32(offset)),
            (NFTNL_EXPR_PAYLOAD_LEN, U32(field.len(self.family))),
        ];
        self.add(c"payload", place.into_iter().chain(more.iter().copied()));
    }

    fn meta(&mut self, key: i32, direction: u32, register: u32) {
        self.add(c"meta", [(NFTNL_EXPR_META_KEY, code(key)), (direction, U32(register))]);
    }

    fn compare(&mut self, equal: bool, value: &[u8]) {
        self.rule.add_expr(&Cmp::new(if equal { CmpOp::Eq } else { CmpOp::Neq }, value));
    }

    fn mask(&mut self, and: &[u8], xor: &[u8]) {
        self.rule.add_expr(&Bitwise::new(and, xor));
    }

    fn has_bit(&mut self, bit: u32, set: bool) {
        self.mask(&bit.to_ne_bytes(), &[0; 4]);
        self.compare(!set, &[0; 4]);
    }

    fn has_status(&mut self, bit: ConntrackStatus, set: bool) {
        self.rule.add_expr(&Conntrack::Status);
        self.has_bit(bit.bits(), set);
    }

    /// Loads the source or the destination, and clears all but its first `len` bits.
    fn load_prefix(&mut self, field: Field, len: u8) {
        use expr::{Ipv4HeaderField as V4, Ipv6HeaderField as V6, NetworkHeaderField::*};
        let (v4, v6) = if field == Field::Source { (V4::Saddr, V6::Saddr) } else { (V4::Daddr, V6::Daddr) };
        self.rule.add_expr(&Payload::Network(self.family.pick(Ipv4(v4), Ipv6(v6))));
        let mask = Packed::default().address(netmask(self.family, len));
        self.mask(mask.as_bytes(), &[0; 16][..mask.as_bytes().len()]);
    }

    fn within(&mut self, field: Field, range: &IpNet, inside: bool) {
        self.load_prefix(field, range.prefix_len());
        self.compare(inside, Packed::default().address(range.network()).as_bytes());
    }

    fn change_mark(&mut self, bits: u32, value: u32) {
        self.rule.add_expr(&Meta::Mark { set: false });
        self.rule.add_expr(&Bitwise::new(!bits, value));
        self.rule.add_expr(&Meta::Mark { set: true });
    }

    fn change_priority(&mut self, bits: u32, value: u32) {
        self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_DREG, REGISTER);
        self.rule.add_expr(&Bitwise::new(!bits, value));
        self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_SREG, REGISTER);
    }

    fn lookup(&mut self, Lookup(key, set): &Lookup, mode: (u32, Attribute<'_>)) {
        self.load(key, REGISTER);
        self.add(
            c"lookup",
            [(NFTNL_EXPR_LOOKUP_SREG, U32(REGISTER)), (NFTNL_EXPR_LOOKUP_SET, Text(&self.names.of(*set))), mode],
        );
    }

    fn dynset(&mut self, operation: i32, Lookup(key, set): &Lookup, value: Option<Field>, seconds: Option<u32>) {
        let value_register = self.load(key, REGISTER);
        self.load(value.as_slice(), value_register);
        let name = self.names.of(*set);
        let attributes = [
            (NFTNL_EXPR_DYNSET_OP, code(operation)),
            (NFTNL_EXPR_DYNSET_SET_NAME, Text(&name)),
            (NFTNL_EXPR_DYNSET_SREG_KEY, U32(REGISTER)),
        ];
        let value = value.map(|_| (NFTNL_EXPR_DYNSET_SREG_DATA, U32(value_register)));
        let timeout = seconds.map(|seconds| (NFTNL_EXPR_DYNSET_TIMEOUT, U64(u64::from(seconds) * 1000)));
        self.add(c"dynset", attributes.into_iter().chain(value).chain(timeout));
    }
}
