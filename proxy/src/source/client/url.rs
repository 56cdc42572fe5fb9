//! The address of a server or a proxy.

use std::fmt;

use http::Uri;
use percent_encoding::percent_decode_str;

#[derive(Clone, PartialEq)]
pub struct Url {
    pub scheme: String,
    /// In lower case, and without brackets.
    pub host: String,
    pub port: u16,
    /// The host and the port as they were written.
    pub authority: String,
    /// A user's name and password.
    pub login: Option<(String, String)>,
    /// What precedes the API's paths, as behind a gateway that serves many clusters.
    prefix: String,
}

impl Url {
    /// Fails with the text, less any password.
    pub fn parse(text: &str, schemes: &[&str]) -> Result<Self, String> {
        Self::of(text.trim())
            .filter(|url| schemes.contains(&url.scheme.as_str()))
            .ok_or_else(|| text.rsplit_once('@').map_or(text.into(), |(_, rest)| format!("...@{rest}")))
    }

    fn of(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let (scheme, whole) = (uri.scheme_str()?.to_lowercase(), uri.authority()?.as_str());
        let (login, authority) = whole.rsplit_once('@').map_or((None, whole), |(login, rest)| (Some(login), rest));
        let host = uri.host().filter(|host| !host.is_empty())?;
        let port = match (authority.strip_prefix(host)?, scheme.as_str()) {
            ("" | ":", "http") => 80,
            ("" | ":", "https") => 443,
            ("" | ":", _) => 1080,
            _ => uri.port_u16()?,
        };
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
        Some(Self {
            scheme,
            host: host.trim_matches(['[', ']']).to_lowercase(),
            port,
            authority: authority.into(),
            login: login.map(|(user, password)| (decoded(user), decoded(password))),
            prefix: uri.path().trim_end_matches('/').into(),
        })
    }

    pub fn is_tls(&self) -> bool {
        self.scheme == "https"
    }

    /// Where to connect, with the port spelled out.
    pub fn endpoint(&self) -> Result<Uri, http::uri::InvalidUri> {
        let Self { scheme, host, port, .. } = self;
        if host.contains(':') { format!("{scheme}://[{host}]:{port}") } else { format!("{scheme}://{host}:{port}") }
            .parse()
    }

    pub fn join(&self, path: &Uri) -> Result<Uri, http::uri::InvalidUri> {
        format!("{self}{}{path}", self.prefix).parse()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_stays_and_a_password_is_never_shown() {
        let url = Url::parse("HTTPS://me:p%40ss@[FD00::1]/k8s/clusters/c-1/?a=b", &["https"]).unwrap();
        assert_eq!(url.join(&Uri::from_static("/api?x=1")).unwrap(), "https://[FD00::1]/k8s/clusters/c-1/api?x=1");
        assert_eq!(url.endpoint().unwrap(), "https://[fd00::1]:443");
        assert_eq!(url.login, Some(("me".into(), "p@ss".into())));
        assert_eq!(Url::parse("ftp://me:secret@host", &["https"]).err().unwrap(), "...@host");
    }
}
