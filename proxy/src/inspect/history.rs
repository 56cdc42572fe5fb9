//! `fairlead history`.

use model::{Family, Name, Protocol};
use reports::history::History;
use reports::target::Target;

use crate::view::View;

pub fn gather(view: &View, target: Option<Target>) -> Result<History, String> {
    let service = match target {
        None => None,
        // It may have been deleted, which is history too.
        Some(Target::Service { namespace, name, .. }) => Some(Name::new(&namespace, &name)),
        Some(Target::Address { address, protocol }) => {
            let table = view.tables[Family::of(address.ip())].read();
            let mut protocols = Protocol::ALL.into_iter().filter(|it| protocol.is_none_or(|only| only.0 == *it));
            let port = protocols.find_map(|protocol| table.port_at(address, protocol));
            Some(port.ok_or(format!("no frontend matches {address}; give the Service's name"))?.id.service.clone())
        }
    };
    Ok(view.history.report(service.as_ref()))
}
