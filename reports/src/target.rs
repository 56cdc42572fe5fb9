//! What `explain` and `history` are asked about.

use std::fmt;
use std::net::SocketAddr;

use model::Protocol;
use serde::{Deserialize, Serialize};

use crate::protocol::Named;

const FORMS: &str = "must be namespace/name[:port] or address:port[/protocol], such as default/web or [fd00::1]:53/udp";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    /// The port is a name or a number.
    Service {
        namespace: String,
        name: String,
        port: Option<String>,
    },
    Address {
        address: SocketAddr,
        protocol: Option<Named>,
    },
}

/// In the form that [`parse`] reads.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service { namespace, name, port: Some(port) } => write!(f, "{namespace}/{name}:{port}"),
            Self::Service { namespace, name, port: None } => write!(f, "{namespace}/{name}"),
            Self::Address { address, protocol: Some(Named(protocol)) } => write!(f, "{address}/{protocol}"),
            Self::Address { address, protocol: None } => write!(f, "{address}"),
        }
    }
}

pub fn parse(text: &str) -> Result<Target, &'static str> {
    let (first, second) = text.split_once('/').map_or((text, None), |(first, second)| (first, Some(second)));
    if let Ok(address) = first.parse::<SocketAddr>() {
        let known = |name: &str| Protocol::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name)).map(Named);
        let protocol = second.map(|name| known(name).ok_or("the protocol must be tcp, udp or sctp")).transpose()?;
        return Ok(Target::Address { address: SocketAddr::new(address.ip().to_canonical(), address.port()), protocol });
    }
    let second = second.ok_or(FORMS)?;
    let (name, port) = second.split_once(':').map_or((second, None), |(name, port)| (name, Some(port)));
    if text.len() > 600
        || [first, name, port.unwrap_or(name)].iter().any(|part| part.is_empty() || part.contains(['/', ':']))
    {
        return Err(FORMS);
    }
    Ok(Target::Service { namespace: first.into(), name: name.into(), port: port.map(Into::into) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_are_told_apart() {
        let service = |port: Option<&str>| Target::Service {
            namespace: "a".into(),
            name: "b".into(),
            port: port.map(Into::into),
        };
        let address = |text: &str, protocol| Target::Address { address: text.parse().unwrap(), protocol };
        assert_eq!(parse("a/b"), Ok(service(None)));
        assert_eq!(parse("a/b:http"), Ok(service(Some("http"))));
        assert_eq!(parse("[::ffff:10.0.0.1]:80"), Ok(address("10.0.0.1:80", None)));
        assert_eq!(parse("[fd00::1]:53/UDP"), Ok(address("[fd00::1]:53", Some(Named(Protocol::Udp)))));
        for text in ["a/b", "a/b:http", "10.0.0.1:80", "[fd00::1]:53/udp"] {
            assert_eq!(parse(text).unwrap().to_string(), text);
        }
        for bad in
            ["", "web", "a/", "a/b:", "a/b/c", "10.0.0.1", "10.0.0.1:99999/tcp", "10.0.0.1:80/icmp", "fd00::1:53/udp"]
        {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
