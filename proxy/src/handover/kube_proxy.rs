//! Whether kube-proxy runs on this node. A pod cannot see the host's processes, so its ports are asked.

use std::net::SocketAddr;
use std::time::Duration;

use model::Family;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::config::Config;
use crate::node::sockets;

const PATIENCE: Duration = Duration::from_secs(1);
const MAX_ANSWER_LEN: u64 = 4 << 20;
const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";

/// A running Fairlead would answer too, so this means something only to who holds the node's lock.
pub async fn is_running(config: &Config) -> bool {
    let usual = |port| SocketAddr::new(Family::V4.localhost(), port);
    let health = config.listening.health.into_iter().chain([usual(10_256)]).map(|at| (at, "/livez", "\"lastUpdated\""));
    let metrics = [config.listening.metrics, usual(10_249)].map(|at| (at, "/configz", "\"kubeproxy.config.k8s.io\""));
    // Any user can listen on these ports. A kernel that does not tell who does leaves no choice but to ask.
    let listeners = crate::off_thread(sockets::roots_listeners).await.ok();
    let is_roots = |(address, ..): &(SocketAddr, _, _)| {
        let takes = |at: SocketAddr| {
            at.port() == address.port()
                && (at.ip() == address.ip() || at.ip().is_unspecified() || address.ip().is_unspecified())
        };
        listeners.as_ref().is_none_or(|all| all.iter().any(|listener| takes(listener.local)))
    };
    let answers = health.chain(metrics).filter(is_roots).map(async |(address, path, sign)| {
        tokio::time::timeout(PATIENCE, get(address, path)).await.map(|answer| answer.is_ok_and(|it| it.contains(sign)))
    });
    let answers = futures_util::future::join_all(answers).await;
    // A program that ends closes its ports. One that holds them in silence, beside kube-proxy's rules, is only slow.
    answers.contains(&Ok(true)) || (answers.iter().any(Result::is_err) && has_rules().await)
}

/// Whether a running kube-proxy has written its rules for `family`. This too needs the node's lock.
pub async fn has_synced(config: &Config, family: Family) -> bool {
    let metrics = tokio::time::timeout(PATIENCE, get(config.listening.metrics, "/metrics")).await;
    metrics.is_ok_and(|it| it.is_ok_and(|text| shows_a_sync(&text, family)))
        && is_running(config).await
        && (has_rules().await || super::has_ipvs())
}

/// Older versions have one series for both families.
fn shows_a_sync(metrics: &str, family: Family) -> bool {
    metrics.lines().filter_map(|line| line.strip_prefix(LAST_SYNC)?.rsplit_once(' ')).any(|(labels, time)| {
        (labels.is_empty() || labels.contains(family.name())) && time.parse().is_ok_and(|time: f64| time > 0.0)
    })
}

async fn has_rules() -> bool {
    !super::find_rules().await[0].is_empty()
}

async fn get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let socket = crate::node::socket_for(address, model::Protocol::Tcp)?;
    socket.set_reuse_address(true)?;
    // Only a port of this host that something holds is dialled.
    if !socket.bind(&address.into()).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse) {
        return Ok(String::new());
    }
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    stream.take(MAX_ANSWER_LEN).read_to_string(&mut answer).await.map(|_| answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_counts_for_its_own_family() {
        let seen = |series: &str| Family::ALL.map(|family| shows_a_sync(&format!("{LAST_SYNC}{series}\n"), family));
        assert_eq!(seen("{ip_family=\"IPv6\"} 1.7985e+09"), [false, true]);
        assert_eq!(seen(" 1.7985e+09"), [true, true]);
        assert_eq!(seen(" 0"), [false, false]);
    }
}
