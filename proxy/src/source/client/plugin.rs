//! Runs a program that prints credentials.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use http::HeaderValue;
use jiff::Timestamp;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::Error;
use super::profile::bearer;
use super::tls::Identity;

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_LEN: u64 = 1 << 20;
/// Credentials must not expire on their way to the server.
const MARGIN_SECONDS: i64 = 10;

#[derive(Clone, PartialEq)]
pub struct Plugin {
    pub command: PathBuf,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    pub install_hint: String,
    pub answer: Answer,
}

/// The form of a plugin's output.
#[derive(Clone, PartialEq)]
pub enum Answer {
    ExecCredential,
    Token,
    /// With JSON pointers to the values.
    Json {
        token: String,
        expiry: Option<String>,
    },
}

pub struct Issued {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Identity>,
    expiry: Option<Timestamp>,
}

impl Issued {
    pub fn is_current(&self) -> bool {
        self.expiry.is_none_or(|expiry| Timestamp::now().as_second() + MARGIN_SECONDS < expiry.as_second())
    }
}

impl Plugin {
    pub async fn run(&self) -> Result<Issued, Error> {
        let output = tokio::time::timeout(PATIENCE, self.output()).await;
        let output = output.unwrap_or_else(|_| Err(format!("did not end within {PATIENCE:?}")));
        output
            .and_then(|output| self.read(&output))
            .map_err(|cause| Error::Plugin { command: self.command.clone(), cause })
    }

    /// What the plugin says on its standard error goes to the log.
    async fn output(&self) -> Result<String, String> {
        let mut command = Command::new(&self.command);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let hint =
            if self.install_hint.is_empty() { "install it, or correct the kubeconfig" } else { &self.install_hint };
        let mut child = child.map_err(|error| format!("cannot be started: {error}; {hint}"))?;
        let mut output = String::new();
        if let Some(pipe) = child.stdout.take() {
            pipe.take(MAX_OUTPUT_LEN)
                .read_to_string(&mut output)
                .await
                .map_err(|error| format!("cannot be read: {error}"))?;
        }
        let status = child.wait().await.map_err(|error| format!("cannot be waited for: {error}"))?;
        if status.success() { Ok(output) } else { Err(format!("failed with {status}; its own message is above")) }
    }

    fn read(&self, output: &str) -> Result<Issued, String> {
        let document = || serde_saphyr::from_str(output).map_err(|_| "printed neither JSON nor YAML");
        let (document, token, expiry): (Value, _, _) = match &self.answer {
            Answer::ExecCredential => (document()?, "/status/token", Some("/status/expirationTimestamp")),
            Answer::Json { token, expiry } => (document()?, token.as_str(), expiry.as_deref()),
            Answer::Token => (output.into(), "", None),
        };
        let text = |pointer| document.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        let identity = match (text("/status/clientCertificateData"), text("/status/clientKeyData")) {
            (Some(certificate), Some(key)) => Some(Identity { certificate: certificate.into(), key: key.into() }),
            (None, None) if text(token).is_some() => None,
            _ => return Err("must print a token, or both a certificate and its key".into()),
        };
        let authorization = text(token).map(bearer).transpose().map_err(|error| format!("is at fault: {error}"))?;
        let expiry = expiry.and_then(text).map(str::parse).transpose();
        Ok(Issued {
            authorization,
            identity,
            expiry: expiry.map_err(|_| "printed an expiry that is not in RFC 3339 form")?,
        })
    }
}
