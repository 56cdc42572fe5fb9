//! Building requests and reading replies.

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader, NlasIterator,
};

const NETLINK_HEADER_LEN: usize = 16;
/// Family, version and resource id.
const NETFILTER_HEADER_LEN: usize = 4;

/// A request under construction.
#[derive(Clone, Debug)]
pub struct Request {
    kind: u16,
    family: u8,
    attributes: Vec<u8>,
}

impl Request {
    pub fn new(subsystem: u8, command: u8, family: u8) -> Self {
        Self { kind: u16::from_be_bytes([subsystem, command]), family, attributes: Vec::new() }
    }

    /// Generic netlink's header has the same size, with the command where netfilter's has the family.
    pub fn generic(family_id: u16, command: u8) -> Self {
        Self { kind: family_id, family: command, attributes: Vec::new() }
    }

    pub fn attribute(mut self, kind: u16, value: &[u8]) -> Self {
        let attribute = DefaultNla::new(kind, value.to_vec());
        let start = self.attributes.len();
        self.attributes.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.attributes[start..]);
        self
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.attribute(kind, &[value.as_bytes(), b"\0"].concat())
    }

    /// Adds one attribute that holds those which `fill` adds.
    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let inner = fill(Self::new(0, 0, 0));
        self.attribute(kind | NLA_F_NESTED, &inner.attributes)
    }

    /// Adds attributes exactly as another message held them.
    pub fn copy(mut self, attributes: Attributes<'_>) -> Self {
        self.attributes.extend_from_slice(attributes.0);
        self
    }

    pub fn append_to(&self, out: &mut Vec<u8>, flags: u16) {
        self.append_numbered(out, flags, 0);
    }

    /// A refusal of it comes with this `sequence`.
    pub fn append_numbered(&self, out: &mut Vec<u8>, flags: u16, sequence: u32) {
        let length = NETLINK_HEADER_LEN + NETFILTER_HEADER_LEN + self.attributes.len();
        let mut header = NetlinkHeader::default();
        header.length = length as u32;
        header.message_type = self.kind;
        header.flags = NLM_F_REQUEST | flags;
        header.sequence_number = sequence;
        let start = out.len();
        out.resize(start + NETLINK_HEADER_LEN, 0);
        header.emit(&mut out[start..]);
        out.extend([self.family, 0, 0, 0]);
        out.extend(&self.attributes);
    }
}

/// One message from the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub(crate) kind: u16,
    pub(crate) flags: u16,
    pub(crate) sequence: u32,
    /// For a notification, the socket whose request caused it.
    pub sender: u32,
    pub(crate) payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub(crate) fn split(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let buffer = NetlinkBuffer::new_checked(datagram).ok()?;
            let length = buffer.length() as usize;
            let message = Self {
                kind: buffer.message_type(),
                flags: buffer.flags(),
                sequence: buffer.sequence_number(),
                sender: buffer.port_number(),
                payload: datagram.get(NETLINK_HEADER_LEN..length)?,
            };
            datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some(message)
        })
    }

    pub fn command(&self) -> u8 {
        self.kind.to_be_bytes()[1]
    }

    pub fn family(&self) -> Option<u8> {
        self.payload.first().copied()
    }

    pub fn attributes(&self) -> Attributes<'a> {
        Attributes(self.payload.get(NETFILTER_HEADER_LEN..).unwrap_or_default())
    }

    /// The error that an `NLMSG_ERROR` or `NLMSG_DONE` message carries, if any.
    pub(crate) fn error(&self) -> Option<std::io::Error> {
        let code = i32::from_ne_bytes(*self.payload.first_chunk()?);
        (code < 0).then(|| std::io::Error::from_raw_os_error(-code))
    }
}

/// A run of attributes, or the value of one, read in place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn iter(self) -> impl Iterator<Item = (u16, Attributes<'a>)> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|attribute| {
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            (kind, Attributes(&attribute.into_inner()[4..length]))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn array<const N: usize>(self) -> Option<[u8; N]> {
        self.0.try_into().ok()
    }

    pub fn be_u32(self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn text(self) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.0).ok()?.to_str().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_reads_back_as_it_was_built() {
        let mut bytes = Vec::new();
        let request = Request::new(10, 7, 2).text(1, "odd").nested(2, |inner| inner.attribute(5, &[0, 0, 1, 0]));
        request.append_to(&mut bytes, 0);
        request.append_to(&mut bytes, 0);

        let messages: Vec<_> = Message::split(&bytes).collect();
        assert_eq!(messages.len(), 2);
        assert_eq!((messages[1].command(), messages[1].family()), (7, Some(2)));
        let attributes = messages[1].attributes();
        assert_eq!(attributes.get(1).and_then(Attributes::text), Some("odd"));
        assert_eq!(attributes.get(2).and_then(|inner| inner.get(5)?.be_u32()), Some(256));
    }
}
