//! Lets a UDP datagram from the tunnel be fragmented to fit its pod. The sender's `dup` has set its DF bit.
//!
//! Recent kernels let a rule change that bit only at a device's ingress, which takes a table of the family netdev.

use model::Protocol;
use nfnetlink::Request;
use nix::libc;

use super::super::batch::{Batch, SIGNED};
use super::super::kernel::nfta;
use super::super::syntax::Chain;
use super::super::syntax::Statement::{AllowFragmenting, IsIpv4, ProtocolIs};
use super::super::{Error, Kernel};
use crate::node::tunnel::Device;

const TABLE: &str = "fairlead-tunnel";

fn add_to(batch: &mut Batch, device: &str) {
    batch.add_ingress_chain(
        &Chain::plain(device, vec![vec![IsIpv4, ProtocolIs(Protocol::Udp), AllowFragmenting]]),
        device,
    );
}

impl Kernel {
    /// Whether a chain may name a device that is not there, as it may from Linux 6.16 on. On an older kernel the table
    /// would keep a saved ruleset from loading at boot.
    pub fn can_have_ingress_table(&mut self) -> bool {
        let mut batch = Batch::for_devices(TABLE);
        batch.add_table();
        add_to(&mut batch, "fairlead-trial");
        self.try_out(batch).is_ok_and(|refusals| refusals.is_empty())
    }

    /// Returns whether it was missing or altered.
    pub fn ensure_ingress_table(&mut self) -> Result<bool, Error> {
        let mut signed = Vec::new();
        self.socket.dump(&request(libc::NFT_MSG_GETRULE), |rule| {
            signed.push(rule.attributes().get(nfta::RULE_USER_DATA).is_some_and(|it| it.bytes().starts_with(&SIGNED)));
        })?;
        if signed == [true; Device::ALL.len()] {
            return Ok(false);
        }
        let mut batch = Batch::for_devices(TABLE);
        batch.add_table();
        batch.delete_table();
        batch.add_table();
        Device::ALL.into_iter().for_each(|device| add_to(&mut batch, &device.name()));
        self.commit(batch)
    }

    /// Returns whether there was one.
    pub fn remove_ingress_table(&mut self) -> Result<bool, Error> {
        let mut batch = Batch::for_devices(TABLE);
        if self.socket.ask(&request(libc::NFT_MSG_GETTABLE), |_| Some(())).is_ok() {
            batch.delete_table();
        }
        self.commit(batch)
    }
}

fn request(command: i32) -> Request {
    Request::new(libc::NFNL_SUBSYS_NFTABLES as u8, command as u8, libc::NFPROTO_NETDEV as u8).text(nfta::TABLE, TABLE)
}
