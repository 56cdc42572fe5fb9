//! From statements to the kernel's expressions, in the form that `nft` itself would send, so that it can list them.

use std::ffi::CStr;

use ipnet::IpNet;
use nftnl::nftnl_sys::*;
use nix::libc;

use super::ffi::Attribute::{self, Register, Text, U8, U32, U64};
use super::ffi::{Expression, Rule};
use super::sets::Packed;
use super::syntax::{Field, Lookup, Statement, Verdict, address_offsets};
use super::tags;
use crate::model::Family;

/// The first 32-bit register. Concatenations run on from it.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;
/// Beyond the longest concatenation.
const SPARE_REGISTER: u32 = REGISTER + 12;
const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;

// From linux/netfilter/nf_tables.h and its neighbours, where the libc crate lacks them.
const FIB_RESULT_ADDRTYPE: u32 = 3;
const FIB_SADDR: u32 = 1;
const FIB_DADDR: u32 = 2;
const DYNSET_OP_DELETE: i32 = 2;
const STATUS_CONFIRMED: u32 = 1 << 3;
const STATUS_DST_NAT: u32 = 1 << 5;
const NAT_PORTS_GIVEN: u32 = 1 << 1;
const NAT_RANDOM_FULLY: u32 = 1 << 4;
const CSUM_L4_PSEUDO_HEADER: u32 = 1;
const IPV4_CHECKSUM_OFFSET: u32 = 10;

pub fn compile(family: Family, statements: &[Statement], rule: &mut Rule) {
    let mut compiler = Compiler { family, rule };
    statements.iter().for_each(|statement| compiler.statement(statement));
}

pub fn nfproto(family: Family) -> i32 {
    family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6)
}

/// A verdict's code, and the chain that it names.
pub fn verdict_parts(verdict: &Verdict) -> (Attribute<'_>, Option<Attribute<'_>>) {
    match verdict {
        Verdict::Drop => (code(libc::NF_DROP), None),
        Verdict::Return => (code(libc::NFT_RETURN), None),
        Verdict::Jump(chain) => (code(libc::NFT_JUMP), Some(Text(chain))),
        Verdict::Goto(chain) => (code(libc::NFT_GOTO), Some(Text(chain))),
    }
}

fn code(constant: i32) -> Attribute<'static> {
    U32(constant as u32)
}

struct Compiler<'a> {
    family: Family,
    rule: &'a mut Rule,
}

impl Compiler<'_> {
    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::ProtocolIs(protocol) => {
                self.load(&[Field::Protocol], REGISTER);
                self.compare(true, &[*protocol as u8]);
            }
            Statement::Within(field, range) => self.within(*field, range, true),
            Statement::NotWithin(field, range) => self.within(*field, range, false),
            Statement::IsLocal(field, local) => {
                let side = if *field == Field::Source { FIB_SADDR } else { FIB_DADDR };
                let result = (NFTNL_EXPR_FIB_RESULT, U32(FIB_RESULT_ADDRTYPE));
                self.add(c"fib", [(NFTNL_EXPR_FIB_DREG, U32(REGISTER)), result, (NFTNL_EXPR_FIB_FLAGS, U32(side))]);
                self.compare(*local, &u32::from(libc::RTN_LOCAL).to_ne_bytes());
            }
            Statement::Interface(name) => {
                let mut padded = name.clone().into_bytes();
                padded.resize(libc::IFNAMSIZ, 0);
                self.meta(libc::NFT_META_IIFNAME, NFTNL_EXPR_META_DREG, REGISTER);
                self.compare(true, &padded);
            }
            Statement::InterfacePrefix(prefix) => {
                self.meta(libc::NFT_META_IIFNAME, NFTNL_EXPR_META_DREG, REGISTER);
                self.compare(true, prefix.as_bytes());
            }
            Statement::HasMark(mark) => {
                self.meta(libc::NFT_META_MARK, NFTNL_EXPR_META_DREG, REGISTER);
                self.has_bit(*mark, true);
            }
            Statement::MarkIs(mark) => {
                self.meta(libc::NFT_META_MARK, NFTNL_EXPR_META_DREG, REGISTER);
                self.compare(true, &mark.to_ne_bytes());
            }
            Statement::PriorityIs(mask, value) => {
                self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_DREG, REGISTER);
                self.mask(&mask.to_ne_bytes(), &[0; 4]);
                self.compare(true, &value.to_ne_bytes());
            }
            Statement::OneIn(count) => {
                self.load(&[Field::Slot(*count)], REGISTER);
                self.compare(true, &[0; 4]);
            }
            Statement::SourcePortFrom(port) => {
                self.payload_at(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2, &[(NFTNL_EXPR_PAYLOAD_DREG, U32(REGISTER))]);
                self.compare_by(libc::NFT_CMP_GTE, &port.to_be_bytes());
            }
            Statement::IsTranslated(translated) => self.has_status(STATUS_DST_NAT, *translated),
            Statement::IsFirst => self.has_status(STATUS_CONFIRMED, false),
            Statement::IsOriginal => {
                self.add(
                    c"ct",
                    [(NFTNL_EXPR_CT_KEY, code(libc::NFT_CT_DIRECTION)), (NFTNL_EXPR_CT_DREG, U32(REGISTER))],
                );
                self.compare(true, &[0]);
            }
            Statement::In(lookup) => self.lookup(lookup, (NFTNL_EXPR_LOOKUP_FLAGS, U32(0))),
            Statement::NotIn(lookup) => self.lookup(lookup, (NFTNL_EXPR_LOOKUP_FLAGS, code(libc::NFT_LOOKUP_F_INV))),
            Statement::SetMark(mark) => self.change(libc::NFT_META_MARK, *mark, *mark),
            Statement::ClearMark(mark) => self.change(libc::NFT_META_MARK, *mark, 0),
            Statement::SetPriority(bits) => self.change(libc::NFT_META_PRIORITY, *bits, *bits),
            Statement::ClearPriority(bits) => self.change(libc::NFT_META_PRIORITY, *bits, 0),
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
            Statement::Delete(key, value) => self.dynset(DYNSET_OP_DELETE, key, Some(*value), None),
            Statement::Dispatch(lookup) => self.lookup(lookup, (NFTNL_EXPR_LOOKUP_DREG, U32(VERDICT_REGISTER))),
            Statement::Translate(lookup) => {
                self.lookup(lookup, (NFTNL_EXPR_LOOKUP_DREG, U32(REGISTER)));
                self.dnat(Some(REGISTER + Field::Destination.len(self.family) / 4));
            }
            Statement::TranslateToItself => {
                self.load(&[Field::Destination], REGISTER);
                self.dnat(None);
            }
            Statement::Masquerade => self.add(c"masq", [(NFTNL_EXPR_MASQ_FLAGS, U32(NAT_RANDOM_FULLY))]),
            Statement::MasqueradeWithin(first, last) => {
                for (register, port) in [(REGISTER, first), (REGISTER + 1, last)] {
                    let port = port.to_be_bytes();
                    self.add(
                        c"immediate",
                        [(NFTNL_EXPR_IMM_DREG, U32(register)), (NFTNL_EXPR_IMM_DATA, Register(&port))],
                    );
                }
                let attributes = [
                    (NFTNL_EXPR_MASQ_FLAGS, U32(NAT_RANDOM_FULLY | NAT_PORTS_GIVEN)),
                    (NFTNL_EXPR_MASQ_REG_PROTO_MIN, U32(REGISTER)),
                    (NFTNL_EXPR_MASQ_REG_PROTO_MAX, U32(REGISTER + 1)),
                ];
                self.add(c"masq", attributes);
            }
            Statement::Reset => self.reject(libc::NFT_REJECT_TCP_RST, 0),
            // "Port unreachable" has a different code in each family.
            Statement::Unreachable => self.reject(libc::NFT_REJECT_ICMP_UNREACH, self.family.pick(3, 4)),
            Statement::Verdict(verdict) => {
                let (verdict, chain) = verdict_parts(verdict);
                let fixed = [(NFTNL_EXPR_IMM_DREG, U32(VERDICT_REGISTER)), (NFTNL_EXPR_IMM_VERDICT, verdict)];
                self.add(c"immediate", fixed.into_iter().chain(chain.map(|chain| (NFTNL_EXPR_IMM_CHAIN, chain))));
            }
        }
    }

    fn add<'a>(&mut self, name: &CStr, attributes: impl IntoIterator<Item = (u32, Attribute<'a>)>) {
        let set = |expression: Expression, (attribute, value)| expression.with(attribute, value);
        self.rule.push(attributes.into_iter().fold(Expression::new(name), set));
    }

    /// Loads `fields` one after another, and returns the next free register.
    fn load(&mut self, fields: &[Field], mut register: u32) -> u32 {
        for &field in fields {
            let conntrack =
                |key| [(NFTNL_EXPR_CT_KEY, code(key)), (NFTNL_EXPR_CT_DIR, U8(0)), (NFTNL_EXPR_CT_DREG, U32(register))];
            match field {
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, NFTNL_EXPR_META_DREG, register),
                Field::OriginalSource => {
                    self.add(c"ct", conntrack(self.family.pick(libc::NFT_CT_SRC_IP, libc::NFT_CT_SRC_IP6)))
                }
                Field::OriginalDestination => {
                    self.add(c"ct", conntrack(self.family.pick(libc::NFT_CT_DST_IP, libc::NFT_CT_DST_IP6)))
                }
                Field::Slot(slots) => self.random(slots, 0, register),
                Field::Constant(number) => self.random(1, number, register),
                Field::SourceHash(seed) => {
                    self.load(&[Field::OriginalSource], SPARE_REGISTER);
                    self.hash(Field::OriginalSource.len(self.family), u32::MAX, seed, register);
                }
                Field::TaggedSlot => {
                    self.meta(libc::NFT_META_PRIORITY, NFTNL_EXPR_META_DREG, SPARE_REGISTER);
                    self.hash(4, tags::SLOTS, tags::SEED, register);
                }
                Field::Source | Field::Destination | Field::Port | Field::Raw { .. } => {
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

    /// Hashes `len` bytes of the spare register into `register`.
    fn hash(&mut self, len: u32, modulus: u32, seed: u32, register: u32) {
        let attributes = [
            (NFTNL_EXPR_HASH_SREG, U32(SPARE_REGISTER)),
            (NFTNL_EXPR_HASH_DREG, U32(register)),
            (NFTNL_EXPR_HASH_LEN, U32(len)),
            (NFTNL_EXPR_HASH_MODULUS, U32(modulus)),
            (NFTNL_EXPR_HASH_SEED, U32(seed)),
        ];
        self.add(c"hash", attributes);
    }

    /// Writes an address, and keeps the IP, TCP and UDP checksums right.
    fn store(&mut self, field: Field) {
        let header_checksum = self.family.pick(libc::NFT_PAYLOAD_CSUM_INET, libc::NFT_PAYLOAD_CSUM_NONE);
        let attributes = [
            (NFTNL_EXPR_PAYLOAD_SREG, U32(REGISTER)),
            (NFTNL_EXPR_PAYLOAD_CSUM_TYPE, code(header_checksum)),
            (NFTNL_EXPR_PAYLOAD_CSUM_OFFSET, U32(self.family.pick(IPV4_CHECKSUM_OFFSET, 0))),
            (NFTNL_EXPR_PAYLOAD_FLAGS, U32(CSUM_L4_PSEUDO_HEADER)),
        ];
        self.payload(field, &attributes);
    }

    fn payload(&mut self, field: Field, more: &[(u32, Attribute<'_>)]) {
        let (source, destination) = address_offsets(self.family);
        let (base, offset) = match field {
            Field::Port => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2),
            Field::Raw { offset, .. } => (libc::NFT_PAYLOAD_NETWORK_HEADER, offset),
            Field::Source => (libc::NFT_PAYLOAD_NETWORK_HEADER, source),
            _ => (libc::NFT_PAYLOAD_NETWORK_HEADER, destination),
        };
        self.payload_at(base, offset, field.len(self.family), more);
    }

    fn payload_at(&mut self, base: i32, offset: u32, len: u32, more: &[(u32, Attribute<'_>)]) {
        let place = [
            (NFTNL_EXPR_PAYLOAD_BASE, code(base)),
            (NFTNL_EXPR_PAYLOAD_OFFSET, U32(offset)),
            (NFTNL_EXPR_PAYLOAD_LEN, U32(len)),
        ];
        self.add(c"payload", place.into_iter().chain(more.iter().copied()));
    }

    fn meta(&mut self, key: i32, direction: u32, register: u32) {
        self.add(c"meta", [(NFTNL_EXPR_META_KEY, code(key)), (direction, U32(register))]);
    }

    fn compare(&mut self, equal: bool, value: &[u8]) {
        self.compare_by(if equal { libc::NFT_CMP_EQ } else { libc::NFT_CMP_NEQ }, value);
    }

    fn compare_by(&mut self, operator: i32, value: &[u8]) {
        let operator = (NFTNL_EXPR_CMP_OP, code(operator));
        self.add(c"cmp", [(NFTNL_EXPR_CMP_SREG, U32(REGISTER)), operator, (NFTNL_EXPR_CMP_DATA, Register(value))]);
    }

    fn mask(&mut self, and: &[u8], xor: &[u8]) {
        let attributes = [
            (NFTNL_EXPR_BITWISE_SREG, U32(REGISTER)),
            (NFTNL_EXPR_BITWISE_DREG, U32(REGISTER)),
            (NFTNL_EXPR_BITWISE_LEN, U32(and.len() as u32)),
            (NFTNL_EXPR_BITWISE_MASK, Register(and)),
            (NFTNL_EXPR_BITWISE_XOR, Register(xor)),
        ];
        self.add(c"bitwise", attributes);
    }

    fn has_bit(&mut self, bit: u32, set: bool) {
        self.mask(&bit.to_ne_bytes(), &[0; 4]);
        self.compare(!set, &[0; 4]);
    }

    fn has_status(&mut self, bit: u32, set: bool) {
        self.add(c"ct", [(NFTNL_EXPR_CT_KEY, code(libc::NFT_CT_STATUS)), (NFTNL_EXPR_CT_DREG, U32(REGISTER))]);
        self.has_bit(bit, set);
    }

    fn within(&mut self, field: Field, range: &IpNet, inside: bool) {
        let mask = Packed::default().address(range.netmask()).0;
        self.load(&[field], REGISTER);
        self.mask(&mask, &[0; 16][..mask.len()]);
        self.compare(inside, &Packed::default().address(range.network()).0);
    }

    fn change(&mut self, key: i32, bits: u32, value: u32) {
        self.meta(key, NFTNL_EXPR_META_DREG, REGISTER);
        self.mask(&(!bits).to_ne_bytes(), &value.to_ne_bytes());
        self.meta(key, NFTNL_EXPR_META_SREG, REGISTER);
    }

    fn lookup(&mut self, Lookup(key, set): &Lookup, mode: (u32, Attribute<'_>)) {
        self.load(key, REGISTER);
        self.add(
            c"lookup",
            [(NFTNL_EXPR_LOOKUP_SREG, U32(REGISTER)), (NFTNL_EXPR_LOOKUP_SET, Text(&set.name())), mode],
        );
    }

    fn dynset(&mut self, operation: i32, Lookup(key, set): &Lookup, value: Option<Field>, seconds: Option<u32>) {
        let value_register = self.load(key, REGISTER);
        self.load(value.as_slice(), value_register);
        let name = set.name();
        let attributes = [
            (NFTNL_EXPR_DYNSET_OP, code(operation)),
            (NFTNL_EXPR_DYNSET_SET_NAME, Text(&name)),
            (NFTNL_EXPR_DYNSET_SREG_KEY, U32(REGISTER)),
        ];
        let value = value.map(|_| (NFTNL_EXPR_DYNSET_SREG_DATA, U32(value_register)));
        let timeout = seconds.map(|seconds| (NFTNL_EXPR_DYNSET_TIMEOUT, U64(u64::from(seconds) * 1000)));
        self.add(c"dynset", attributes.into_iter().chain(value).chain(timeout));
    }

    fn dnat(&mut self, port_register: Option<u32>) {
        let attributes = [
            (NFTNL_EXPR_NAT_TYPE, code(libc::NFT_NAT_DNAT)),
            (NFTNL_EXPR_NAT_FAMILY, code(nfproto(self.family))),
            (NFTNL_EXPR_NAT_REG_ADDR_MIN, U32(REGISTER)),
        ];
        let port = port_register.map(|register| (NFTNL_EXPR_NAT_REG_PROTO_MIN, U32(register)));
        self.add(c"nat", attributes.into_iter().chain(port));
    }

    fn reject(&mut self, kind: i32, icmp_code: u8) {
        self.add(c"reject", [(NFTNL_EXPR_REJECT_TYPE, code(kind)), (NFTNL_EXPR_REJECT_CODE, U8(icmp_code))]);
    }
}
