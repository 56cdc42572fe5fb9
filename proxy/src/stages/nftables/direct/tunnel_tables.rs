//! The tables that come and go with the tunnel's devices, apart from the rest of the rules.
//!
//! Those of the IP families drop what the main table has not admitted. So the tunnel is shut when that table is gone, as
//! after a roll-back to a release that knows nothing of the devices.
//!
//! That of the family netdev lets a UDP datagram be fragmented to fit its pod. The sender's `dup` has set its DF bit, and
//! recent kernels let a rule change that bit only at a device's ingress.

use model::{Family, Protocol};
use nfnetlink::Request;
use nix::libc;

use super::super::batch::{Batch, SIGNED};
use super::super::chains::{DROP, RETURN};
use super::super::expressions::nfproto;
use super::super::kernel::nfta;
use super::super::syntax::Statement::{AllowFragmenting, IsIpv4, ProtocolIs};
use super::super::syntax::{Chain, HookPoint};
use super::super::{Error, Kernel, gate};
use super::hooks::{AFTER_FILTERS, from_tunnel};
use crate::node::tunnel::Device;

const TABLE: &str = "fairlead-tunnel";
/// Of each table.
const RULES: usize = 2;

#[derive(Clone, Copy, Debug)]
pub enum TunnelTable {
    Guard(Family),
    Ingress,
}

impl TunnelTable {
    fn batch(self) -> Batch {
        if let Self::Guard(family) = self { Batch::new(family, TABLE) } else { Batch::for_devices(TABLE) }
    }

    fn request(self, command: i32) -> Request {
        let family = if let Self::Guard(family) = self { nfproto(family) as u8 } else { libc::NFPROTO_NETDEV as u8 };
        Request::new(libc::NFNL_SUBSYS_NFTABLES as u8, command as u8, family).text(nfta::TABLE, TABLE)
    }

    fn fill(self, batch: &mut Batch) {
        if let Self::Ingress = self {
            return Device::ALL.into_iter().for_each(|device| add_ingress(batch, &device.name()));
        }
        let rules = vec![[vec![from_tunnel()], gate::take_token(), vec![RETURN]].concat(), vec![from_tunnel(), DROP]];
        batch.add_chain(&Chain::hooked("guard", false, HookPoint::Prerouting, AFTER_FILTERS + 1, rules));
    }
}

fn add_ingress(batch: &mut Batch, device: &str) {
    let rule = vec![IsIpv4, ProtocolIs(Protocol::Udp), AllowFragmenting];
    batch.add_ingress_chain(&Chain::plain(device, vec![rule]), device);
}

impl Kernel {
    /// Whether a chain may name a device that is not there, as it may from Linux 6.16 on. On an older kernel the table
    /// would keep a saved ruleset from loading at boot.
    pub fn can_have_ingress_table(&mut self) -> bool {
        let mut batch = TunnelTable::Ingress.batch();
        batch.add_table();
        add_ingress(&mut batch, "fairlead-trial");
        self.try_out(batch).is_ok_and(|refusals| refusals.is_empty())
    }

    /// Returns whether it was missing or altered.
    pub fn ensure_tunnel_table(&mut self, table: TunnelTable) -> Result<bool, Error> {
        let mut signed = Vec::new();
        self.socket.dump(&table.request(libc::NFT_MSG_GETRULE), |rule| {
            signed.push(rule.attributes().get(nfta::RULE_USER_DATA).is_some_and(|it| it.bytes().starts_with(&SIGNED)));
        })?;
        if signed == [true; RULES] {
            return Ok(false);
        }
        let mut batch = table.batch();
        batch.add_table();
        batch.delete_table();
        batch.add_table();
        table.fill(&mut batch);
        self.commit(batch)
    }

    /// Returns whether there was any.
    pub fn remove_tunnel_tables(&mut self) -> Result<bool, Error> {
        let mut found = false;
        for table in Family::ALL.map(TunnelTable::Guard).into_iter().chain([TunnelTable::Ingress]) {
            let mut batch = table.batch();
            if self.socket.ask(&table.request(libc::NFT_MSG_GETTABLE), |_| Some(())).is_ok() {
                batch.delete_table();
            }
            found |= self.commit(batch)?;
        }
        Ok(found)
    }
}
