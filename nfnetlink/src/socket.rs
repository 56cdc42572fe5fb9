//! Sending batches and streaming dumps.

use std::io::{self, IoSliceMut};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_DUMP_INTR, NLMSG_DONE, NLMSG_ERROR};
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_NETFILTER};
use nix::libc::MSG_DONTWAIT;
use nix::sys::socket::{MsgFlags, MultiHeaders, getsockopt, recvmmsg, setsockopt, sockopt};

use crate::{Error, Message, Request};

/// The kernel fills at most 32 KiB per datagram of a dump.
const RECEIVE_BUFFER_LEN: usize = 64 * 1024;
const SEND_OVERHEAD: usize = 1024;

/// A message that the kernel refused.
#[derive(Debug)]
pub struct Refusal {
    pub sequence: u32,
    pub error: io::Error,
}

/// How a dump ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dump {
    Consistent,
    /// The objects changed meanwhile, so some may be missing or repeated.
    Interrupted,
}

/// Closing a netfilter socket waits for the kernel's pending work, so keep one open.
#[derive(Debug)]
pub struct Socket {
    inner: netlink_sys::Socket,
    buffer: Vec<u8>,
    /// What notifications of this socket's writes have as their sender.
    pub port: u32,
}

impl std::os::fd::AsFd for Socket {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Socket {
    pub fn open() -> Result<Self, Error> {
        Self::open_for(NETLINK_NETFILTER)
    }

    /// For IPVS, the one part of netfilter that speaks generic netlink.
    pub fn open_generic() -> Result<Self, Error> {
        Self::open_for(NETLINK_GENERIC)
    }

    fn open_for(protocol: isize) -> Result<Self, Error> {
        let open = || {
            let mut inner = netlink_sys::Socket::new(protocol)?;
            let port = inner.bind_auto()?.port_number();
            // Otherwise each error quotes the whole message that caused it.
            inner.set_cap_ack(true)?;
            Ok(Self { inner, port, buffer: vec![0; RECEIVE_BUFFER_LEN] })
        };
        open().map_err(Error::during("open a socket"))
    }

    /// Sends `messages` as one datagram, which an nftables batch must be, and returns the refused ones.
    ///
    /// The kernel handles them inside the system call, so no acknowledgement is needed to know the outcome.
    pub fn submit(&mut self, messages: &[u8]) -> Result<Vec<Refusal>, Error> {
        self.room_for(messages.len())?;
        self.inner.send(messages, 0).map_err(Error::during("send a batch"))?;
        let mut refusals = Vec::new();
        // When there are more refusals than the queue holds, the first ones are still there to read.
        self.notifications(|message| {
            let error = message.error().filter(|_| message.kind == NLMSG_ERROR);
            refusals.extend(error.map(|error| Refusal { sequence: message.sequence, error }));
        })?;
        Ok(refusals)
    }

    /// Sends one request that has no answer but a refusal.
    pub fn tell(&mut self, request: &Request, flags: u16) -> Result<(), Error> {
        let mut bytes = Vec::new();
        request.append_to(&mut bytes, flags);
        self.submit(&bytes)?.pop().map_or(Ok(()), |refusal| Err(Error::during("make a change")(refusal.error)))
    }

    /// Calls `visit` with each object that `request` selects.
    pub fn dump(&mut self, request: &Request, mut visit: impl FnMut(Message<'_>)) -> Result<Dump, Error> {
        let each = |message: Message<'_>| {
            visit(message);
            ControlFlow::Continue(())
        };
        Ok(self.dump_until(request, each)?.unwrap_or(Dump::Interrupted))
    }

    /// The same, but `None` if `visit` breaks off. The socket is then still in that dump, and must be dropped.
    pub fn dump_until(
        &mut self,
        request: &Request,
        mut visit: impl FnMut(Message<'_>) -> ControlFlow<()>,
    ) -> Result<Option<Dump>, Error> {
        self.send(request, NLM_F_DUMP)?;
        let mut outcome = Dump::Consistent;
        loop {
            let datagram = self.receive(0).map_err(Error::during("read a dump"))?;
            for message in Message::split(datagram) {
                if message.flags & NLM_F_DUMP_INTR != 0 {
                    outcome = Dump::Interrupted;
                }
                if matches!(message.kind, NLMSG_DONE | NLMSG_ERROR) {
                    return message.error().map_or(Ok(Some(outcome)), |error| Err(Error::during("dump")(error)));
                }
                if visit(message).is_break() {
                    return Ok(None);
                }
            }
        }
    }

    /// Sends a request that has `count` answers, or else fewer and an error. Together they must fit 64 KiB.
    pub fn ask_for_several(
        &mut self,
        request: &Request,
        count: usize,
        mut visit: impl FnMut(Message<'_>),
    ) -> Result<(), Error> {
        self.send(request, 0)?;
        let room = RECEIVE_BUFFER_LEN / count.max(1);
        let mut places = Vec::from_iter(self.buffer.chunks_exact_mut(room).take(count).map(|it| [IoSliceMut::new(it)]));
        let mut headers = MultiHeaders::<()>::preallocate(count, None);
        let answers = recvmmsg(self.inner.as_raw_fd(), &mut headers, &mut places, MsgFlags::MSG_DONTWAIT, None);
        let lengths = Vec::from_iter(
            answers.map_err(|errno| Error::during("read an answer")(errno.into()))?.map(|answer| answer.bytes),
        );
        let mut answers =
            self.buffer.chunks(room).zip(lengths).map(|(it, length)| Message::split(&it[..length]).next());
        for _ in 0..count {
            let message =
                answers.next().flatten().ok_or(io::ErrorKind::InvalidData.into()).map_err(Error::during("query"))?;
            match message.error().filter(|_| message.kind == NLMSG_ERROR) {
                Some(error) => return Err(Error::during("query")(error)),
                None => visit(message),
            }
        }
        Ok(())
    }

    /// Sends a request that has one answer, and reads that with `parse`.
    pub fn ask<T>(&mut self, request: &Request, parse: impl FnOnce(Message<'_>) -> Option<T>) -> Result<T, Error> {
        self.send(request, 0)?;
        let datagram = self.receive(0).map_err(Error::during("read an answer"))?;
        let answer = match Message::split(datagram).next() {
            Some(message) if message.kind == NLMSG_ERROR => message.error().map(Err),
            message => message.and_then(parse).map(Ok),
        };
        answer.unwrap_or(Err(io::ErrorKind::InvalidData.into())).map_err(Error::during("query"))
    }

    /// Starts or stops receiving the notifications of a multicast group.
    pub fn subscribe(&mut self, group: u32, on: bool) -> Result<(), Error> {
        let result = if on { self.inner.add_membership(group) } else { self.inner.drop_membership(group) };
        result.map_err(Error::during("subscribe to notifications"))
    }

    /// Lets about this many bytes of notifications wait. Memory is taken only while they do.
    pub fn set_queue_len(&mut self, length: usize) -> Result<(), Error> {
        setsockopt(&self.inner, sockopt::RcvBufForce, &length)
            .or_else(|_| setsockopt(&self.inner, sockopt::RcvBuf, &length))
            .map_err(|errno| Error::during("enlarge the receive buffer")(errno.into()))
    }

    /// Calls `visit` with each waiting notification. Returns whether the queue overflowed and lost some.
    pub fn notifications(&mut self, mut visit: impl FnMut(Message<'_>)) -> Result<bool, Error> {
        let mut overflowed = false;
        loop {
            match self.receive(MSG_DONTWAIT) {
                Ok(datagram) => Message::split(datagram).for_each(&mut visit),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(overflowed),
                Err(error) if error.raw_os_error() == Some(nix::libc::ENOBUFS) => overflowed = true,
                Err(error) => return Err(Error::during("read from the kernel")(error)),
            }
        }
    }

    fn send(&mut self, request: &Request, flags: u16) -> Result<(), Error> {
        let mut bytes = Vec::new();
        request.append_to(&mut bytes, flags);
        self.inner.send(&bytes, 0).map(drop).map_err(Error::during("send a request"))
    }

    fn receive(&mut self, flags: i32) -> io::Result<&[u8]> {
        loop {
            match self.inner.recv(&mut &mut self.buffer[..], flags) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|length| &self.buffer[..length]),
            }
        }
    }

    /// Makes room for a datagram of `length` bytes if it may, and returns the length of the longest that now fits.
    pub fn room_for(&self, length: usize) -> Result<usize, Error> {
        let needed = length + SEND_OVERHEAD;
        let enlarge = || {
            let size = getsockopt(&self.inner, sockopt::SndBuf)?;
            if size >= needed {
                return Ok(size);
            }
            // Forcing needs real root. In a user namespace the plain option goes up to net.core.wmem_max.
            setsockopt(&self.inner, sockopt::SndBufForce, &needed)
                .or_else(|_| setsockopt(&self.inner, sockopt::SndBuf, &needed))?;
            Ok(getsockopt(&self.inner, sockopt::SndBuf)?)
        };
        enlarge().map(|size| size.saturating_sub(SEND_OVERHEAD)).map_err(Error::during("enlarge the send buffer"))
    }
}
