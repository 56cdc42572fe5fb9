//! Safe types over libnftnl, which encodes every nftables message that Fairlead writes.
//!
//! The `nftnl` crate's own safe layer has no maps, concatenations, `numgen`, `fib` or `dynset`, and sends a large
//! batch in pieces, which the kernel aborts.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;

use nftnl::nftnl_sys as sys;
use sys::libc::nlmsghdr;

/// libnftnl writes without bounds checks. No object here exceeds one 64 KiB attribute and its headers.
const SCRATCH_LEN: usize = 128 * 1024;

/// The longest element takes about 330 bytes (a key and a 256-byte chain name), so these fit one attribute.
pub const MAX_ELEMENTS: usize = 192;
/// The kernel's own limit, which also keeps a rule within the scratch space.
const MAX_EXPRESSIONS: usize = 128;
/// Names, user data and register values are all at most this long. libnftnl copies some into fixed arrays.
const MAX_VALUE_LEN: usize = 256;
const MAX_REGISTER_LEN: usize = 64;

/// An attribute's value. Callers pair it with an attribute of that type.
#[derive(Clone, Copy, Debug)]
pub enum Attribute<'a> {
    U8(u8),
    U32(u32),
    U64(u64),
    Text(&'a str),
    Register(&'a [u8]),
    Bytes(&'a [u8]),
}

impl Attribute<'_> {
    fn pass(self, set: impl FnOnce(*const c_void, u32)) {
        let text;
        // Numbers go in a zeroed, aligned word, so that libnftnl stays in bounds even if it reads a wider type.
        let mut word = Word([0; 8]);
        let (bytes, limit): (&[u8], _) = match self {
            Self::U8(number) => (word.holding(&[number]), 1),
            Self::U32(number) => (word.holding(&number.to_ne_bytes()), 4),
            Self::U64(number) => (word.holding(&number.to_ne_bytes()), 8),
            Self::Register(bytes) => (bytes, MAX_REGISTER_LEN),
            Self::Bytes(bytes) => (bytes, MAX_VALUE_LEN),
            Self::Text(value) => {
                text = CString::new(value).unwrap_or_default();
                (text.as_bytes_with_nul(), MAX_VALUE_LEN)
            }
        };
        assert!(bytes.len() <= limit, "an nftables attribute of {} bytes", bytes.len());
        set(bytes.as_ptr().cast(), bytes.len() as u32);
    }
}

#[repr(align(8))]
struct Word([u8; 8]);

impl Word {
    fn holding(&mut self, bytes: &[u8]) -> &[u8] {
        self.0[..bytes.len()].copy_from_slice(bytes);
        &self.0[..bytes.len()]
    }
}

/// Declares an owner of one libnftnl object, with the count of the children that it has taken over.
macro_rules! object {
    ($name:ident, $raw:ident, $alloc:ident($($argument:ident)?), $set:ident, $free:ident) => {
        pub struct $name(NonNull<sys::$raw>, #[allow(dead_code, reason = "only some objects have children")] usize);

        impl $name {
            pub fn new($($argument: &CStr)?) -> Self {
                // SAFETY: the allocator takes nothing, or a terminated string that it only reads.
                let raw = unsafe { sys::$alloc($($argument.as_ptr())?) };
                Self(NonNull::new(raw).expect("libnftnl is out of memory, or too old"), 0)
            }

            pub fn with(self, attribute: impl Into<u32>, value: Attribute<'_>) -> Self {
                // SAFETY: the object is live, and libnftnl copies from `data` only within the bounds `pass` keeps.
                value.pass(|data, length| unsafe { sys::$set(self.0.as_ptr(), attribute.into() as u16, data, length); });
                self
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this is the only owner; a parent that takes the object over forgets this value.
                unsafe { sys::$free(self.0.as_ptr()) }
            }
        }
    };
}

object!(Table, nftnl_table, nftnl_table_alloc(), nftnl_table_set_data, nftnl_table_free);
object!(Chain, nftnl_chain, nftnl_chain_alloc(), nftnl_chain_set_data, nftnl_chain_free);
object!(Rule, nftnl_rule, nftnl_rule_alloc(), nftnl_rule_set_data, nftnl_rule_free);
object!(Set, nftnl_set, nftnl_set_alloc(), nftnl_set_set_data, nftnl_set_free);
object!(Element, nftnl_set_elem, nftnl_set_elem_alloc(), nftnl_set_elem_set, nftnl_set_elem_free);
object!(Expression, nftnl_expr, nftnl_expr_alloc(name), nftnl_expr_set, nftnl_expr_free);

impl Rule {
    pub fn push(&mut self, expression: Expression) {
        assert!(self.1 < MAX_EXPRESSIONS, "a rule with too many expressions");
        self.1 += 1;
        // SAFETY: both are live, and the rule frees the expression from now on.
        unsafe { sys::nftnl_rule_add_expr(self.0.as_ptr(), std::mem::ManuallyDrop::new(expression).0.as_ptr()) }
    }
}

impl Element {
    pub fn count(&mut self) {
        let counter = std::mem::ManuallyDrop::new(Expression::new(c"counter"));
        // SAFETY: both are live. For this attribute libnftnl takes the pointer itself, and frees it with the element.
        unsafe {
            sys::nftnl_set_elem_set(self.0.as_ptr(), sys::NFTNL_SET_ELEM_EXPR as u16, counter.0.as_ptr().cast(), 0)
        };
    }
}

impl Set {
    pub fn count(&mut self) {
        let counter = std::mem::ManuallyDrop::new(Expression::new(c"counter"));
        // SAFETY: both are live, and the set frees the expression from now on.
        unsafe { sys::nftnl_set_add_expr(self.0.as_ptr(), counter.0.as_ptr()) }
    }

    pub fn push(&mut self, element: Element) {
        assert!(!self.is_full(), "too many elements for one message");
        self.1 += 1;
        // SAFETY: both are live, and the set frees the element from now on.
        unsafe { sys::nftnl_set_elem_add(self.0.as_ptr(), std::mem::ManuallyDrop::new(element).0.as_ptr()) }
    }

    pub fn is_full(&self) -> bool {
        self.1 == MAX_ELEMENTS
    }
}

/// What a message carries.
pub enum Payload<'a> {
    Table(&'a Table),
    Chain(&'a Chain),
    Rule(&'a Rule),
    Set(&'a Set),
    Elements(&'a Set),
}

pub struct Header {
    pub command: u16,
    pub family: u16,
    pub flags: u16,
    pub sequence: u32,
}

/// Space, aligned for a netlink header, in which libnftnl builds one message at a time.
pub struct Encoder(Vec<u32>);

thread_local! {
    /// Clearing new space would take longer than a small commit does.
    static SPARE: std::cell::Cell<Vec<u32>> = const { std::cell::Cell::new(Vec::new()) };
}

impl Drop for Encoder {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            SPARE.set(std::mem::take(&mut self.0));
        }
    }
}

impl Encoder {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn begin(&mut self) -> &[u8] {
        // SAFETY: the scratch space is aligned and far larger than this fixed message.
        self.built(|buffer| unsafe { sys::nftnl_batch_begin(buffer, 0) })
    }

    pub fn end(&mut self) -> &[u8] {
        // SAFETY: as in `begin`.
        self.built(|buffer| unsafe { sys::nftnl_batch_end(buffer, 0) })
    }

    pub fn message(&mut self, header: &Header, payload: &Payload<'_>) -> &[u8] {
        // SAFETY: the objects are live, and the limits above keep each within the scratch space.
        self.built(|buffer| unsafe {
            let message =
                sys::nftnl_nlmsg_build_hdr(buffer, header.command, header.family, header.flags, header.sequence);
            match payload {
                Payload::Table(table) => sys::nftnl_table_nlmsg_build_payload(message, table.0.as_ptr()),
                Payload::Chain(chain) => sys::nftnl_chain_nlmsg_build_payload(message, chain.0.as_ptr()),
                Payload::Rule(rule) => sys::nftnl_rule_nlmsg_build_payload(message, rule.0.as_ptr()),
                Payload::Set(set) => sys::nftnl_set_nlmsg_build_payload(message, set.0.as_ptr()),
                Payload::Elements(set) => sys::nftnl_set_elems_nlmsg_build_payload(message, set.0.as_ptr()),
            }
            message
        })
    }

    fn built(&mut self, build: impl FnOnce(*mut std::ffi::c_char) -> *mut nlmsghdr) -> &[u8] {
        if self.0.is_empty() {
            self.0 = SPARE.take();
            self.0.resize(SCRATCH_LEN / 4, 0);
        }
        build(self.0.as_mut_ptr().cast());
        // A netlink header begins with the message's length.
        let words = &self.0[..self.0[0].div_ceil(4) as usize];
        // SAFETY: initialised words are valid as bytes, and the length is theirs.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) }
    }
}
