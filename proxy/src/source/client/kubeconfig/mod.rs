//! What a kubeconfig means, as client-go reads it.

mod fields;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use self::fields::{Cluster, Entry, Exec, File, Provider, User};
use super::plugin::{Answer, Plugin};
use super::profile::{Pem, Profile, basic, bearer};
use super::{Error, proxy};

const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";
/// Far below the size at which a header map panics.
const MAX_EXTRA_KEYS: usize = 1000;

/// Paths count from `folder`, and `master` replaces the server. A file that selects no cluster gives `None`.
pub fn parse(bytes: &[u8], folder: &Path, master: Option<&str>) -> Result<Option<Profile>, Error> {
    let file = merged(bytes)?;
    let named = |entries: Vec<Entry>, name: &str| entries.into_iter().find(|entry| entry.name == name);
    let context = match named(file.contexts, &file.current_context) {
        None if !file.current_context.is_empty() => {
            return Err(Error::NoContext(file.current_context));
        }
        entry => entry.unwrap_or_default().context,
    };
    let cluster = named(file.clusters, &context.cluster).unwrap_or_default().cluster;
    let user = named(file.users, &context.user).unwrap_or_default().user;
    if user.as_user_extra.len() > MAX_EXTRA_KEYS {
        return Err(Error::Syntax(format!("as-user-extra has more than {MAX_EXTRA_KEYS} keys")));
    }
    let server = match master.unwrap_or(&cluster.server) {
        "" if cluster == Cluster::default() => return Ok(None),
        "" => return Err(Error::NoServer),
        server => server,
    };
    let mut profile = Profile {
        server_name: given(&cluster.tls_server_name).map(Into::into),
        proxy: given(&cluster.proxy_url).map(proxy::parse).transpose()?,
        skips_verification: cluster.insecure_skip_tls_verify,
        compresses: !cluster.disable_compression,
        authorities: pem(
            "certificate-authority",
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
            folder,
        )?,
        identity: identity(&user, folder)?,
        impersonation: impersonation(&user).ok_or(Error::Header("user to act as"))?,
        ..Profile::at(server)?
    };
    if let Some(provider) = &user.auth_provider {
        from_provider(provider, &mut profile)?;
    } else if !user.username.is_empty() {
        profile.authorization = Some(basic(&user.username, &user.password)?);
    } else if !(user.token.is_empty() && user.token_file.is_empty()) {
        profile.authorization = given(&user.token).map(bearer).transpose()?;
        profile.token_file = given(&user.token_file).map(|path| folder.join(path));
    } else if let Some(exec) = user.exec.filter(|_| profile.identity.is_none()) {
        profile.plugin = Some(plugin(exec, &cluster, server, &profile, folder)?);
    }
    Ok(Some(profile))
}

/// Of several documents the first to define a name counts.
fn merged(mut bytes: &[u8]) -> Result<File, Error> {
    let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let mut whole = File::default();
    for document in serde_saphyr::read_with_options::<_, File>(&mut bytes, options) {
        // A snippet would put the credentials in the log.
        let document = document.map_err(|error| Error::Syntax(error.without_snippet().to_string()))?;
        if whole.current_context.is_empty() {
            whole.current_context = document.current_context;
        }
        whole.contexts.extend(document.contexts);
        whole.clusters.extend(document.clusters);
        whole.users.extend(document.users);
    }
    Ok(whole)
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn pem(field: &'static str, data: &str, path: &str, folder: &Path) -> Result<Option<Pem>, Error> {
    let Some(data) = given(data) else { return Ok(given(path).map(|path| Pem::File(field, folder.join(path)))) };
    let bytes = BASE64_STANDARD.decode(String::from_iter(data.split_whitespace())).map_err(|_| Error::Base64(field))?;
    Ok(Some(Pem::Given(bytes)))
}

fn identity(user: &User, folder: &Path) -> Result<Option<(Pem, Pem)>, Error> {
    let certificate = pem("client-certificate", &user.client_certificate_data, &user.client_certificate, folder)?;
    let Some(certificate) = certificate else { return Ok(None) };
    let key = pem("client-key", &user.client_key_data, &user.client_key, folder)?;
    Ok(Some((certificate, key.ok_or(Error::NoKey)?)))
}

fn impersonation(user: &User) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    let mut add = |name: &str, values: &[String]| {
        let name = HeaderName::try_from(format!("impersonate-{name}")).ok()?;
        let mut values = values.iter().filter(|value| !value.is_empty());
        values.try_for_each(|value| headers.try_append(&name, HeaderValue::try_from(value).ok()?).ok().map(drop))
    };
    add("user", std::slice::from_ref(&user.as_user))?;
    add("uid", std::slice::from_ref(&user.as_uid))?;
    add("group", &user.as_groups)?;
    for (key, values) in &user.as_user_extra {
        add(&format!("extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC)), values)?;
    }
    Some(headers)
}

fn plugin(exec: Exec, cluster: &Cluster, server: &str, profile: &Profile, folder: &Path) -> Result<Plugin, Error> {
    let command = given(&exec.command).ok_or_else(|| Error::Syntax("exec needs a command".into()))?;
    let mut request = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
    if exec.provide_cluster_info {
        let authorities = profile.authorities.as_ref().map(Pem::read).transpose()?;
        request["spec"]["cluster"] = json!({
            "server": server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": authorities.map(|bytes| BASE64_STANDARD.encode(bytes)),
            "proxy-url": cluster.proxy_url,
            "config": cluster.extensions.iter().find(|it| it.name == EXEC_EXTENSION).map(|it| &it.extension),
        });
    }
    let variables = exec.env.into_iter().map(|variable| (variable.name, variable.value));
    Ok(Plugin {
        // A bare name is looked for on the path.
        command: if command.contains('/') { folder.join(command) } else { command.into() },
        arguments: exec.args,
        variables: variables.chain([("KUBERNETES_EXEC_INFO".into(), request.to_string())]).collect(),
        install_hint: exec.install_hint,
        answer: Answer::ExecCredential,
    })
}

/// The forerunner of exec plugins: a stored token, or a command that prints one.
fn from_provider(provider: &Provider, profile: &mut Profile) -> Result<(), Error> {
    let setting = |name| provider.config.get(name).and_then(|value| given(value));
    match (setting("id-token"), setting("cmd-path"), setting("access-token")) {
        (Some(token), ..) | (None, None, Some(token)) => profile.authorization = Some(bearer(token)?),
        (None, Some(command), _) => {
            let pointer =
                |name| setting(name).map(|path| path.trim_matches(['{', '}', '$', '.', '"']).replace('.', "/"));
            let [token, expiry] = ["token-key", "expiry-key"].map(|name| pointer(name).map(|path| format!("/{path}")));
            profile.plugin = Some(Plugin {
                command: PathBuf::from(command),
                arguments: setting("cmd-args").unwrap_or_default().split_whitespace().map(Into::into).collect(),
                variables: Vec::new(),
                install_hint: String::new(),
                answer: token.map_or(Answer::Token, |token| Answer::Json { token, expiry }),
            });
        }
        (None, None, None) => return Err(Error::Provider(provider.name.clone())),
    }
    Ok(())
}
