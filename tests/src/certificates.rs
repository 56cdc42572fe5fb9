//! Keys and certificates, sound and unsound.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{BasicConstraints, ExtendedKeyUsage, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

const DAY: i64 = 86_400;

/// A certificate with its key.
#[derive(Clone)]
pub struct Certified {
    pub certificate: X509,
    pub key: PKey<Private>,
}

/// What a certificate is to say.
pub struct Draft {
    pub common_name: String,
    /// A host name or an IP address.
    pub host: Option<String>,
    pub key: PKey<Private>,
    pub is_authority: bool,
    pub is_expired: bool,
    pub is_for_clients_only: bool,
    pub is_version_1: bool,
}

pub fn curve_key(curve: Nid) -> PKey<Private> {
    EcGroup::from_curve_name(curve).and_then(|group| PKey::from_ec_key(EcKey::generate(&group)?)).expect("a key")
}

impl Draft {
    pub fn named(common_name: &str) -> Self {
        Self {
            common_name: common_name.into(),
            host: None,
            key: curve_key(Nid::X9_62_PRIME256V1),
            is_authority: false,
            is_expired: false,
            is_for_clients_only: false,
            is_version_1: false,
        }
    }

    pub fn server(host: &str) -> Self {
        Self { host: Some(host.into()), ..Self::named(host) }
    }

    pub fn authority(common_name: &str) -> Self {
        Self { is_authority: true, ..Self::named(common_name) }
    }

    pub fn signed_by(self, issuer: &Certified) -> Certified {
        self.sign(Some(issuer)).expect("a certificate")
    }

    pub fn self_signed(self) -> Certified {
        self.sign(None).expect("a certificate")
    }

    fn sign(self, issuer: Option<&Certified>) -> Result<Certified, ErrorStack> {
        let (mut draft, mut name) = (X509::builder()?, X509Name::builder()?);
        name.append_entry_by_nid(Nid::COMMONNAME, &self.common_name)?;
        let name = name.build();
        draft.set_version(if self.is_version_1 { 0 } else { 2 })?;
        draft.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
        draft.set_subject_name(&name)?;
        draft.set_issuer_name(issuer.map_or(&name, |it| it.certificate.subject_name()))?;
        draft.set_pubkey(&self.key)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock").as_secs() as i64;
        draft.set_not_before(&*Asn1Time::from_unix(now - 2 * DAY)?)?;
        draft.set_not_after(&*Asn1Time::from_unix(if self.is_expired { now - DAY } else { now + 30 * DAY })?)?;
        if self.is_authority {
            draft.append_extension(BasicConstraints::new().critical().ca().build()?)?;
        }
        if self.is_for_clients_only {
            draft.append_extension(ExtendedKeyUsage::new().client_auth().build()?)?;
        }
        if let Some(host) = &self.host {
            let mut names = SubjectAlternativeName::new();
            let names = if host.parse::<std::net::IpAddr>().is_ok() { names.ip(host) } else { names.dns(host) };
            draft.append_extension(names.build(&draft.x509v3_context(None, None))?)?;
        }
        draft.sign(issuer.map_or(&self.key, |it| &it.key), MessageDigest::sha256())?;
        Ok(Certified { certificate: draft.build(), key: self.key })
    }
}

impl Certified {
    pub fn certificate_pem(&self) -> String {
        String::from_utf8(self.certificate.to_pem().expect("PEM")).expect("text")
    }

    pub fn key_pem(&self) -> String {
        String::from_utf8(self.key.private_key_to_pem_pkcs8().expect("PEM")).expect("text")
    }

    /// Writes both to one file.
    pub fn save(&self, path: &Path) {
        std::fs::write(path, self.certificate_pem() + &self.key_pem()).expect("a file");
    }
}

/// The authorities of a control plane, and the certificates that its API server shows to those who ask for them.
pub struct Authorities {
    /// The API server takes the client certificates that it signs.
    pub root: Certified,
    /// Signed by the root, and the issuer of `below.lab`.
    pub intermediate: Certified,
    /// The certificate of `self-signed.lab`, with `CA:TRUE` and a P-521 key.
    pub self_signed: Certified,
}

impl Authorities {
    pub(crate) fn new() -> Self {
        let root = Draft::authority("root").self_signed();
        let own = Draft { is_authority: true, key: curve_key(Nid::SECP521R1), ..Draft::server("self-signed.lab") };
        Self { intermediate: Draft::authority("intermediate").signed_by(&root), self_signed: own.self_signed(), root }
    }

    /// Writes the API server's files, and returns its flags for them.
    pub(crate) fn install(&self, folder: &Path) -> Vec<String> {
        let of_root = |draft: Draft| draft.signed_by(&self.root);
        let servers = [
            ("api.lab", of_root(Draft::server("api.lab"))),
            ("wild.card.lab", of_root(Draft::server("*.card.lab"))),
            ("below.lab", Draft::server("below.lab").signed_by(&self.intermediate)),
            ("self-signed.lab", self.self_signed.clone()),
            ("expired.lab", of_root(Draft { is_expired: true, ..Draft::server("expired.lab") })),
            ("misnamed.lab", of_root(Draft::server("other.lab"))),
            ("common-name.lab", of_root(Draft::named("common-name.lab"))),
            ("client.lab", of_root(Draft { is_for_clients_only: true, ..Draft::server("client.lab") })),
        ];
        let clients = folder.join("clients.crt");
        std::fs::write(&clients, self.root.certificate_pem()).expect("a file");
        let flags = servers.map(|(name, certified)| {
            let path = folder.join(format!("{name}.pem"));
            certified.save(&path);
            format!("--tls-sni-cert-key={0},{0}:{name}", path.display())
        });
        flags.into_iter().chain([format!("--client-ca-file={}", clients.display())]).collect()
    }
}
