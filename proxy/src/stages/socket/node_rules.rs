//! Follows the node's routing rules, which can send a connect to a backend another way than one to its Service.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use ipnet::IpNet;
use model::{Family, PerFamily};
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};
use nix::libc::{EAFNOSUPPORT, EOPNOTSUPP};
use parking_lot::Mutex;
use rtnetlink::{Handle, IpVersion, MulticastGroup};
use tracing::warn;

/// Bounds the work where each pod has a rule.
const PAUSE: Duration = Duration::from_millis(100);

/// What one family's rules ask of a packet, apart from its destination.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeRules {
    pub test_marks: bool,
    sources: Vec<IpNet>,
}

pub type Followed = Arc<Mutex<PerFamily<NodeRules>>>;

impl NodeRules {
    pub fn test_source(&self, address: IpAddr) -> bool {
        self.sources.iter().any(|range| range.contains(&address))
    }

    fn of(family: Family, rules: &[RuleMessage]) -> Self {
        let mut found = Self::default();
        for (rule, attribute) in rules.iter().flat_map(|rule| rule.attributes.iter().map(move |it| (rule, it))) {
            match attribute {
                RuleAttribute::FwMark(_) | RuleAttribute::FwMask(_) => found.test_marks = true,
                RuleAttribute::Source(_) if rule.header.flags.contains(RuleFlags::Invert) => {
                    found.sources.push(everyone(family));
                }
                RuleAttribute::Source(address) => found.sources.extend(IpNet::new(*address, rule.header.src_len)),
                _ => {}
            }
        }
        found
    }
}

fn everyone(family: Family) -> IpNet {
    IpNet::new_assert(family.unspecified(), 0)
}

/// Has read the present rules when it returns.
pub async fn follow() -> io::Result<Followed> {
    let (subscription, _, mut events) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Ipv4Rule, MulticastGroup::Ipv6Rule])?;
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(subscription);
    tokio::spawn(connection);
    let followed = Followed::default();
    refresh(&handle, &followed).await;
    let kept = followed.clone();
    tokio::spawn(async move {
        while events.next().await.is_some() {
            while let Some(Some(_)) = events.next().now_or_never() {}
            refresh(&handle, &kept).await;
            tokio::time::sleep(PAUSE).await;
        }
    });
    Ok(followed)
}

async fn refresh(handle: &Handle, followed: &Followed) {
    for family in Family::ALL {
        let dump = handle.rule().get(family.pick(IpVersion::V4, IpVersion::V6)).execute();
        let rules = match dump.try_collect::<Vec<_>>().await {
            Ok(rules) => NodeRules::of(family, &rules),
            // This kernel has no routing rules in the family.
            Err(rtnetlink::Error::NetlinkError(it)) if matches!(-it.raw_code(), EAFNOSUPPORT | EOPNOTSUPP) => continue,
            Err(error) => {
                warn!(%family, %error, "cannot read the node's routing rules, so the socket path assumes the worst");
                NodeRules { test_marks: true, sources: vec![everyone(family)] }
            }
        };
        followed.lock()[family] = rules;
    }
}
