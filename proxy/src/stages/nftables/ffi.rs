//! What the `nftnl` crate's safe layer lacks, as safe types over libnftnl.
//!
//! It has no maps, concatenations or 32-bit registers, and no `numgen`, `fib`, `hash` or `dynset`. Its batch asks for an
//! answer to every message, and is sent in pieces, which the kernel aborts.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;

use nftnl::{MsgType, NlMsg, ProtoFamily, nftnl_sys as sys};
use nix::libc;

/// libnftnl writes without bounds checks. No object here exceeds one 64 KiB attribute and its headers.
const SCRATCH_LEN: usize = 128 * 1024;

/// The longest element takes about 330 bytes (a key and a 256-byte chain name), so these fit one attribute.
pub const MAX_ELEMENTS: usize = 192;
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

object!(Set, nftnl_set, nftnl_set_alloc(), nftnl_set_set_data, nftnl_set_free);
object!(Element, nftnl_set_elem, nftnl_set_elem_alloc(), nftnl_set_elem_set, nftnl_set_elem_free);
object!(Expression, nftnl_expr, nftnl_expr_alloc(name), nftnl_expr_set, nftnl_expr_free);

/// An expression by its name and attributes.
pub struct Custom<'a>(pub &'a CStr, pub &'a [(u32, Attribute<'a>)]);

impl Custom<'_> {
    /// For a parent, which frees it from now on.
    fn give_away(&self) -> NonNull<sys::nftnl_expr> {
        let expression = self.1.iter().fold(Expression::new(self.0), |it, (kind, value)| it.with(*kind, *value));
        std::mem::ManuallyDrop::new(expression).0
    }
}

impl nftnl::expr::Expression for Custom<'_> {
    fn to_expr(&self, _: &nftnl::Rule<'_>) -> NonNull<sys::nftnl_expr> {
        self.give_away()
    }
}

impl Element {
    pub fn attach(&mut self, expression: Custom<'_>) {
        let expression = expression.give_away().as_ptr();
        // SAFETY: both are live. For this attribute libnftnl takes the pointer itself, and frees it with the element.
        unsafe { sys::nftnl_set_elem_set(self.0.as_ptr(), sys::NFTNL_SET_ELEM_EXPR as u16, expression.cast(), 0) };
    }
}

impl Set {
    pub fn attach(&mut self, expression: Custom<'_>) {
        // SAFETY: both are live, and the set frees the expression from now on.
        unsafe { sys::nftnl_set_add_expr(self.0.as_ptr(), expression.give_away().as_ptr()) }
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

pub enum SetMessage<'a> {
    Declaration(&'a Set, ProtoFamily),
    Elements(&'a Set, ProtoFamily),
}

// SAFETY: the limits above keep a message within `nft_nlmsg_maxsize`, which is the room that the caller must give.
unsafe impl NlMsg for SetMessage<'_> {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, action: MsgType) {
        let (Self::Declaration(set, family) | Self::Elements(set, family)) = self;
        let (command, flags) = match (self, action) {
            (Self::Declaration(..), MsgType::Add) => (libc::NFT_MSG_NEWSET, libc::NLM_F_CREATE),
            (Self::Declaration(..), MsgType::Del) => (libc::NFT_MSG_DELSET, 0),
            (Self::Elements(..), MsgType::Add) => (libc::NFT_MSG_NEWSETELEM, libc::NLM_F_CREATE),
            (Self::Elements(..), MsgType::Del) => (libc::NFT_MSG_DELSETELEM, 0),
        };
        // SAFETY: the set is live, and the buffer has room.
        unsafe {
            let header =
                sys::nftnl_nlmsg_build_hdr(buffer.cast(), command as u16, *family as u16, flags as u16, sequence);
            match self {
                Self::Declaration(..) => sys::nftnl_set_nlmsg_build_payload(header, set.0.as_ptr()),
                Self::Elements(..) => sys::nftnl_set_elems_nlmsg_build_payload(header, set.0.as_ptr()),
            }
        }
    }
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
        unsafe { sys::nftnl_batch_begin(self.scratch().cast(), 0) };
        self.built()
    }

    pub fn end(&mut self) -> &[u8] {
        // SAFETY: as in `begin`.
        unsafe { sys::nftnl_batch_end(self.scratch().cast(), 0) };
        self.built()
    }

    /// Only a refusal of it is answered.
    pub fn message(&mut self, object: &dyn NlMsg, sequence: u32, action: MsgType) -> &[u8] {
        // SAFETY: the scratch space is aligned, and longer than `nft_nlmsg_maxsize`.
        unsafe { object.write(self.scratch(), sequence, action) };
        // A netlink header is the message's length, and then its type and flags.
        self.0[1] &= !word(0, libc::NLM_F_ACK as u16);
        self.built()
    }

    /// The last message, with an attribute that its object has no setter for.
    pub fn append(&mut self, kind: u16, value: [u8; 12]) -> &[u8] {
        let (end, value) = (self.words(), value.as_chunks().0.iter().copied().map(u32::from_ne_bytes));
        self.0[end..].iter_mut().zip([word(16, kind)].into_iter().chain(value)).for_each(|(to, from)| *to = from);
        self.0[0] = 4 * (end as u32 + 4);
        self.built()
    }

    /// It is cleared, as an old libmnl leaves padding as it finds it, and equal rules must be equal bytes.
    fn scratch(&mut self) -> *mut c_void {
        if self.0.is_empty() {
            self.0 = SPARE.take();
            self.0.resize(SCRATCH_LEN / 4, 0);
        }
        let used = self.words();
        self.0[..used].fill(0);
        self.0.as_mut_ptr().cast()
    }

    fn words(&self) -> usize {
        self.0[0].div_ceil(4) as usize
    }

    fn built(&self) -> &[u8] {
        let words = &self.0[..self.words()];
        // SAFETY: initialised words are valid as bytes, and the length is theirs.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) }
    }
}

fn word(first: u16, second: u16) -> u32 {
    let ([a, b], [c, d]) = (first.to_ne_bytes(), second.to_ne_bytes());
    u32::from_ne_bytes([a, b, c, d])
}
