//! Parsers for single values, in kube-proxy's syntax. Each error says what the value must be.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use model::{Family, NodePortSelector, parse_cidr, parse_ip};

type Parsed<T> = Result<T, &'static str>;

/// Empty text means the first choice.
pub fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| text.is_empty() || *name == text).map(|(_, value)| *value);
    found.ok_or_else(|| {
        format!("must be one of {}", choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "))
    })
}

pub fn boolean(text: &str) -> Parsed<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("must be true or false"),
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let parsed = text.parse::<kube::core::Duration>().ok().filter(|it| !text.is_empty() && !it.is_negative());
    let parsed = parsed.ok_or("must be a duration with a unit, such as 250ms or 1m30s, and not negative")?;
    // Go's limit, which also keeps sums of times from overflowing.
    Some(Duration::from(parsed)).filter(|it| i64::try_from(it.as_nanos()).is_ok()).ok_or("must be at most 2562047h")
}

pub fn positive_duration(text: &str) -> Parsed<Duration> {
    Some(duration(text)?).filter(|duration| !duration.is_zero()).ok_or("must be greater than 0")
}

pub fn count(text: &str) -> Parsed<u32> {
    text.parse::<i32>()
        .ok()
        .and_then(|number| number.try_into().ok())
        .ok_or("must be a whole number from 0 to 2147483647")
}

pub fn list<T>(text: &str, parse: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    text.split(',').filter(|item| !item.is_empty()).map(parse).collect()
}

pub fn gates(text: &str) -> Parsed<BTreeMap<String, bool>> {
    let gate = |pair: &str| {
        pair.split_once('=').and_then(|(name, on)| Some((name.trim().to_owned(), boolean(on.trim()).ok()?)))
    };
    list(text, |pair| gate(pair).ok_or("must be pairs such as A=true,B=false")).map(BTreeMap::from_iter)
}

pub fn positive_count(text: &str) -> Parsed<u32> {
    text.parse().ok().filter(|count| (1..=100_000_000).contains(count)).ok_or("must be a number from 1 to 100000000")
}

pub fn mark_bit(text: &str) -> Parsed<u8> {
    text.parse().ok().filter(|bit| *bit < 32).ok_or("must be from 0 to 31")
}

pub fn listen_address(text: &str, default_port: u16) -> Parsed<SocketAddr> {
    let address = text.parse().ok().or_else(|| Some(SocketAddr::new(parse_ip(text)?, default_port)));
    address.filter(|address| address.port() != 0).ok_or("must be an IP address, alone or with a port from 1 to 65535")
}

pub fn node_address(text: &str) -> Parsed<Option<IpAddr>> {
    if text.is_empty() {
        return Ok(None);
    }
    Ok(Some(parse_ip(text).ok_or("must be an IP address")?).filter(|address| !address.is_unspecified()))
}

pub fn node_name(text: &str) -> Parsed<String> {
    let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let name = if text.is_empty() { host_name() } else { text.to_owned() }.trim().to_lowercase();
    let is_valid = !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
    if is_valid { Ok(name) } else { Err("must be this node's name: letters, digits, dots and hyphens") }
}

pub fn interface_name(text: &str) -> Parsed<String> {
    let is_valid = (1..16).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.@".contains(it));
    if is_valid { Ok(text.to_owned()) } else { Err("must be 1 to 15 letters, digits or any of -_.@") }
}

pub fn interface_pattern(text: &str) -> Parsed<String> {
    let checked = interface_name(&text.replace('*', "x"));
    checked.map(|_| text.to_owned()).or(Err("must be device names of 1 to 15 letters, digits or any of -_.@*"))
}

pub fn cidr_per_family(text: &str) -> Parsed<Vec<IpNet>> {
    let is_valid = |ranges: &Vec<IpNet>| match ranges[..] {
        [_] => true,
        [first, second] => Family::of(first.addr()) != Family::of(second.addr()),
        _ => false,
    };
    let ranges = text.split(',').map(parse_cidr).collect::<Option<_>>().filter(is_valid);
    ranges.ok_or("must be one CIDR, or one of each family joined by a comma, such as 10.244.0.0/16,fd00:244::/56")
}

pub fn node_port_selector(text: &str) -> Parsed<NodePortSelector> {
    match text {
        "primary" => Ok(NodePortSelector::Primary),
        "localhost" => Ok(NodePortSelector::Localhost),
        "all" => Ok(NodePortSelector::All),
        _ => parse_cidr(text).map(NodePortSelector::Cidr).ok_or("must be a CIDR, primary, localhost or all"),
    }
}

pub fn server_url(text: &str) -> Parsed<http::Uri> {
    let url = text.parse::<http::Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or("must be a URL such as https://192.0.2.1:6443")
}
