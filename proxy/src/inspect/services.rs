//! `fairlead services`.

use std::sync::Arc;

use model::ServicePort;
use reports::services::{Entry, Services};

use crate::view::View;

pub fn gather(view: &View, selection: Option<String>) -> Result<Services, String> {
    let ports = select(view, selection.as_deref())?;
    Ok(Services {
        frontends: ports.iter().flat_map(|port| port.frontends.iter().map(|it| Entry::new(port, it))).collect(),
    })
}

/// The ports of a namespace or of one Service, or else all, sorted.
pub fn select(view: &View, selection: Option<&str>) -> Result<Vec<Arc<ServicePort>>, String> {
    let mut ports = Vec::from_iter(view.families.iter().flat_map(|family| view.ports(*family)));
    if let Some(selection) = selection {
        ports.retain(|port| selection == port.id.service.namespace() || selection == port.id.service.to_string());
    }
    if ports.is_empty() && selection.is_some() {
        return Err("this node serves no such Service; fairlead status lists those that are left out".into());
    }
    ports.sort_by(|left, right| left.id.cmp(&right.id));
    Ok(ports)
}
