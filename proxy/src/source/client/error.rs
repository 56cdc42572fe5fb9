//! Why the API server's address or credentials cannot be used. No message holds a secret.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the {what} {path:?}: {cause}")]
    Read { what: &'static str, path: PathBuf, cause: std::io::Error },
    #[error("the kubeconfig is not valid: {0}")]
    Syntax(String),
    #[error("the kubeconfig has no context named {0:?}; add it, or name one that is there")]
    NoContext(String),
    #[error("the kubeconfig names no server; set current-context and its cluster's server, or pass --master")]
    NoServer,
    #[error("the kubeconfig now names the server {0}; restart Fairlead to use it")]
    Moved(String),
    #[error("no service account to use ({0}); outside a pod, pass --kubeconfig or --manifests")]
    InCluster(String),
    #[error("the API server's address {0:?} must be a URL such as https://192.0.2.1:6443")]
    Server(String),
    #[error("the proxy's address {0:?} must be an http, https or socks5 URL such as http://192.0.2.2:3128")]
    Proxy(String),
    #[error("{0:?} is not a host name or an IP address; correct the server or tls-server-name")]
    ServerName(String),
    #[error("the kubeconfig's {0}-data is not base64; encode the PEM file with base64 -w0")]
    Base64(&'static str),
    #[error("the {0} has a character that HTTP does not allow in a header, such as a line break; remove it")]
    Header(&'static str),
    #[error("the token file {0:?} is empty; write the token to it")]
    EmptyToken(PathBuf),
    #[error("the {0} holds no certificate in PEM form; convert it with openssl x509")]
    NoCertificate(&'static str),
    #[error("the client certificate needs a client-key in PEM form, without a passphrase")]
    NoKey,
    #[error("the client-key is not the client certificate's; give the pair that was issued together")]
    WrongKey,
    #[error("OpenSSL refuses the credentials: {0}")]
    Tls(#[from] openssl::error::ErrorStack),
    #[error("the kubeconfig's auth-provider {0:?} gives no token; use an exec plugin or a tokenFile")]
    Provider(String),
    #[error("the credential plugin {command:?} {cause}")]
    Plugin { command: PathBuf, cause: String },
}
