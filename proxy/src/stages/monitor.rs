//! Word of other programs' writes to nftables, for the modes whose rules live there.

use std::os::fd::{AsFd, OwnedFd};

use model::{Family, PerFamily};
use nfnetlink::{Error, Message, Request, Socket};
use nix::libc;

use super::Drift;

const NOTIFICATIONS: u32 = libc::NFNLGRP_NFTABLES as u32;
const GENERATION: u16 = 1;
const GENERATION_PROGRAM: u16 = 3;
/// Room for a neighbour's commit of some 20,000 elements, as an overflow costs a read-back.
const QUEUE_LEN: usize = 2 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touched {
    #[default]
    No,
    /// Only another program's rules have changed, in a chain that is shared with it.
    Beside,
    /// Notifications were lost.
    Perhaps,
    Yes,
}

/// Shared by both families, because the kernel has one generation counter and one stream of notifications.
pub struct Monitor {
    listener: Socket,
    asker: Socket,
    concern: fn(&Message<'_>, Family) -> Touched,
    touched: PerFamily<Touched>,
    /// The port of the last program that surely touched a family, and its name once its commit has ended.
    writers: PerFamily<Option<(u32, Option<String>)>>,
    own_commits: u32,
    /// How many commits others had made when each family was last compared.
    compared_at: PerFamily<Option<u32>>,
}

impl Monitor {
    pub fn open(concern: fn(&Message<'_>, Family) -> Touched) -> Result<Self, Error> {
        let mut listener = Socket::open()?;
        listener.set_queue_len(QUEUE_LEN)?;
        listener.subscribe(NOTIFICATIONS, true)?;
        let (touched, writers, compared_at) = Default::default();
        Ok(Self { listener, asker: Socket::open()?, concern, touched, writers, own_commits: 0, compared_at })
    }

    /// Becomes readable when any program commits. It is only to be waited on, not read.
    pub fn notifications(&self) -> Option<OwnedFd> {
        self.listener.as_fd().try_clone_to_owned().ok()
    }

    /// Runs `commit`, which returns the netlink port that it wrote from if it succeeded.
    ///
    /// The echo of a large commit would slow it and overflow the queue. So nobody listens to one, and the generation
    /// counter tells whether another program wrote meanwhile.
    pub fn own<E: From<Error>>(&mut self, is_large: bool, commit: impl FnOnce() -> Result<u32, E>) -> Result<(), E> {
        let before = is_large.then(|| self.foreign_commits()).transpose()?;
        if is_large {
            self.listener.subscribe(NOTIFICATIONS, false)?;
        }
        let result = commit();
        self.own_commits = self.own_commits.wrapping_add(result.is_ok().into());
        if is_large {
            self.listener.subscribe(NOTIFICATIONS, true)?;
            if self.foreign_commits().ok() != before {
                self.lost_some();
            }
        } else {
            self.listen(result.as_ref().ok().copied());
        }
        result.map(drop)
    }

    /// [`Touched::Beside`] is told once.
    pub fn touched(&mut self, family: Family) -> Touched {
        self.listen(None);
        let touched = self.touched[family];
        if touched == Touched::Beside {
            self.touched[family] = Touched::No;
        }
        touched
    }

    /// As [`Self::touched`], for a stage's look. A thorough one suspects any commit by another program.
    pub fn drift(&mut self, family: Family, thorough: bool) -> Drift {
        match self.touched(family) {
            Touched::Yes => Drift::Damaged,
            Touched::Perhaps => Drift::Suspected,
            _ if thorough && self.is_worth_comparing(family) => Drift::Suspected,
            _ => Drift::None,
        }
    }

    /// The name of the program that last changed the family's rules. It is told once.
    pub fn take_writer(&mut self, family: Family) -> Option<String> {
        self.writers[family].take()?.1
    }

    /// Without a commit by another program, the contents cannot have changed.
    pub fn is_worth_comparing(&mut self, family: Family) -> bool {
        self.foreign_commits().ok().is_none_or(|now| self.compared_at[family] != Some(now))
    }

    /// Call just before reading the family's rules back.
    pub fn comparing(&mut self, family: Family) {
        self.compared_at[family] = self.foreign_commits().ok();
        self.listen(None);
        self.touched[family] = Touched::No;
    }

    fn listen(&mut self, own_port: Option<u32>) {
        let lost = self.listener.notifications(|message| {
            for family in Family::ALL.into_iter().filter(|_| Some(message.sender) != own_port) {
                let touched = (self.concern)(&message, family);
                self.touched[family] = self.touched[family].max(touched);
                match &mut self.writers[family] {
                    Some((port, name))
                        if *port == message.sender && i32::from(message.command()) == libc::NFT_MSG_NEWGEN =>
                    {
                        *name = message.attributes().get(GENERATION_PROGRAM).and_then(|it| it.text()).map(Into::into);
                    }
                    writer if touched == Touched::Yes => *writer = Some((message.sender, None)),
                    _ => {}
                }
            }
        });
        if lost.unwrap_or(true) {
            self.lost_some();
        }
    }

    fn lost_some(&mut self) {
        self.touched = PerFamily::from_fn(|family| self.touched[family].max(Touched::Perhaps));
    }

    fn foreign_commits(&mut self) -> Result<u32, Error> {
        Ok(generation(&mut self.asker)?.wrapping_sub(self.own_commits))
    }
}

pub fn generation(socket: &mut Socket) -> Result<u32, Error> {
    let request = Request::new(libc::NFNL_SUBSYS_NFTABLES as u8, libc::NFT_MSG_GETGEN as u8, 0);
    socket.ask(&request, |answer| answer.attributes().get(GENERATION)?.be_u32())
}
