//! TLS by OpenSSL, set to check what Go checks.

use std::net::IpAddr;
use std::pin::Pin;

use hyper_openssl::SslStream;
use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslVerifyMode, SslVersion};
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use openssl::x509::{X509, X509VerifyResult};

use super::Error;

/// For TLS 1.2: forward secrecy and authenticated encryption only.
const CIPHERS: &str = "ECDHE+AESGCM:ECDHE+CHACHA20";
const PEM_START: &str = "-----BEGIN CERTIFICATE-----";

/// In PEM form. The certificate may be followed by its issuers.
#[derive(Clone, PartialEq)]
pub struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

#[derive(Clone, PartialEq)]
pub enum Trust {
    System,
    /// These in PEM form, and no others.
    Authorities(Vec<u8>),
    Anyone,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the certificate of {0} is refused: {1}; check certificate-authority, the server's name and the clock")]
    Refused(String, X509VerifyResult),
    #[error("no TLS session with {0}: {1}")]
    Failed(String, openssl::ssl::Error),
    #[error(transparent)]
    Setup(#[from] ErrorStack),
}

/// A name that a certificate can be checked for. To OpenSSL an empty one means any, and a leading dot any subdomain.
#[derive(Clone)]
pub struct PeerName(String);

impl PeerName {
    pub fn new(text: &str) -> Result<Self, Error> {
        let name = text.trim_matches(['[', ']']).trim_end_matches('.');
        let is_label =
            |it: &str| !it.is_empty() && it.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        let is_valid = name.parse::<IpAddr>().is_ok() || name.len() <= 253 && name.split('.').all(is_label);
        if is_valid { Ok(Self(name.into())) } else { Err(Error::ServerName(text.into())) }
    }
}

pub struct Tls(SslContext);

impl Tls {
    pub fn new(trust: &Trust, identity: Option<&Identity>) -> Result<Self, Error> {
        // SslConnector would load the system's authorities in every case.
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
        context.set_cipher_list(CIPHERS)?;
        context.set_options(SslOptions::NO_COMPRESSION | SslOptions::NO_RENEGOTIATION);
        // A write that would block is repeated later, from another buffer.
        context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE | SslMode::AUTO_RETRY);
        // The client's key is for the server to judge. The server's chain needs 112 bits, whatever the host's settings.
        context.set_security_level(1);
        context.verify_param_mut().set_auth_level(2);
        // Every given certificate is an anchor, even if it is not self-signed.
        context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
        context.set_verify(if *trust == Trust::Anyone { SslVerifyMode::NONE } else { SslVerifyMode::PEER });
        match trust {
            Trust::System => context.set_default_verify_paths()?,
            Trust::Authorities(bundle) => add_authorities(&mut context, bundle)?,
            Trust::Anyone => {}
        }
        identity.map_or(Ok(()), |identity| add_identity(&mut context, identity))?;
        Ok(Self(context.build()))
    }

    /// `protocols` are in ALPN's wire form.
    pub async fn secure<S: hyper::rt::Read + hyper::rt::Write + Unpin>(
        &self,
        stream: S,
        PeerName(name): &PeerName,
        protocols: &[u8],
    ) -> Result<SslStream<S>, HandshakeError> {
        let mut session = Ssl::new(&self.0)?;
        session.set_alpn_protos(protocols)?;
        session.param_mut().set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS | X509CheckFlags::NEVER_CHECK_SUBJECT);
        match name.parse() {
            Ok(address) => session.param_mut().set_ip(address)?,
            Err(_) => session.set_hostname(name).and_then(|()| session.param_mut().set_host(name))?,
        }
        let mut stream = SslStream::new(session, stream)?;
        let Err(error) = Pin::new(&mut stream).connect().await else { return Ok(stream) };
        Err(match stream.ssl().verify_result() {
            X509VerifyResult::OK => HandshakeError::Failed(name.clone(), error),
            verdict => HandshakeError::Refused(name.clone(), verdict),
        })
    }
}

/// One damaged certificate does not spoil a bundle.
fn add_authorities(context: &mut SslContextBuilder, bundle: &[u8]) -> Result<(), Error> {
    let text = String::from_utf8_lossy(bundle);
    let read = |block| X509::from_pem(format!("{PEM_START}{block}").as_bytes()).ok();
    // With headers, a block would make OpenSSL ask for a passphrase.
    let blocks = text.split(PEM_START).skip(1).filter(|block| !block.trim_start().starts_with("Proc-Type"));
    let authorities = Vec::from_iter(blocks.filter_map(read));
    if authorities.is_empty() {
        return Err(Error::NoCertificate("certificate-authority"));
    }
    Ok(authorities.into_iter().try_for_each(|authority| context.cert_store_mut().add_cert(authority))?)
}

fn add_identity(context: &mut SslContextBuilder, identity: &Identity) -> Result<(), Error> {
    let mut chain = X509::stack_from_pem(&identity.certificate).unwrap_or_default().into_iter();
    let own = chain.next().ok_or(Error::NoCertificate("client certificate"))?;
    // Without a callback, OpenSSL would ask the terminal for an encrypted key's passphrase.
    let key = PKey::private_key_from_pem_callback(&identity.key, |_| Ok(0)).map_err(|_| Error::NoKey)?;
    context.set_certificate(&own)?;
    chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?;
    context.set_private_key(&key).and_then(|()| context.check_private_key()).map_err(|_| Error::WrongKey)
}
