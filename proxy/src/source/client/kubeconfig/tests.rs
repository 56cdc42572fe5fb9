use super::*;

const CLEAN: &str = "current-context: c
contexts:
- name: c
  context: {cluster: k, user: u}
users:
- name: u
  user:
    token: secret
clusters:
- name: k
  cluster:
    server: https://192.0.2.1:6443
    certificate-authority-data: YWJjZGVm
";

fn read(text: impl AsRef<[u8]>) -> Result<Option<Profile>, String> {
    parse(text.as_ref(), Path::new("/folder"), None).map_err(|error| error.to_string())
}

fn with_user(user: &str) -> String {
    CLEAN.replace("\n    token: secret", &format!(" {{{user}}}"))
}

#[test]
fn files_as_tools_and_people_write_them_give_the_clean_result() {
    let clean = read(CLEAN).unwrap().unwrap();
    assert!(clean.authorities == Some(Pem::Given(b"abcdef".into())));
    assert_eq!(clean.authorization.as_ref().unwrap(), "Bearer secret");
    let texts = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        format!(
            "{CLEAN}    proxy-url: \"\"\n    certificate-authority: ''\n    tls-server-name:\n    extensions: null\n"
        ),
        format!("{CLEAN}preferences: {{}}\nunknown: [1]\n---\ncurrent-context: other\n"),
        format!("current-context: old\n{CLEAN}"),
        CLEAN.replace("YWJjZGVm", "|\n      YWJj\n      ZGVm"),
        CLEAN.replace("secret", "|\n      secret"),
        CLEAN.replace(": c\n", ": 1\n"),
        CLEAN.replace("6443", "6443/"),
        with_user("token: secret, tokenFile: '', client-certificate: '', client-key: unused, exec: null, as: ''"),
        with_user("token: secret, exec: {command: unused}"),
        with_user("auth-provider: {name: oidc, config: {id-token: secret}}"),
    ];
    for text in texts {
        assert!(read(&text).unwrap() == Some(clean.clone()), "{text}");
    }
    let wide = Vec::from_iter(format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes));
    assert!(read(wide).unwrap() == Some(clean));
}

#[test]
fn a_file_without_a_cluster_leaves_the_choice_to_the_pod() {
    for text in ["", "apiVersion: v1\nkind: Config\nclusters: null\n", &CLEAN.replace("current-context: c", "")] {
        assert!(read(text).unwrap().is_none(), "{text}");
    }
}

#[test]
fn paths_count_from_the_kubeconfig() {
    let profile = read(with_user("tokenFile: token, client-certificate: /a, client-key: b")).unwrap().unwrap();
    assert_eq!(profile.token_file.unwrap(), Path::new("/folder/token"));
    let files = (Pem::File("client-certificate", "/a".into()), Pem::File("client-key", "/folder/b".into()));
    assert!(profile.identity == Some(files));
    for (command, path) in [("bin/plugin", "/folder/bin/plugin"), ("plugin", "plugin")] {
        let profile = read(with_user(&format!("exec: {{command: {command}}}"))).unwrap().unwrap();
        assert_eq!(profile.plugin.unwrap().command, Path::new(path));
    }
}

#[test]
fn a_user_becomes_headers() {
    let user = "username: a, password: b, as: me, as-uid: 7, as-groups: [x, z], as-user-extra: {a/b: [c]}";
    let profile = read(with_user(user)).unwrap().unwrap();
    assert_eq!(profile.authorization.unwrap(), "Basic YTpi");
    let headers = profile.impersonation.iter().map(|(name, value)| format!("{name}={}", value.to_str().unwrap()));
    assert_eq!(
        Vec::from_iter(headers).join(" ").replace("impersonate-", ""),
        "user=me uid=7 group=x group=z extra-a%2fb=c"
    );
}

#[test]
fn a_fault_is_named_and_no_secret_is() {
    let server = |text| CLEAN.replace("https://192.0.2.1:6443", text);
    let cases = [
        (server("192.0.2.1:6443"), "\"192.0.2.1:6443\" must be a URL"),
        (server("api"), "must be a URL"),
        (server("/api"), "must be a URL"),
        (server("https://:6443"), "must be a URL"),
        (server("https://me:secret@api:99999"), "must be a URL"),
        (server("unix:///run/api"), "must be a URL"),
        (server("''"), "names no server"),
        (format!("{CLEAN}    proxy-url: ftp://me:secret@proxy"), "http, https or socks5"),
        (CLEAN.replace("context: c", "context: d"), "no context named \"d\""),
        (CLEAN.replace("YWJjZGVm", "secret!"), "certificate-authority-data is not base64"),
        (CLEAN.replace("secret", "\"secret\\nmore\""), "the token has a character"),
        (CLEAN.replace("secret", "[secret"), "line "),
        (with_user("client-certificate: a"), "needs a client-key"),
        (with_user("as: \"a\\nb\""), "the user to act as has a character"),
        (with_user("exec: {}"), "needs a command"),
        (with_user("auth-provider: {name: azure}"), "use an exec plugin"),
    ];
    for (text, wanted) in cases {
        let message = read(&text).err().unwrap_or_default();
        assert!(message.contains(wanted) && !message.contains("secret"), "{text}\n{message}");
    }
}
