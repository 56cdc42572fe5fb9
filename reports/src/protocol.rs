//! A protocol in JSON, for `#[serde(with = "protocol")]`. The model knows no wire format.

use model::Protocol;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

pub fn serialize<S: Serializer>(protocol: &Protocol, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(protocol.name())
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Protocol, D::Error> {
    let name = String::deserialize(deserializer)?;
    Protocol::ALL.into_iter().find(|it| it.name() == name).ok_or_else(|| Error::custom("unknown protocol"))
}

/// The same, where an attribute cannot reach.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, Deserialize)]
pub struct Named(#[serde(with = "self")] pub Protocol);
