//! The forms of kubeconfig, key, certificate, token and proxy that client-go takes, against the real API server.

mod tunnel;

use std::fs;
use std::process::Command;

use lab::certificates::{Certified, Draft, curve_key};
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::rsa::Rsa;
use openssl::symm::Cipher;

use self::tunnel::Tunnel;
use crate::front::Front;
use crate::support::*;

scenarios! {
    every_form_of_user_is_taken: in_one_mode(),
    every_form_of_cluster_is_taken: in_one_mode(),
    an_unsound_server_is_refused: in_one_mode(),
    proxies_are_used: in_one_mode(),
    renewed_files_are_read_again:
        differs("kube-proxy 1.34 reads a CA once, and a client certificate every five minutes").in_one_mode(),
    a_renewed_service_account_is_read_again: differs("kube-proxy 1.34 reads the CA once").in_one_mode(),
    unusable_credentials_are_named: differs("kube-proxy exits with status 1, or tries plain HTTP").in_one_mode(),
}

const USER: &str = "system:kube-proxy";
const ACCOUNT: &str = "/run/secrets/kubernetes.io/serviceaccount";

/// Writes a file beside the kubeconfig, and returns its relative path.
fn file<'a>(lab: &Lab<'_>, name: &'a str, text: impl AsRef<[u8]>) -> &'a str {
    let draft = lab.folder.join("draft");
    fs::write(&draft, text).and_then(|()| fs::rename(draft, lab.folder.join(name))).unwrap();
    name
}

fn data(text: impl AsRef<[u8]>) -> String {
    openssl::base64::encode_block(text.as_ref())
}

fn token() -> Value {
    json!({"token": "proxy"})
}

fn identity(certificate: String, key: impl AsRef<[u8]>) -> Value {
    json!({"client-certificate-data": data(certificate), "client-key-data": data(key)})
}

/// Asks for the certificate of `name`, and trusts `authority` alone.
fn asking_for(name: &str, authority: &Certified) -> Value {
    json!({"tls-server-name": name, "certificate-authority": null, "certificate-authority-data": data(authority.certificate_pem())})
}

/// The subject with a kubeconfig. The fields of `cluster` replace the lab's.
fn command(lab: &Lab<'_>, cluster: &Value, user: &Value) -> Command {
    let mut settings: Value = serde_json::from_slice(&fs::read(lab.api.kubeconfig("proxy")).unwrap()).unwrap();
    settings["clusters"][0]["cluster"].as_object_mut().unwrap().extend(cluster.as_object().unwrap().clone());
    settings["users"][0]["user"] = user.clone();
    let mut command = without_proxies(lab);
    command.arg("--kubeconfig").arg(lab.folder.join(file(lab, "kubeconfig", settings.to_string())));
    command
}

fn without_proxies(lab: &Lab<'_>) -> Command {
    let mut command = lab.subject.command(&lab.node1);
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    command
}

/// Rules outlive a proxy, so each start has to serve a Service of its own.
#[track_caller]
fn serves(lab: &Lab<'_>, case: &str, command: &mut Command) {
    let web = lab.apply(lab.service(case, Tcp).in_families(&[V4]).to(&[&lab.a]));
    let proxy = Proxy::spawn(&lab.node1, command);
    eventually(&format!("the case {case} is served"), || {
        let synced = proxy.metrics().sum("kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family=\"IPv4\"");
        require(synced > 0.0, "no sync")
    });
    lab.client.reaches(&web.cluster(), &[&lab.a]);
}

fn every_form_of_user_is_taken(lab: &Lab<'_>) {
    let root = &lab.api.authorities.root;
    let with_key = |key| Draft { key, ..Draft::named(USER) }.signed_by(root);
    let rsa = Rsa::generate(2048).unwrap();
    let old =
        Draft { is_version_1: true, key: PKey::from_rsa(rsa.clone()).unwrap(), ..Draft::named(USER) }.signed_by(root);
    let (wide, edwards) = (with_key(curve_key(Nid::SECP521R1)), with_key(PKey::generate_ed25519().unwrap()));
    let chained = Draft::named(USER).signed_by(&lab.api.authorities.intermediate);
    let bundle = [chained.key_pem(), chained.certificate_pem(), lab.api.authorities.intermediate.certificate_pem()];
    let bundle = file(lab, "bundle.pem", bundle.join("A remark\n").replace('\n', "\r\n"));
    let plugin = |status: Value| {
        let version = "client.authentication.k8s.io/v1";
        let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string();
        let script = r#"case $KUBERNETES_EXEC_INFO in *192.0.2.1:6443*) printenv ANSWER; esac"#;
        json!({"exec": {
            "apiVersion": version, "command": "sh", "args": ["-c", script], "env": [{"name": "ANSWER", "value": answer}],
            "interactiveMode": "Never", "provideClusterInfo": true,
        }})
    };
    let users = [
        ("token-file", json!({"token": "stale", "tokenFile": file(lab, "token", "proxy\n")})),
        ("version-1", identity(old.certificate_pem(), rsa.private_key_to_pem().unwrap())),
        ("p-521", identity(wide.certificate_pem(), wide.key.ec_key().unwrap().private_key_to_pem().unwrap())),
        ("one-file", json!({"client-certificate": bundle, "client-key": bundle})),
        ("exec-token", plugin(token())),
        (
            "exec-ed25519",
            plugin(json!({"clientCertificateData": edwards.certificate_pem(), "clientKeyData": edwards.key_pem()})),
        ),
        ("acting", json!({"token": "admin", "as": USER, "as-uid": "2", "as-user-extra": {"lab.test/a": ["b"]}})),
    ];
    for (case, user) in users {
        serves(lab, case, &mut command(lab, &json!({}), &user));
    }
}

fn every_form_of_cluster_is_taken(lab: &Lab<'_>) {
    let authorities = &lab.api.authorities;
    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let bundle = file(lab, "bundle.crt", format!("{damaged}{}", authorities.root.certificate_pem()));
    let server = format!("https://[{}]:6443/", lab.elsewhere.addresses[V6]);
    let clusters = [
        ("self-signed", asking_for("self-signed.lab", &authorities.self_signed)),
        ("intermediate", asking_for("below.lab", &authorities.intermediate)),
        ("ipv6", json!({"server": server, "tls-server-name": "wild.card.lab", "certificate-authority": bundle})),
        (
            "insecure",
            json!({"tls-server-name": "expired.lab", "certificate-authority": "", "insecure-skip-tls-verify": true}),
        ),
    ];
    for (case, cluster) in clusters {
        serves(lab, case, &mut command(lab, &cluster, &token()));
    }
    let serverless = json!({"server": null, "proxy-url": ""});
    serves(lab, "master", command(lab, &serverless, &token()).arg("--master=https://192.0.2.1:6443"));
    let mut trusting_the_system = command(lab, &json!({"certificate-authority": null}), &token());
    serves(lab, "system", trusting_the_system.env("SSL_CERT_FILE", lab.api.certificate()));
}

fn an_unsound_server_is_refused(lab: &Lab<'_>) {
    let root = &lab.api.authorities.root;
    let other_address = json!({"server": format!("https://[{}]:6443", lab.elsewhere.addresses[V6])});
    let cases = [
        (asking_for("misnamed.lab", root), "hostname mismatch", "valid for other.lab"),
        (asking_for("common-name.lab", root), "hostname mismatch", "legacy Common Name"),
        (other_address, "IP address mismatch", "certificate is valid for"),
        (asking_for("expired.lab", root), "has expired", "has expired"),
        (asking_for("client.lab", root), "purpose", "incompatible key usage"),
        (asking_for("api.lab", &Draft::authority("root").self_signed()), "signature failure", "unknown authority"),
        (asking_for("api.lab", &lab.api.authorities.self_signed), "local issuer", "unknown authority"),
        (
            json!({"tls-server-name": "self-signed.lab", "certificate-authority": null}),
            "self-signed",
            "unknown authority",
        ),
    ];
    // Beside a kubeconfig's own authority, the system's count for nothing.
    let system = lab.folder.join(file(lab, "system.crt", root.certificate_pem()));
    for (cluster, ours, theirs) in cases {
        let proxy = Proxy::spawn(&lab.node1, command(lab, &cluster, &token()).env("SSL_CERT_FILE", &system));
        proxy.logs(if lab.subject.is_fairlead() { ours } else { theirs });
        if lab.subject.is_fairlead() {
            let (metrics, name) = (proxy.metrics(), "rest_client_requests_total");
            let failed = metrics.sum(&format!("{name}{{code=\"<error>\""));
            assert!(failed > 0.0 && failed == metrics.sum(name), "{cluster}");
        }
    }
}

fn proxies_are_used(lab: &Lab<'_>) {
    let [v4, v6] = Family::ALL.map(|family| Tunnel::start(lab, family));
    // The node cannot resolve this name.
    let mut cluster = asking_for("", &lab.api.authorities.root);
    cluster["server"] = json!("https://api.lab:6443");
    for (scheme, tunnel) in [("http", &v4), ("https", &v4), ("socks5", &v6)] {
        cluster["proxy-url"] = json!(format!("{scheme}://me:p%40ss@{}", tunnel.address));
        serves(lab, scheme, command(lab, &cluster, &token()).env("NO_PROXY", "*"));
        assert_eq!(tunnel.requests(), [format!("{scheme} api.lab:6443 me:p@ss")]);
    }

    let mut ambient = command(lab, &json!({}), &token());
    ambient.env("HTTPS_PROXY", v6.address.to_string());
    serves(lab, "variable", ambient.env("NO_PROXY", "10.0.0.0/8"));
    assert_eq!(v6.requests(), ["http 192.0.2.1:6443 "]);
    serves(lab, "exception", ambient.env("NO_PROXY", "10.0.0.0/8, 192.0.2.0/28"));
    assert_eq!(v6.requests(), [""; 0]);

    let front = Front::start(lab);
    serves(lab, "plain", without_proxies(lab).arg("--master=http://api.lab").env("http_proxy", front.url()));
    assert!(front.requests("services", false).iter().all(|line| line.starts_with("GET http://api.lab/")));
}

fn renewed_files_are_read_again(lab: &Lab<'_>) {
    let (root, web) = (&lab.api.authorities.root, lab.apply(lab.service("web", Tcp).to(&[&lab.a])));
    let save_own = |own: Certified| (file(lab, "own.crt", own.certificate_pem()), file(lab, "own.key", own.key_pem()));
    let (certificate, key) = save_own(Draft { is_expired: true, ..Draft::named(USER) }.signed_by(root));
    let authority = file(lab, "ca.crt", lab.api.authorities.self_signed.certificate_pem());
    let cluster = json!({"tls-server-name": "api.lab", "certificate-authority": authority});
    let user = json!({"client-certificate": certificate, "client-key": key});
    let proxy = Proxy::spawn(&lab.node1, &mut command(lab, &cluster, &user));
    proxy.logs("is refused");
    file(lab, authority, root.certificate_pem());
    proxy.logs("answered 401");
    save_own(Draft::named(USER).signed_by(root));
    let proxy = proxy.synced(&Family::ALL);
    lab.client.reaches(&web.cluster(), &[&lab.a]);

    // Half of a renewal leaves the last pair in use. An Event takes a new request.
    file(lab, certificate, Draft::named(USER).signed_by(root).certificate_pem());
    let open = lab.apply(lab.service("open", Tcp).exposed().with(json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]})));
    lab.event(&open, "UnrestrictedFamily");
    proxy.logs("the last good ones stay in use");
}

fn a_renewed_service_account_is_read_again(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let stranger = lab.folder.join(file(lab, "ca.crt", lab.api.authorities.root.certificate_pem()));
    lab.node1.sh(&format!("mkdir -p {ACCOUNT}; cd {ACCOUNT}; echo expired > token; cp {stranger:?} ca.crt"));
    // An empty kubeconfig leaves the choice to the pod.
    let mut command = without_proxies(lab);
    command.arg("--kubeconfig").arg(lab.folder.join(file(lab, "kubeconfig", "")));
    command.env("KUBERNETES_SERVICE_HOST", "192.0.2.1").env("KUBERNETES_SERVICE_PORT", "6443");
    let proxy = Proxy::spawn(&lab.node1, &mut command);
    proxy.logs("is refused");
    lab.node1.sh(&format!("cp {:?} {ACCOUNT}/ca.crt", lab.api.certificate()));
    proxy.logs("answered 401");
    lab.node1.sh(&format!("echo proxy > {ACCOUNT}/token"));
    let _proxy = proxy.synced(&Family::ALL);
    lab.client.reaches(&web.cluster(), &[&lab.a]);
}

fn unusable_credentials_are_named(lab: &Lab<'_>) {
    let [own, other] = [USER; 2].map(|name| Draft::named(name).self_signed());
    let locked = own.key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_128_cbc(), b"secret").unwrap();
    let of_another_kind = PKey::generate_ed25519().unwrap().private_key_to_pem_pkcs8().unwrap();
    let cases = [
        (json!({"server": "192.0.2.1:6443"}), token(), "must be a URL"),
        (json!({"tls-server-name": ".lab"}), token(), "is not a host name"),
        (json!({"certificate-authority": file(lab, "empty", "")}), token(), "holds no certificate"),
        (json!({}), json!({"tokenFile": "absent"}), "cannot read the token file"),
        (json!({}), identity(own.certificate_pem(), other.key_pem()), "is not the client certificate's"),
        (json!({}), identity(own.certificate_pem(), of_another_kind), "is not the client certificate's"),
        (json!({}), identity(own.certificate_pem(), locked), "without a passphrase"),
    ];
    for (cluster, user, wanted) in cases {
        let mut proxy = Proxy::spawn(&lab.node1, &mut command(lab, &cluster, &user));
        assert!(proxy.exit_status().code() == Some(2) && proxy.log().contains(wanted), "{wanted}");
    }
}
