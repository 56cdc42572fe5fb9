//! Moves a stream's bytes through a pipe, so that they never enter user space.

use std::cell::RefCell;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::sys::socket::{MsgFlags, recv};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

const PIPE_LEN: usize = 512 * 1024;
const SPARE_PIPES: usize = 4;

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

thread_local! {
    /// Empty pipes. A connection holds one only while it has bytes in flight.
    static SPARE: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) };
}

impl Pipe {
    fn take() -> io::Result<Self> {
        if let Some(pipe) = SPARE.with_borrow_mut(Vec::pop) {
            return Ok(pipe);
        }
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // A smaller pipe only means more system calls.
        _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_LEN as i32));
        Ok(Self { reader, writer })
    }

    fn give_back(self) {
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < SPARE_PIPES).then_some(self)));
    }
}

fn transfer(from: impl AsFd, to: impl AsFd, length: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, length, SpliceFFlags::SPLICE_F_MOVE | SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

/// Relays one direction until its end, and passes that on as a half-close.
pub async fn forward(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let mut has_urgent_data = false;
    loop {
        let fill = || {
            let pipe = Pipe::take()?;
            let result = match transfer(from, &pipe.writer, PIPE_LEN) {
                Ok(length @ 1..) => Ok(length),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
                stalled => {
                    has_urgent_data |= pass_urgent_byte(from, to);
                    if has_urgent_data { step_over_mark(from, &pipe) } else { stalled }
                }
            };
            match result {
                Ok(length) => Ok((pipe, length)),
                Err(error) => {
                    pipe.give_back();
                    Err(error)
                }
            }
        };
        let (pipe, length) = from.async_io(Interest::READABLE, fill).await?;
        let mut left = length;
        while left > 0 {
            left -= to.async_io(Interest::WRITABLE, || transfer(&pipe.reader, to, left)).await?;
        }
        pipe.give_back();
        if length == 0 {
            return SockRef::from(to).shutdown(Shutdown::Write);
        }
    }
}

/// Returns whether there was one.
fn pass_urgent_byte(from: &TcpStream, to: &TcpStream) -> bool {
    let mut byte = [0];
    let found = recv(from.as_raw_fd(), &mut byte, MsgFlags::MSG_OOB) == Ok(1);
    if found {
        _ = SockRef::from(to).send_out_of_band(&byte);
    }
    found
}

/// splice stops at an urgent mark for good, and only a plain read gets past it.
fn step_over_mark(from: &TcpStream, pipe: &Pipe) -> io::Result<usize> {
    let mut byte = [0];
    let length = recv(from.as_raw_fd(), &mut byte, MsgFlags::empty())?;
    Ok(nix::unistd::write(&pipe.writer, &byte[..length])?)
}
