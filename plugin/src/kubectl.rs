//! Runs kubectl.

use std::process::{Output, Stdio};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cli::Options;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run kubectl: {0}; it must be on the PATH")]
    Start(std::io::Error),
    #[error("no answer within {0:?}; --request-timeout sets that limit")]
    Silent(Duration),
    #[error("{0}")]
    Failed(String),
    #[error("cannot read what kubectl printed: {0}")]
    Unreadable(#[from] serde_json::Error),
}

#[derive(Clone)]
pub struct Kubectl {
    flags: Vec<String>,
    namespace: Option<String>,
    patience: Duration,
}

#[derive(Deserialize)]
struct List<T> {
    items: Vec<T>,
}

impl Kubectl {
    pub fn new(options: &Options) -> Self {
        Self { flags: options.for_kubectl(), namespace: options.namespace.clone(), patience: options.request_timeout }
    }

    /// Whatever its exit status.
    pub async fn output(&self, arguments: &[&str]) -> Result<Output, Error> {
        let mut command = tokio::process::Command::new("kubectl");
        command.args(&self.flags).args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        let output = tokio::time::timeout(self.patience, command.output()).await;
        output.map_err(|_| Error::Silent(self.patience))?.map_err(Error::Start)
    }

    pub async fn text(&self, arguments: &[&str]) -> Result<String, Error> {
        let output = self.output(arguments).await?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).into()),
            false => Err(Error::Failed(complaint(&output))),
        }
    }

    pub async fn list<T: DeserializeOwned>(&self, kind: &str, flags: &[&str]) -> Result<Vec<T>, Error> {
        let text = self.text(&[&["get", kind, "--output=json"], flags].concat()).await?;
        Ok(serde_json::from_str::<List<T>>(&text)?.items)
    }

    pub async fn get<T: DeserializeOwned>(&self, kind: &str, namespace: &str, name: &str) -> Result<Option<T>, Error> {
        let text =
            self.text(&["get", kind, name, "--namespace", namespace, "--output=json", "--ignore-not-found"]).await?;
        Ok(Some(text).filter(|it| !it.trim().is_empty()).map(|it| serde_json::from_str(&it)).transpose()?)
    }

    /// That of `-n`, or else of the context.
    pub async fn namespace(&self) -> Result<String, Error> {
        let given = match &self.namespace {
            Some(namespace) => namespace.clone(),
            // In a pod there is no context.
            None => match self.text(&["config", "view", "--minify", "--output=jsonpath={..namespace}"]).await {
                Err(Error::Failed(_)) => String::new(),
                result => result?,
            },
        };
        Ok(if given.is_empty() { "default".into() } else { given })
    }
}

/// The last thing that it had to say, without kubectl's word on the exit status of a command in a pod.
pub fn complaint(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    let mut lines =
        text.lines().filter(|it| !it.trim().is_empty() && !it.starts_with("command terminated with exit code"));
    let line = lines.clone().rfind(|it| it.to_lowercase().starts_with("error")).or(lines.next_back());
    line.map_or(format!("it ended with {}", output.status), Into::into)
}
