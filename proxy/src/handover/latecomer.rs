//! Whether a kube-proxy that started after Fairlead is still running.
//!
//! It cannot listen on its ports, which Fairlead has. What shows of it is its connection to the API server: one of
//! root's, to where Fairlead's own goes, that was not there a while before its rules were.

use std::collections::HashSet;

use crate::node::sockets::{self, Tcp};

/// Root's connections at two earlier times.
#[derive(Default)]
pub struct Before {
    older: HashSet<Tcp>,
    newer: HashSet<Tcp>,
}

/// The connections of which one may be kube-proxy's.
pub struct Latecomer(HashSet<Tcp>);

async fn connections() -> HashSet<Tcp> {
    crate::off_thread(sockets::roots_connections).await.into_iter().flatten().collect()
}

impl Before {
    pub async fn now() -> Self {
        let now = connections().await;
        Self { older: now.clone(), newer: now }
    }

    /// The newer one may already hold a kube-proxy that has not written its rules yet.
    pub async fn advance(&mut self) {
        self.older = std::mem::replace(&mut self.newer, connections().await);
    }

    pub async fn latecomer(&self) -> Latecomer {
        Latecomer(suspects(&self.older, connections().await, &crate::off_thread(sockets::own).await))
    }
}

impl Latecomer {
    pub async fn has_ended(&self) -> bool {
        self.0.is_empty() || self.0.is_disjoint(&connections().await)
    }
}

fn suspects(before: &HashSet<Tcp>, now: HashSet<Tcp>, own_inodes: &HashSet<u32>) -> HashSet<Tcp> {
    let (own, mut new): (HashSet<Tcp>, HashSet<Tcp>) = now.into_iter().partition(|it| own_inodes.contains(&it.inode));
    let servers = HashSet::<_>::from_iter(own.iter().map(|it| it.remote));
    let ports = HashSet::<_>::from_iter(servers.iter().map(|it| it.port()));
    new.retain(|it| !before.contains(it) && ports.contains(&it.remote.port()));
    // One name may stand for several API servers. But on port 443 the port alone also fits an image's download.
    if new.iter().any(|it| servers.contains(&it.remote)) {
        new.retain(|it| servers.contains(&it.remote));
    }
    new
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_connections_to_the_api_server_are_suspected() {
        let to = |inode, remote: &str| Tcp {
            local: ([192, 0, 2, 11], 40_000).into(),
            remote: remote.parse().unwrap(),
            inode,
        };
        let (own, kubelet) = (to(1, "192.0.2.1:443"), to(2, "192.0.2.1:443"));
        let (same_server, other_server, probe) =
            (to(3, "192.0.2.1:443"), to(4, "192.0.2.2:443"), to(5, "10.244.1.9:80"));
        let among = |new: &[Tcp]| {
            suspects(&[kubelet].into(), [&[own, kubelet], new].concat().into_iter().collect(), &[1].into())
        };

        assert_eq!(among(&[probe]), [].into());
        assert_eq!(among(&[probe, other_server]), [other_server].into());
        assert_eq!(among(&[probe, other_server, same_server]), [same_server].into());
    }
}
