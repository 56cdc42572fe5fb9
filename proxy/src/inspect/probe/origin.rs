//! Where a probe's connections begin: on the node, or in the network namespace of one of its pods.

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt};
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::LinkAttribute;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use rtnetlink::Handle;

use crate::inspect::routes::Router;

/// Where container runtimes mount their pods' namespaces.
const MOUNTED: [&str; 2] = ["/run/netns", "/run/docker/netns"];
const CURE: &str = "set the chart's probeFromPods=true, or run the command as root on the node";

pub struct Origin {
    pub title: String,
    /// Whether the node stands in for a client whose place it cannot take.
    pub stands_in: bool,
    /// Whether it is the node, while the explanation is for a named client.
    pub has_own_ways: bool,
    namespace: Option<File>,
}

impl Origin {
    pub async fn find(addresses: &[IpAddr], title: Option<String>, notes: &mut Vec<String>) -> Self {
        let node = |stands_in| Self {
            title: "this node".into(),
            stands_in,
            has_own_ways: !addresses.is_empty(),
            namespace: None,
        };
        let (Some(&address), Some(title)) = (addresses.first(), title) else { return node(false) };
        let router = Router::open();
        let way = router.way_to(address).await;
        if way.as_ref().is_some_and(|way| way.is_local) {
            return node(false);
        }
        let reason = match namespace_with(address, &router).await {
            Ok(Some(namespace)) => {
                return Self { title, stands_in: false, has_own_ways: false, namespace: Some(namespace) };
            }
            Err(Errno::EPERM) => format!("entering a pod's network namespace needs CAP_SYS_ADMIN; {CURE}"),
            Err(error) => format!("a pod's network namespace cannot be entered ({error})"),
            Ok(None) if way.is_some_and(|way| way.is_attached) => {
                format!("no pod's network namespace with that address is in sight; if it is a pod of this node, {CURE}")
            }
            Ok(None) => "that is no pod of this node".into(),
        };
        notes.push(format!("The probe ran from the node in place of {title}, as {reason}."));
        node(true)
    }

    pub fn is_a_pod(&self) -> bool {
        self.namespace.is_some()
    }

    /// Sockets that `work` makes are the origin's.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.namespace {
            Some(namespace) => enter(namespace, work).expect("it has been entered before"),
            None => work(),
        }
    }
}

fn enter<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> Result<T, Errno> {
    let inside = || setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work());
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// Only a namespace that one of the node's links leads into counts. One nested in a pod may have the same address.
async fn namespace_with(address: IpAddr, router: &Router) -> Result<Option<File>, Errno> {
    let handle = router.0.as_ref().ok_or(Errno::EIO)?;
    let links: Vec<_> = handle.link().get().execute().try_collect().await.map_err(|_| Errno::EIO)?;
    let peers = links.iter().flat_map(|link| &link.attributes);
    let peers = HashSet::<_>::from_iter(
        peers.filter_map(|it| if let LinkAttribute::LinkNetNsId(id) = it { Some(*id) } else { None }),
    );
    let inside = |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let of_processes = inside("/proc").map(|process| process.join("ns/net"));
    let mut seen = HashSet::new();
    let is_new = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| seen.insert(it.ino()));
    for path in Vec::from_iter(MOUNTED.into_iter().flat_map(inside).chain(of_processes).filter(is_new)) {
        let Ok(namespace) = File::open(path) else { continue };
        if id_of(handle, &namespace).await.is_some_and(|id| peers.contains(&id)) && enter(&namespace, || has(address))?
        {
            return Ok(Some(namespace));
        }
    }
    Ok(None)
}

/// The number by which the node's links name the namespace.
async fn id_of(handle: &Handle, namespace: &File) -> Option<i32> {
    let mut question = NsidMessage::default();
    question.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd() as u32));
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetNsId(question));
    request.header.flags = NLM_F_REQUEST;
    match handle.clone().request(request).ok()?.next().await?.payload {
        NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNsId(answer)) => {
            answer.attributes.iter().find_map(|it| if let NsidAttribute::Id(id) = it { Some(*id) } else { None })
        }
        _ => None,
    }
}

fn has(address: IpAddr) -> bool {
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|it| it.address).any(|own| match address {
        IpAddr::V4(address) => own.as_sockaddr_in().is_some_and(|it| it.ip() == address),
        IpAddr::V6(address) => own.as_sockaddr_in6().is_some_and(|it| it.ip() == address),
    })
}
