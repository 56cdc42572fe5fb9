//! `--from`: a client's addresses, or a pod whose addresses must be found.

use std::fmt;
use std::net::IpAddr;

use model::Family;
use reports::target::Target;
use reports::{FAILED, table};
use serde::Deserialize;

use crate::inspect::{Failure, Request, admin};
use crate::view::View;

/// Where container runtimes keep what the CNI answered for each pod.
const CNI_RESULTS: &str = "/var/lib/cni/results";
const FORMS: &str = "must be an address, one of each family joined by a comma, or a pod as [namespace/]name";

#[derive(Clone, Debug, PartialEq)]
pub enum Client {
    Addresses(Vec<IpAddr>),
    /// Without a namespace, it is in the Service's.
    Pod(Option<String>, String),
}

pub fn parse(text: &str) -> Result<Client, &'static str> {
    if let Ok(addresses) = text.split(',').map(|it| it.parse().map(|it: IpAddr| it.to_canonical())).collect() {
        return Some(addresses).filter(|it: &Vec<_>| one_per_family(it) == *it).map(Client::Addresses).ok_or(FORMS);
    }
    let (namespace, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
    let is_name = |it: &str| {
        (1..=253).contains(&it.len()) && it.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it))
    };
    // A mistyped address, or a range, is no pod.
    let has_letter = text.bytes().any(|it| it.is_ascii_alphabetic());
    (has_letter && is_name(name) && namespace.is_none_or(is_name))
        .then(|| Client::Pod(namespace.map(Into::into), name.into()))
        .ok_or(FORMS)
}

fn one_per_family(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let first = addresses.first().copied();
    first
        .into_iter()
        .chain(addresses.iter().copied().find(|it| first.map(Family::of) != Some(Family::of(*it))))
        .collect()
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(addresses) => f.write_str(&table::some_of(addresses)),
            Self::Pod(_, name) => write!(f, "the pod {name}"),
        }
    }
}

impl Client {
    pub(super) async fn addresses(&self, target: &Target) -> Result<Vec<IpAddr>, Failure> {
        let (namespace, name) = match (self, target) {
            (Self::Addresses(addresses), _) => return Ok(addresses.clone()),
            (Self::Pod(Some(namespace), name), _) | (Self::Pod(None, name), Target::Service { namespace, .. }) => {
                (&**namespace, name)
            }
            (Self::Pod(None, name), _) => ("default", name),
        };
        let mut found = in_cni_results(namespace, name);
        if found.is_empty() {
            found = admin::ask(&Request::Pod { namespace: namespace.into(), name: name.clone() }).await?;
        }
        let unknown = format!(
            "no pod {namespace}/{name} is known here: no Service lists it, and {CNI_RESULTS} does not have it or is not \
             mounted; give its address, or use kubectl fairlead"
        );
        Some(one_per_family(&found)).filter(|it| !it.is_empty()).ok_or(Failure(FAILED, unknown))
    }
}

/// The agent's side. It may not read pods, but knows those that a Service lists.
pub fn in_slices(view: &View, namespace: &str, name: &str) -> Result<Vec<IpAddr>, String> {
    let slices = Vec::from_iter(view.model.read().slices().filter(|it| it.service.namespace() == namespace).cloned());
    let matching = slices.iter().flat_map(|slice| slice.named_endpoints()).filter(|(_, names)| names.pod == name);
    let address = |(endpoint, names): (&model::objects::Endpoint, model::Names)| match &*names.node {
        node if endpoint.local || node.is_empty() => Ok(endpoint.address),
        node => Err(format!("the pod runs on {node:?}, whose rules decide; ask there, or use kubectl fairlead")),
    };
    matching.map(address).collect()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CniRecord {
    cni_args: Vec<[String; 2]>,
    if_name: String,
    result: CniResult,
}

#[derive(Deserialize)]
struct CniResult {
    ips: Vec<CniAddress>,
}

#[derive(Deserialize)]
struct CniAddress {
    address: String,
}

fn in_cni_results(namespace: &str, name: &str) -> Vec<IpAddr> {
    let files = std::fs::read_dir(CNI_RESULTS).into_iter().flatten().flatten();
    let records = files.filter_map(|file| serde_json::from_slice::<CniRecord>(&std::fs::read(file.path()).ok()?).ok());
    let has = |record: &CniRecord, pair: [&str; 2]| record.cni_args.iter().any(|it| *it == pair);
    records
        .filter(|it| {
            it.if_name == "eth0" && has(it, ["K8S_POD_NAMESPACE", namespace]) && has(it, ["K8S_POD_NAME", name])
        })
        .flat_map(|record| record.result.ips)
        .filter_map(|it| Some(it.address.parse::<ipnet::IpNet>().ok()?.addr()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_pods_are_told_apart() {
        let addresses = |texts: &[&str]| Ok(Client::Addresses(texts.iter().map(|it| it.parse().unwrap()).collect()));
        assert_eq!(parse("::ffff:10.0.0.1"), addresses(&["10.0.0.1"]));
        assert_eq!(parse("fd00::1,10.0.0.1"), addresses(&["fd00::1", "10.0.0.1"]));
        assert_eq!(parse("web-0"), Ok(Client::Pod(None, "web-0".into())));
        assert_eq!(parse("shop/web.0"), Ok(Client::Pod(Some("shop".into()), "web.0".into())));
        for bad in ["", "10.0.0.256", "10.0.0.0/8", "fd00::/8", "10.0.0.1,10.0.0.2", "a/", "/a", "a/b/c", "a b"] {
            assert_eq!(parse(bad), Err(FORMS), "{bad}");
        }
    }
}
