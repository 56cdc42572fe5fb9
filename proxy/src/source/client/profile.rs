//! Where the API server is and who Fairlead is to it, from a kubeconfig or from the pod.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue};

use super::plugin::Plugin;
use super::url::Url;
use super::{Error, kubeconfig};

const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const MAX_FILE_LEN: u64 = 16 << 20;

/// The flags that lead to a [`Profile`].
#[derive(Clone)]
pub struct Origin {
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct Profile {
    pub(super) server: Url,
    pub(super) server_name: Option<String>,
    pub(super) proxy: Option<Url>,
    pub(super) skips_verification: bool,
    pub(super) compresses: bool,
    /// Without any, the system's are trusted.
    pub(super) authorities: Option<Pem>,
    /// A certificate and its key.
    pub(super) identity: Option<(Pem, Pem)>,
    /// The `Authorization` header, unless a token file or a plugin gives one.
    pub(super) authorization: Option<HeaderValue>,
    pub(super) token_file: Option<PathBuf>,
    pub(super) plugin: Option<Plugin>,
    pub(super) impersonation: HeaderMap,
}

#[derive(Clone, PartialEq)]
pub enum Pem {
    Given(Vec<u8>),
    File(&'static str, PathBuf),
}

impl Origin {
    pub fn load(&self) -> Result<Profile, Error> {
        let Some(path) = &self.kubeconfig else { return self.master.as_deref().map_or_else(in_cluster, Profile::at) };
        let folder = std::path::absolute(path).unwrap_or_default();
        let bytes = read("kubeconfig", path)?;
        match kubeconfig::parse(&bytes, folder.parent().unwrap_or(&folder), self.master.as_deref())? {
            Some(profile) => Ok(profile),
            None => in_cluster().map_err(|_| Error::NoServer),
        }
    }
}

impl Profile {
    /// An anonymous client of `server`.
    pub(super) fn at(server: &str) -> Result<Self, Error> {
        let server = Url::parse(server, &["http", "https"]).map_err(Error::Server)?;
        Ok(Self {
            authorization: server.login.as_ref().map(|(user, password)| basic(user, password)).transpose()?,
            server,
            server_name: None,
            proxy: None,
            skips_verification: false,
            compresses: true,
            authorities: None,
            identity: None,
            token_file: None,
            plugin: None,
            impersonation: HeaderMap::new(),
        })
    }

    /// The `Authorization` header that the token file gives now.
    pub(super) fn read_token(&self) -> Result<Option<HeaderValue>, Error> {
        let Some(path) = &self.token_file else { return Ok(None) };
        match String::from_utf8_lossy(&read("token file", path)?).trim() {
            "" => Err(Error::EmptyToken(path.clone())),
            token => bearer(token).map(Some),
        }
    }
}

impl Pem {
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        match self {
            Self::Given(bytes) => Ok(bytes.clone()),
            Self::File(what, path) => read(what, path),
        }
    }
}

fn in_cluster() -> Result<Profile, Error> {
    let variable = |name| {
        let value = std::env::var(name).ok().filter(|value| !value.is_empty());
        value.ok_or_else(|| Error::InCluster(format!("{name} is not set")))
    };
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host };
    let server = if port == "443" { format!("https://{host}") } else { format!("https://{host}:{port}") };
    let folder = Path::new(ACCOUNT_FOLDER);
    let profile = Profile {
        authorities: Some(Pem::File("service account's CA", folder.join("ca.crt"))),
        token_file: Some(folder.join("token")),
        ..Profile::at(&server)?
    };
    profile.read_token().map_err(|error| Error::InCluster(error.to_string()))?;
    Ok(profile)
}

fn read(what: &'static str, path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let cause = match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= MAX_FILE_LEN => return Ok(bytes),
        Ok(_) => io::Error::other(format!("larger than the limit of {} MiB", MAX_FILE_LEN >> 20)),
        Err(cause) => cause,
    };
    Err(Error::Read { what, path: path.into(), cause })
}

pub fn bearer(token: &str) -> Result<HeaderValue, Error> {
    secret("token", format!("Bearer {}", token.trim()))
}

pub fn basic(user: &str, password: &str) -> Result<HeaderValue, Error> {
    secret("password", format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

fn secret(what: &'static str, text: String) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::try_from(text).map_err(|_| Error::Header(what))?;
    value.set_sensitive(true);
    Ok(value)
}
