//! Keeps the credentials current.
//!
//! Requests are few, so every file is read again before each. A part that cannot be used, as in the middle of a
//! renewal, keeps its last good value. New certificates get new connections, and open watches end on the old ones.

use http::{HeaderMap, HeaderValue, header};
use tracing::{info, warn};

use super::dial::{Http, Route};
use super::plugin::Issued;
use super::profile::{Origin, Profile, basic};
use super::tls::{Identity, Tls, Trust};
use super::url::Url;
use super::{Error, proxy};
use crate::off_thread;

pub struct Session {
    origin: Origin,
    profile: Profile,
    ambient_proxy: Option<Url>,
    /// From the token file.
    token: Option<HeaderValue>,
    issued: Option<Issued>,
    /// How often the plugin has given credentials.
    issues: u64,
    /// What `http` was made from.
    transport: Transport,
    http: Http,
    complaints: Vec<String>,
}

#[derive(PartialEq)]
struct Transport {
    route: Route,
    trust: Trust,
    identity: Option<Identity>,
}

/// What one request needs.
pub struct Ticket {
    pub http: Http,
    pub server: Url,
    pub headers: HeaderMap,
    pub compresses: bool,
    pub issue: u64,
}

impl Session {
    /// A plugin is not run yet. What it needs may be missing at a node's start, and requests are tried again.
    pub async fn open(origin: Origin) -> Result<Self, Error> {
        off_thread(move || {
            let profile = origin.load()?;
            let ambient_proxy = proxy::from_environment(&profile.server, |name| std::env::var(name).ok());
            let token =
                profile.read_token().or_else(|error| profile.authorization.as_ref().map(|_| None).ok_or(error))?;
            let transport = Transport::read(&profile, ambient_proxy.clone(), None)?;
            let (http, complaints) = (transport.client()?, Vec::new());
            let session =
                Self { origin, profile, ambient_proxy, token, issued: None, issues: 0, transport, http, complaints };
            session.announce();
            Ok(session)
        })
        .await
    }

    pub async fn ticket(&mut self) -> Result<Ticket, Error> {
        let outcomes = [self.renew_profile().await, self.renew_token().await];
        if let Some(plugin) =
            self.profile.plugin.as_ref().filter(|_| !self.issued.as_ref().is_some_and(Issued::is_current))
        {
            (self.issued, self.issues) = (Some(plugin.run().await?), self.issues + 1);
        }
        let outcomes = outcomes.into_iter().chain([self.renew_transport().await]);
        let complaints = Vec::from_iter(outcomes.filter_map(Result::err).map(|error| error.to_string()));
        for error in complaints.iter().filter(|it| !self.complaints.contains(it)) {
            warn!(error, "cannot renew the API server's credentials; the last good ones stay in use");
        }
        self.complaints = complaints;

        let (route, mut headers) = (&self.transport.route, self.profile.impersonation.clone());
        let issued = self.issued.as_ref().and_then(|issued| issued.authorization.as_ref());
        let authorization = issued.or(self.token.as_ref()).or(self.profile.authorization.as_ref());
        // A proxy of any kind could read it in plain HTTP.
        if let Some(value) = authorization.filter(|_| route.proxy.is_none() || route.server.is_tls()) {
            headers.insert(header::AUTHORIZATION, value.clone());
        }
        if let Some((user, password)) = route.forwarder().and_then(|proxy| proxy.login.as_ref()) {
            headers.insert(header::PROXY_AUTHORIZATION, basic(user, password)?);
        }
        let (http, server, compresses) = (self.http.clone(), route.server.clone(), self.profile.compresses);
        Ok(Ticket { http, server, headers, compresses, issue: self.issues })
    }

    /// The server did not take a ticket, so its plugin is asked again unless that has happened since.
    pub fn refused(&mut self, issue: u64) {
        self.issued.take_if(|_| issue == self.issues);
    }

    async fn renew_profile(&mut self) -> Result<(), Error> {
        let origin = self.origin.clone();
        // A pipe can be read only once.
        let load = move || origin.kubeconfig.as_ref().is_some_and(|path| path.is_file()).then(|| origin.load());
        let Some(profile) = off_thread(load).await.transpose()? else { return Ok(()) };
        // Another server may be another cluster, where the watches' resource versions mean nothing.
        if profile.server != self.profile.server {
            return Err(Error::Moved(profile.server.to_string()));
        }
        if profile != self.profile {
            self.issued.take_if(|_| profile.plugin != self.profile.plugin);
            self.profile = profile;
            self.announce();
        }
        Ok(())
    }

    async fn renew_token(&mut self) -> Result<(), Error> {
        let profile = self.profile.clone();
        self.token = off_thread(move || profile.read_token()).await?;
        Ok(())
    }

    async fn renew_transport(&mut self) -> Result<(), Error> {
        let (profile, proxy) = (self.profile.clone(), self.ambient_proxy.clone());
        let issued = self.issued.as_ref().and_then(|issued| issued.identity.clone());
        let transport = off_thread(move || Transport::read(&profile, proxy, issued)).await?;
        if transport != self.transport {
            (self.http, self.transport) = (transport.client()?, transport);
            info!("new connections to the API server use the renewed certificates and settings");
        }
        Ok(())
    }

    fn announce(&self) {
        let Profile { server, authorization, token_file, plugin, .. } = &self.profile;
        if let Some(proxy) = self.profile.proxy.as_ref().or(self.ambient_proxy.as_ref()) {
            info!(%server, %proxy, "the API server is reached through a proxy");
        }
        if server.is_tls() && self.profile.skips_verification {
            warn!(%server, "insecure-skip-tls-verify is set, so anyone on the path can pass for the API server");
        }
        if !server.is_tls() && (authorization.is_some() || token_file.is_some() || plugin.is_some()) {
            warn!(%server, "the credentials are sent unencrypted; use an https address");
        }
    }
}

impl Transport {
    fn read(profile: &Profile, ambient_proxy: Option<Url>, issued: Option<Identity>) -> Result<Self, Error> {
        let route = Route {
            server: profile.server.clone(),
            server_name: profile.server_name.as_ref().unwrap_or(&profile.server.host).clone(),
            proxy: profile.proxy.clone().or(ambient_proxy),
        };
        let trust = match &profile.authorities {
            _ if profile.skips_verification => Trust::Anyone,
            Some(bundle) => Trust::Authorities(bundle.read()?),
            None => Trust::System,
        };
        let identity = match &profile.identity {
            Some((certificate, key)) => Some(Identity { certificate: certificate.read()?, key: key.read()? }),
            None => issued,
        };
        Ok(Self { route, trust, identity })
    }

    fn client(&self) -> Result<Http, Error> {
        self.route.client(Tls::new(&self.trust, self.identity.as_ref())?)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use serde_json::{Value, json};

    use super::*;

    fn save(folder: &Path, server: &str, user: Value) -> Origin {
        let cluster = json!({"server": server, "insecure-skip-tls-verify": true});
        let file = json!({"clusters": [{"cluster": cluster}], "users": [{"user": user}]});
        fs::write(folder.join("kubeconfig"), file.to_string()).unwrap();
        Origin { kubeconfig: Some(folder.join("kubeconfig")), master: None }
    }

    async fn token(session: &mut Session) -> String {
        match session.ticket().await {
            Ok(ticket) => ticket.headers[header::AUTHORIZATION].to_str().unwrap().replace("Bearer ", ""),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test]
    async fn a_token_is_the_last_good_one() {
        let folder = tempfile::tempdir().unwrap();
        let origin = save(folder.path(), "https://one", json!({"token": "stale", "tokenFile": "token"}));
        let session = &mut Session::open(origin).await.unwrap();
        assert_eq!(token(session).await, "stale");
        for (written, used) in [("first\n", "first"), ("", "first"), ("a\nb", "first"), (" second\r\n", "second")] {
            fs::write(folder.path().join("token"), written).unwrap();
            assert_eq!(token(session).await, used);
        }
        for (server, written) in [("https://one", "third"), ("https://two", "fourth"), ("junk", "fifth")] {
            save(folder.path(), server, json!({"token": written}));
            assert_eq!(token(session).await, "third");
        }
    }

    #[tokio::test]
    async fn no_proxy_sees_a_token() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        for (server, proxy) in ["http", "https"].into_iter().flat_map(|it| [(it, "http"), (it, "socks5")]) {
            let cluster = json!({"server": format!("{server}://one"), "proxy-url": format!("{proxy}://two")});
            let file = json!({"clusters": [{"cluster": cluster}], "users": [{"user": {"token": "secret"}}]});
            fs::write(&path, file.to_string()).unwrap();
            let mut session =
                Session::open(Origin { kubeconfig: Some(path.to_path_buf()), master: None }).await.unwrap();
            let is_sent = session.ticket().await.unwrap().headers.contains_key(header::AUTHORIZATION);
            assert_eq!(is_sent, server == "https", "{server} through {proxy}");
        }
    }

    #[tokio::test]
    async fn a_plugin_is_asked_again_after_an_expiry_or_a_refusal() {
        let folder = tempfile::tempdir().unwrap();
        let answer = folder.path().join("answer");
        let exec = json!({"command": "cat", "args": [answer]});
        let session = &mut Session::open(save(folder.path(), "https://one", json!({"exec": exec}))).await.unwrap();
        let issue = |status: Value| fs::write(&answer, json!({"status": status}).to_string()).unwrap();
        assert!(token(session).await.contains("failed with exit status: 1"));
        issue(json!({"clientKeyData": "alone"}));
        assert!(token(session).await.contains("both a certificate and its key"));
        issue(json!({"token": "expired", "expirationTimestamp": "2020-01-01T00:00:00Z"}));
        assert_eq!(token(session).await, "expired");
        issue(json!({"token": "lasting"}));
        assert_eq!(token(session).await, "lasting");
        issue(json!({"token": "next"}));
        session.refused(session.issues - 1);
        assert_eq!(token(session).await, "lasting");
        session.refused(session.issues);
        assert_eq!(token(session).await, "next");

        let config = json!({"cmd-path": "cat", "cmd-args": answer, "token-key": "{.status.token}"});
        issue(json!({"token": "provided"}));
        save(folder.path(), "https://one", json!({"auth-provider": {"name": "gcp", "config": config}}));
        assert_eq!(token(session).await, "provided");
    }
}
