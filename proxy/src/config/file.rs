//! KubeProxyConfiguration: reading it into each option's text, and writing it back.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};

use super::options::{Kind, OPTIONS, Opt, SECTIONS};
use super::values;

const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const KIND: &str = "KubeProxyConfiguration";
/// A ConfigMap holds no more.
const MAX_LEN: u64 = 1 << 20;
/// In these a zero means the default, as it does upstream.
const ZERO_IS_BLANK: [&str; 5] = ["syncPeriod", "configSyncPeriod", "qps", "burst", "flushFrequency"];

#[derive(Debug, Default, PartialEq)]
pub struct File {
    /// By dotted path, in the syntax of the matching flag. Blank fields are left out.
    pub fields: BTreeMap<String, String>,
    /// The paths of the blank fields.
    pub blanks: Vec<String>,
    pub unknown: Vec<String>,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn read(path: &Path) -> Result<File, String> {
    let mut text = String::new();
    let length = std::fs::File::open(path).and_then(|file| file.take(MAX_LEN + 1).read_to_string(&mut text));
    if length.map_err(|error| error.to_string())? as u64 > MAX_LEN {
        return Err("larger than the limit of 1 MiB".into());
    }
    parse(&text)
}

pub fn parse(text: &str) -> Result<File, String> {
    let mut file = File::default();
    let documents: Vec<Value> = serde_saphyr::from_multiple(text).or_else(|error| {
        let lenient = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        let documents = serde_saphyr::from_multiple_with_options(text, lenient);
        file.warnings
            .push(format!("the configuration repeats a key, and the last counts: {}", error.without_snippet()));
        documents.map_err(|error| error.without_snippet().to_string())
    })?;
    let mut ours = documents.into_iter().filter(|document| document["kind"] == KIND);
    let (Some(Value::Object(mut document)), None) = (ours.next(), ours.next()) else {
        return Err(format!("must hold exactly one document with kind: {KIND}"));
    };
    if document.remove("apiVersion").is_none_or(|version| version != API_VERSION) {
        return Err(format!("apiVersion must be {API_VERSION}"));
    }
    document.remove("kind");
    document.iter().for_each(|(key, value)| file.take(key.clone(), value));
    Ok(file)
}

/// Some of the file's fields, which need no `apiVersion` or `kind`.
pub fn parse_fields(text: &str) -> Result<File, String> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text).map_err(|it| it.without_snippet().to_string())?;
    let mut file = File::default();
    for document in documents.iter().filter(|document| !document.is_null()) {
        let fields =
            document.as_object().ok_or("must be fields in YAML or JSON, such as `nodePortAddresses: [all]`")?;
        let own = fields.iter().filter(|(key, _)| !["apiVersion", "kind"].contains(&key.as_str()));
        own.for_each(|(key, value)| file.take(key.clone(), value));
    }
    Ok(file)
}

impl File {
    fn take(&mut self, path: String, value: &Value) {
        let fields = || OPTIONS.iter().flat_map(|option| SECTIONS.map(|section| (option, option.field_in(section))));
        let is_section = fields().any(|(_, field)| field.starts_with(&format!("{path}.")));
        match (fields().find(|(_, field)| *field == path && !field.is_empty()), value) {
            (Some((option, _)), _) => match text_of(option, value) {
                Ok(Some(text)) => _ = self.fields.insert(path, text),
                // No gates is no change to the others.
                Ok(None) if value.is_object() => {}
                Ok(None) => self.blanks.push(path),
                Err(wanted) => self.errors.push(format!("invalid value {value} for {path}: must be {wanted}")),
            },
            (None, Value::Object(inner)) if is_section => {
                inner.iter().for_each(|(key, value)| self.take(format!("{path}.{key}"), value));
            }
            (None, Value::Null) if is_section => {}
            (None, _) if is_section => self.errors.push(format!("invalid value {value} for {path}: must be a map")),
            (None, _) => self.unknown.push(path),
        }
    }
}

fn text_of(option: &Opt, value: &Value) -> Result<Option<String>, &'static str> {
    let text = match (option.kind, value) {
        (_, Value::Null) => return Ok(None),
        (Kind::Text | Kind::Duration | Kind::Any, Value::String(text)) => text.clone(),
        (Kind::Bool, Value::Bool(_)) | (Kind::Integer | Kind::Number, Value::Number(_)) | (Kind::Any, _) => {
            value.to_string()
        }
        (Kind::List, Value::Array(items)) => {
            items.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or("a list of strings")?.join(",")
        }
        (Kind::Gates, Value::Object(gates)) => {
            gates.iter().map(|(name, on)| format!("{name}={on}")).collect::<Vec<_>>().join(",")
        }
        (Kind::Text | Kind::Fields | Kind::Pair, _) => return Err("a string; put it in quotes"),
        (Kind::Duration, _) => return Err("a duration with a unit, such as 30s"),
        (Kind::Bool, _) => return Err("true or false, without quotes"),
        (Kind::Integer | Kind::Number, _) => return Err("a number, without quotes"),
        (Kind::List, _) => return Err("a list of strings"),
        (Kind::Gates, _) => return Err("a map from names to true or false"),
    };
    let is_zero = values::duration(&text).is_ok_and(|duration| duration.is_zero());
    let means_default = is_zero && ZERO_IS_BLANK.iter().any(|name| option.field.rsplit('.').next() == Some(name));
    Ok(Some(text).filter(|text| !text.is_empty() && !means_default))
}

/// The effective configuration, given each option's valid text.
pub fn document(text: impl Fn(&Opt) -> String) -> Value {
    let mut document = json!({"apiVersion": API_VERSION, "kind": KIND});
    for (option, value) in fields(text) {
        SECTIONS.iter().for_each(|section| set(&mut document, &option.field_in(section), value.clone()));
    }
    document
}

/// The same in kube-proxy's internal layout, which its `/configz` shows.
pub fn configz(text: impl Fn(&Opt) -> String) -> Value {
    let capitalised = |word: &str| match word {
        "iptables" => "IPTables".into(),
        "nftables" => "NFTables".into(),
        "ipvs" | "qps" => word.to_uppercase(),
        _ if ["tcp", "udp", "oom"].contains(&&word[..3]) => word[..3].to_uppercase() + &word[3..],
        _ => word[..1].to_uppercase() + &word[1..],
    };
    let internal = |field: &str| field.split('.').map(capitalised).collect::<Vec<_>>().join(".");
    let mut document = json!({});
    for (option, value) in fields(text) {
        let mut put = |path: &str, value: &Value| set(&mut document, path, value.clone());
        match option.field {
            // kube-proxy shows none of these, so they appear only when they are set.
            "portRange" | "ipvs.syncPeriod" | "ipvs.minSyncPeriod" if value == option.default => {}
            "windowsRunAsService" => put("Windows.RunAsService", &value),
            "clusterCIDR" => put("DetectLocal.ClusterCIDRs", &list(value.as_str().unwrap_or_default())),
            "*.masqueradeAll" => put("Linux.MasqueradeAll", &value),
            "*.masqueradeBit" => SECTIONS.iter().for_each(|it| put(&internal(&option.field_in(it)), &value)),
            field if field.starts_with("conntrack") || field == "oomScoreAdj" => {
                put(&internal(&format!("linux.{field}")), &value)
            }
            field if field.starts_with("logging") => put(&capitalised(field), &value),
            field => put(&internal(field.trim_start_matches("*.")), &value),
        }
    }
    json!({"kubeproxy.config.k8s.io": document})
}

fn fields(text: impl Fn(&Opt) -> String) -> impl Iterator<Item = (&'static Opt, Value)> {
    OPTIONS.iter().filter(|option| !option.field.is_empty() && option.kind != Kind::Any).map(move |option| {
        let text = text(option);
        let value = match option.kind {
            Kind::Bool => json!(values::boolean(&text).ok()),
            Kind::Integer => json!(text.parse::<i64>().ok()),
            Kind::Number => json!(text.parse::<f64>().ok()),
            Kind::List => list(&text),
            Kind::Gates => json!(values::gates(&text).ok()),
            Kind::Text | Kind::Duration | Kind::Fields | Kind::Pair | Kind::Any => json!(text),
        };
        (option, value)
    })
}

fn list(text: &str) -> Value {
    text.split(',').filter(|item| !item.is_empty()).collect()
}

fn set(document: &mut Value, path: &str, value: Value) {
    *path.split('.').fold(document, |place, key| &mut place[key]) = value;
}
