//! What each fuzz target does with its input. None may panic.

use std::sync::LazyLock;
use std::time::Duration;

use fairlead::config::{Config, Encoding, PortRange, file};
use fairlead::wire::Reader;
use fairlead::{Readable, api, documents, kubeconfig};
use model::{Family, Model, Object, Settings, Update};

/// Flags whose values are parsed, and name no file.
const FLAGS: [&str; 7] = [
    "cluster-cidr",
    "nodeport-addresses",
    "iptables-sync-period",
    "feature-gates",
    "healthz-bind-address",
    "master",
    "pod-bridge-interface",
];

pub fn manifests(bytes: &[u8]) {
    plan(documents::parse(&String::from_utf8_lossy(bytes), "here").unwrap_or_default());
}

pub fn config(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    _ = file::parse(&text);
    _ = file::parse_fields(&text);
    // This setting makes it read the file that the input names.
    if !text.contains("provideClusterInfo") {
        _ = kubeconfig::parse(bytes, "/".as_ref(), None);
    }
    if let Ok(Some(range)) = PortRange::parse(&text) {
        assert_eq!(PortRange::parse(&range.to_string()), Ok(Some(range)));
    }
    let flags = Vec::from_iter(FLAGS.iter().zip(text.lines()).map(|(flag, value)| format!("--{flag}={value}")));
    _ = Config::from_flags(flags.iter().map(String::as_str));
}

/// The bytes as a list, as a watch and as one object, in each encoding.
pub fn wire(bytes: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let open = async || {
            let response = http::Response::builder().header("content-type", encoding.media_type());
            Reader::open(response.body(bytes.to_vec().into()).expect("a response"), Duration::from_secs(1))
                .await
                .expect("a reader")
        };
        let mut pieces = vec![bytes.to_vec().into()];
        runtime.block_on(async {
            let (mut list, mut watch) = (open().await, open().await);
            while let Ok(Some(item)) = list.item().await {
                pieces.push(item);
            }
            while let Ok(Some((_, object))) = watch.event().await {
                pieces.push(object);
            }
        });
        let readers = [read::<api::Service>, read::<api::EndpointSlice>, read::<api::Node>, read::<api::ServiceCidr>];
        plan(pieces.iter().flat_map(|piece| readers.iter().filter_map(|read| read(encoding, piece))).collect());
    }
}

fn read<T: Readable>(encoding: Encoding, bytes: &[u8]) -> Option<Object> {
    Some(encoding.decode::<T>(bytes).ok()?.reduce("here"))
}

fn plan(objects: Vec<Object>) {
    static SETTINGS: LazyLock<Settings> =
        LazyLock::new(|| Config::from_flags(["--hostname-override=here"]).expect("flags").settings);
    let mut model = Model::new(SETTINGS.clone());
    objects.iter().for_each(|object| model.apply(Update::Object(object.clone())));
    assert!(model.settle().notices.iter().all(|notice| !notice.message.contains(['\n', '\u{1b}'])));
    Family::ALL.into_iter().for_each(|family| drop(model.host(family)));
    objects.into_iter().for_each(|object| model.apply(Update::Object(Object::deleted(object.kind, object.name))));
    model.settle();
    assert!(Family::ALL.into_iter().all(|family| model.ports(family).next().is_none()));
}
