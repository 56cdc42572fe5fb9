//! Which proxy the environment names for a server, by the rules of Go's standard library.

use std::net::IpAddr;

use model::parse_cidr;
use tracing::warn;

use super::Error;
use super::url::Url;

pub fn parse(text: &str) -> Result<Url, Error> {
    Url::parse(text, &["http", "https", "socks5", "socks5h"]).map_err(Error::Proxy)
}

pub fn from_environment(server: &Url, lookup: impl Fn(&str) -> Option<String>) -> Option<Url> {
    let variable = |name: &str| [name, &name.to_lowercase()].into_iter().filter_map(&lookup).find(|it| !it.is_empty());
    let name = if server.is_tls() { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let text = variable(name)?;
    let address = server.host.parse::<IpAddr>().ok().map(|address| address.to_canonical());
    let is_local = server.host == "localhost" || address.is_some_and(|address| address.is_loopback());
    let exceptions = variable("NO_PROXY").unwrap_or_default().to_lowercase();
    if is_local || exceptions.split(',').any(|entry| covers(entry.trim(), server, address)) {
        return None;
    }
    let proxy = if text.contains("://") { parse(&text) } else { parse(&format!("http://{text}")) };
    proxy.inspect_err(|error| warn!("{name} has no effect: {error}")).ok()
}

/// Whether an entry of `NO_PROXY` stands for the server.
fn covers(entry: &str, server: &Url, address: Option<IpAddr>) -> bool {
    if let Some(range) = parse_cidr(entry) {
        return address.is_some_and(|address| range.contains(&address));
    }
    let host = match entry.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
        Some((_, port)) if !port.is_empty() && port.parse() != Ok(server.port) => return false,
        Some((host, _)) => host,
        None => entry,
    };
    let is_within = |domain| server.host.strip_suffix(domain).is_some_and(|rest: &str| rest.ends_with('.'));
    match (address, host.strip_prefix("*.").or(host.strip_prefix('.'))) {
        _ if entry == "*" => true,
        (Some(address), _) => {
            host.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.to_canonical() == address)
        }
        (None, Some(domain)) => is_within(domain),
        (None, None) => !host.is_empty() && (server.host == host || is_within(host)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, variables: &[(&str, &str)]) -> Option<String> {
        let lookup = |name: &str| variables.iter().find(|(it, _)| *it == name).map(|(_, value)| (*value).into());
        from_environment(&parse(server).unwrap(), lookup).map(|proxy| proxy.endpoint().unwrap().to_string())
    }

    #[test]
    fn the_variable_follows_the_servers_scheme() {
        let both =
            [("HTTPS_PROXY", ""), ("https_proxy", "one:3128"), ("HTTP_PROXY", "socks5://two"), ("http_proxy", "x")];
        assert_eq!(chosen("https://api", &both).unwrap(), "http://one:3128/");
        assert_eq!(chosen("http://api", &both).unwrap(), "socks5://two:1080/");
        assert_eq!(chosen("https://api", &[("HTTP_PROXY", "one"), ("ALL_PROXY", "one")]), None);
        assert_eq!(chosen("https://api", &[("HTTPS_PROXY", "not a URL")]), None);
    }

    #[test]
    fn exceptions_are_read_as_go_reads_them() {
        let cases = [
            (
                "10.1.2.3:6443",
                &["*", "a, 10.0.0.0/8", "10.1.2.3", "10.1.2.3:6443"][..],
                &["", "10.1.2.3:443", ".2.3"][..],
            ),
            ("[fd00::1]", &["fd00::/8", "FD00:0::1", "[fd00::1]:443"], &["0.0.0.0/0", "[fd00::1]:1", "fd00::2"]),
            (
                "API.lab.test",
                &["lab.test", ".test", "*.lab.test", "api.LAB.test:443"],
                &["b.test", ".api.lab.test", ","],
            ),
            ("localhost:6443", &[""], &[]),
            ("127.0.0.2", &[""], &[]),
            ("[::1]", &[""], &[]),
        ];
        for (server, direct, proxied) in cases {
            let is_direct =
                |list| chosen(&format!("https://{server}"), &[("HTTPS_PROXY", "p"), ("no_proxy", list)]).is_none();
            direct.iter().for_each(|list| assert!(is_direct(list), "{server} {list}"));
            proxied.iter().for_each(|list| assert!(!is_direct(list), "{server} {list}"));
        }
    }
}
