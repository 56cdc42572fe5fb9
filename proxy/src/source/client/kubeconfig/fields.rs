//! A kubeconfig as it is written. As in Go, a field that is absent, null or empty is not set.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::source::api::nullable;

/// Declares structs whose fields are `name [as "writtenName"]: Type`.
macro_rules! sections {
    ($($name:ident { $($field:ident $(as $written:literal)?: $type:ty,)* })*) => {$(
        #[derive(Clone, Default, PartialEq, Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        pub struct $name {$(
            #[serde(deserialize_with = "nullable" $(, rename = $written)?)]
            pub $field: $type,
        )*}
    )*};
}

sections! {
    File {
        current_context: String,
        contexts: Vec<Entry>,
        clusters: Vec<Entry>,
        users: Vec<Entry>,
    }
    Entry {
        name: String,
        context: Context,
        cluster: Cluster,
        user: User,
    }
    Context {
        cluster: String,
        user: String,
    }
    Cluster {
        server: String,
        tls_server_name: String,
        insecure_skip_tls_verify: bool,
        certificate_authority: String,
        certificate_authority_data: String,
        proxy_url: String,
        disable_compression: bool,
        extensions: Vec<Extension>,
    }
    Extension {
        name: String,
        extension: Value,
    }
    User {
        client_certificate: String,
        client_certificate_data: String,
        client_key: String,
        client_key_data: String,
        token: String,
        token_file as "tokenFile": String,
        username: String,
        password: String,
        as_user as "as": String,
        as_uid: String,
        as_groups: Vec<String>,
        as_user_extra: BTreeMap<String, Vec<String>>,
        exec: Option<Exec>,
        auth_provider: Option<Provider>,
    }
    Exec {
        api_version as "apiVersion": String,
        command: String,
        args: Vec<String>,
        env: Vec<Variable>,
        install_hint as "installHint": String,
        provide_cluster_info as "provideClusterInfo": bool,
    }
    Variable {
        name: String,
        value: String,
    }
    Provider {
        name: String,
        config: BTreeMap<String, String>,
    }
}
