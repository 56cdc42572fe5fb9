//! `fairlead services`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use model::{Family, Frontend, FrontendKey, Protocol, ServicePort};
use serde::{Deserialize, Serialize};

use super::{Report, table};
use crate::view::View;

#[derive(Serialize, Deserialize)]
pub struct Services {
    frontends: Vec<Entry>,
}

/// Where a frontend is. A NodePort has no address.
#[derive(Serialize, Deserialize)]
pub struct Place {
    pub family: String,
    pub address: Option<IpAddr>,
    pub port: u16,
    #[serde(with = "super::protocol")]
    pub protocol: Protocol,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub service: String,
    pub port_name: String,
    pub kind: String,
    #[serde(flatten)]
    pub place: Place,
    pub backends: Vec<SocketAddr>,
}

impl Place {
    pub fn new(family: Family, FrontendKey { address, protocol, port }: FrontendKey) -> Self {
        Self { family: family.to_string(), address, port, protocol }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}/{}", SocketAddr::new(address, self.port), self.protocol),
            None => write!(f, "{} node:{}/{}", self.family, self.port, self.protocol),
        }
    }
}

impl Entry {
    pub fn new(port: &ServicePort, frontend: &Frontend) -> Self {
        Self {
            service: port.id.service.to_string(),
            port_name: port.id.name.to_string(),
            kind: frontend.kind.name().into(),
            place: Place::new(Family::of(port.cluster_ip), frontend.key),
            backends: port.backends_of(frontend),
        }
    }

    pub fn title(&self) -> String {
        table::plain(&format!("{}{}{}", self.service, if self.port_name.is_empty() { "" } else { ":" }, self.port_name))
    }
}

pub fn gather(view: &View, selection: Option<String>) -> Result<Services, String> {
    let mut ports = Vec::from_iter(view.families.iter().flat_map(|family| view.ports(*family)));
    if let Some(selection) = &selection {
        ports.retain(|port| selection == port.id.service.namespace() || *selection == port.id.service.to_string());
    }
    if ports.is_empty() && selection.is_some() {
        return Err("this node serves no such Service; fairlead status lists those that are left out".into());
    }
    ports.sort_by(|left, right| left.id.cmp(&right.id));
    Ok(Services {
        frontends: ports.iter().flat_map(|port| port.frontends.iter().map(|it| Entry::new(port, it))).collect(),
    })
}

impl Report for Services {
    fn shows_a_problem(&self) -> bool {
        false
    }
}

impl fmt::Display for Services {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |it: &Entry| [it.title(), it.kind.clone(), it.place.to_string(), table::list(&it.backends)];
        table::write(f, ["SERVICE", "KIND", "FRONTEND", "BACKENDS"], self.frontends.iter().map(row))
    }
}
