//! The objects in one manifest file.

use std::fmt;

use model::{Kind, Object};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_saphyr::Spanned;

use super::Readable;
use super::api;
use super::spelling;

pub const MAX_FILE_LEN: usize = 512 << 20;
/// A generated file repeats its slip in every object.
const MAX_WARNINGS: usize = 20;
/// Parsing is most of a start from manifests, so threads share a long text.
const MAX_THREADS: usize = 4;
const SHORTEST_PIECE: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct Error {
    pub line: u64,
    cause: String,
}

#[derive(Default)]
pub struct Contents {
    pub objects: Vec<Object>,
    /// The first near misses of kinds and fields, each with its object's line.
    pub warnings: Vec<String>,
}

/// The objects alone of what [`read`] gives.
pub fn parse(text: &str, node: &str) -> Result<Vec<Object>, Error> {
    Ok(read(text, node)?.objects)
}

/// Parses YAML documents or JSON, and reduces the objects for the node named `node`. One flaw fails the whole text.
pub fn read(text: &str, node: &str) -> Result<Contents, Error> {
    let most = (text.len() / SHORTEST_PIECE).min(MAX_THREADS);
    read_in_pieces(
        text,
        node,
        if most > 1 { most.min(std::thread::available_parallelism().map_or(1, Into::into)) } else { 1 },
    )
}

fn read_in_pieces(text: &str, node: &str, count: usize) -> Result<Contents, Error> {
    let cuts = cuts(text, count);
    let read = |index: usize| {
        let piece = &text[cuts[index]..cuts[index + 1]];
        // Blank lines stand in for what comes before, so that every message has the right line.
        let lines = text[..cuts[index]].bytes().filter(|byte| *byte == b'\n').count();
        if index == 0 { read_piece(piece, node) } else { read_piece(&("\n".repeat(lines) + piece), node) }
    };
    std::thread::scope(|scope| {
        let start = |index| (index, std::thread::Builder::new().spawn_scoped(scope, move || read(index)));
        let others = Vec::from_iter((1..cuts.len() - 1).map(start));
        let mut found = read(0)?;
        for (index, thread) in others {
            found.append(thread.map_or_else(|_| read(index), |it| it.join().expect("a panic ends the process"))?)?;
        }
        Ok(found.contents)
    })
}

/// The bounds of at most `count` pieces of whole documents. Nothing but a document can begin a line with three dashes.
fn cuts(text: &str, count: usize) -> Vec<usize> {
    let is_marker = |at: &usize| text.as_bytes().get(at + 3).is_some_and(u8::is_ascii_whitespace);
    let next = |piece| {
        let from = text.floor_char_boundary(text.len() / count * piece);
        text[from..].match_indices("\n---").map(|(at, _)| from + at + 1).find(is_marker)
    };
    // A directive belongs to the document after it.
    let has_directives = || text.trim_start_matches('\u{feff}').starts_with('%') || text.contains("\n%");
    let mut cuts = Vec::from_iter([0].into_iter().chain((1..count).filter(|_| !has_directives()).filter_map(next)));
    cuts.dedup();
    cuts.push(text.len());
    cuts
}

fn read_piece<'a>(text: &str, node: &'a str) -> Result<Found<'a>, Error> {
    // The default budget suits configuration files. Here the file's size bounds all but aliases and nesting.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_documents: MAX_FILE_LEN,
            max_events: text.len() * 2 + 1_000_000,
            max_nodes: text.len() + 1_000_000,
            max_total_scalar_bytes: text.len() + (64 << 20),
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut found = Found { node, ..Found::default() };
    let documents: Vec<Spanned<Document>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| Error {
            line: error.location().map_or(1, |location| location.line()),
            cause: error.without_snippet().to_string(),
        })?;
    documents.into_iter().try_for_each(|document| found.add(document, None))?;
    Ok(found)
}

/// A document is converted as soon as it is read, so that no tree of a large file is ever held.
#[derive(Default)]
struct Document {
    kind: Option<String>,
    /// Set unless it is a group of the kinds that Fairlead reads.
    foreign_group: Option<String>,
    items: Vec<Spanned<Document>>,
    /// Of the fields that no kind here has, only the names are kept.
    json: String,
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Document {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "kind" => self.kind = map.next_value()?,
                "apiVersion" => {
                    let version = map.next_value::<Option<String>>()?.unwrap_or_default();
                    let is_foreign =
                        |group: &&str| Kind::ALL.iter().all(|kind| super::api::resource(*kind).0 != *group);
                    self.foreign_group = version.split_once('/').map(|it| it.0).filter(is_foreign).map(Into::into);
                }
                "items" => self.items = map.next_value::<Option<_>>()?.unwrap_or_default(),
                "metadata" | "spec" | "status" | "endpoints" | "ports" | "addressType" => {
                    fields.insert(key, map.next_value::<Option<Value>>()?.unwrap_or_default());
                }
                _ => _ = fields.insert(key, map.next_value().map(|IgnoredAny| Value::Null)?),
            }
        }
        Ok(Self { json: Value::Object(fields).to_string(), ..self })
    }
}

#[derive(Default)]
struct Found<'a> {
    node: &'a str,
    contents: Contents,
    lines: std::collections::HashMap<(Kind, model::Name), u64>,
}

impl Found<'_> {
    /// The items of a `ServiceList` need not say what they are, so they have `implied_kind`.
    fn add(&mut self, document: Spanned<Document>, implied_kind: Option<&str>) -> Result<(), Error> {
        let line = document.referenced.line();
        let Document { kind, foreign_group, items, json } = document.value;
        let fields = serde_json::from_str(&json).unwrap_or_default();
        let misses = |kind| spelling::of_fields(kind, &fields);
        // A near miss is often the cause of a fault.
        let fail = |cause, kind| {
            let causes = Vec::from_iter([cause].into_iter().chain(misses(kind).into_iter().take(MAX_WARNINGS)));
            Error { line, cause: causes.join("; ") }
        };
        let kind = kind.as_deref().or(implied_kind).filter(|kind| !kind.is_empty());
        let kind = kind.ok_or_else(|| fail("this object has no kind; is the file complete?".into(), None))?;
        if let Some(item_kind) = kind.strip_suffix("List").filter(|_| foreign_group.is_none()) {
            self.warn(line, misses(None));
            return items.into_iter().try_for_each(|item| self.add(item, Some(item_kind)));
        }
        let known = Kind::ALL.into_iter().find(|known| known.name() == kind && foreign_group.is_none());
        let object = match known {
            Some(Kind::Service) => self.read::<api::Service>(&fields),
            Some(Kind::EndpointSlice) => self.read::<api::EndpointSlice>(&fields),
            Some(Kind::Node) => self.read::<api::Node>(&fields),
            Some(Kind::ServiceCidr) => self.read::<api::ServiceCidr>(&fields),
            None => {
                self.warn(line, spelling::of_kind(kind, foreign_group.as_deref()));
                return Ok(());
            }
        };
        let object = object.map_err(|cause| fail(format!("{kind}: {cause}"), known))?;
        let name = &object.name;
        if !object.flaws.is_empty() {
            return Err(fail(format!("{kind} {name}: {}", object.flaws.join("; ")), known));
        }
        if let Some(first) = self.lines.insert((object.kind, name.clone()), line) {
            return Err(fail(format!("{kind} {name} is already defined on line {first}"), known));
        }
        self.warn(line, misses(known).iter().map(|miss| format!("{kind} {name}: {miss}")));
        self.contents.objects.push(object);
        Ok(())
    }

    /// Takes over what a later piece of the text holds.
    fn append(&mut self, later: Self) -> Result<(), Error> {
        let repeats = later.lines.iter().filter_map(|(key, line)| Some((*line, self.lines.get(key)?, key)));
        if let Some((line, first, (kind, name))) = repeats.min() {
            return Err(Error { line, cause: format!("{} {name} is already defined on line {first}", kind.name()) });
        }
        self.lines.extend(later.lines);
        self.contents.objects.extend(later.contents.objects);
        self.contents.warnings.extend(later.contents.warnings);
        self.contents.warnings.truncate(MAX_WARNINGS);
        Ok(())
    }

    fn warn(&mut self, line: u64, messages: impl IntoIterator<Item = String>) {
        let room = MAX_WARNINGS - self.contents.warnings.len();
        self.contents.warnings.extend(messages.into_iter().take(room).map(|message| format!("line {line}: {message}")));
    }

    fn read<T: Readable>(&self, fields: &Map<String, Value>) -> Result<Object, String> {
        // Keeping track of the path takes as long again, so it is done only to name a fault.
        let mut object = (T::deserialize(fields).or_else(|_| serde_path_to_error::deserialize(fields)))
            .map_err(|error| format!("{}: {}", error.path(), error.inner()))?;
        let metadata = object.metadata();
        if metadata.name.is_empty() {
            return Err("metadata.name: missing".into());
        }
        for (field, text) in [("name", &metadata.name), ("namespace", &metadata.namespace)] {
            if text.len() > 253 || text.contains(['/', '%']) {
                return Err(format!("metadata.{field}: must be at most 253 bytes, without / or %"));
            }
        }
        if metadata.namespace.is_empty() && matches!(T::KIND, Kind::Service | Kind::EndpointSlice) {
            metadata.namespace = "default".into();
        }
        Ok(object.reduce(self.node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata:\n  name: web\nspec:\n  clusterIP: 10.96.0.1\n  ports:\n    - port: 80\n";

    fn read(text: &str) -> Result<String, String> {
        parse(text, "here").map(|objects| format!("{objects:?}")).map_err(|error| error.to_string())
    }

    #[test]
    fn files_as_people_save_them_give_the_clean_result() {
        let clean = read(SERVICE).unwrap();
        assert!(clean.contains("default/web") && clean.contains("Tcp"), "{clean}");
        let json =
            r#"{"kind":"Service","metadata":{"name":"web"},"spec":{"clusterIP":"10.96.0.1","ports":[{"port":80}]}}"#;
        let variants = [
            SERVICE.replace('\n', "\r\n"),
            format!("\u{feff}{SERVICE}"),
            format!("# a comment\n---\n---\n# only a comment\n---\n{SERVICE}\n\n---\n"),
            format!("{SERVICE}  externalIPs:\nstatus:\n  loadBalancer: {{}}\n"),
            format!("kind: ConfigMap\ndata: {{1: one}}\nspec: [{{2: two}}]\n---\n{SERVICE}"),
            format!("apiVersion: serving.knative.dev/v1\nkind: Service\nspec: {{}}\n---\n{SERVICE}"),
            json.into(),
            format!("\u{feff}{{\r\n\t\"kind\": \"List\",\r\n\t\"items\": [{json}]\r\n}}"),
            format!(r#"{{"kind":"ServiceList","items":[{}]}}"#, json.replace(r#""kind":"Service","#, "")),
        ];
        for variant in variants {
            assert_eq!(read(&variant).as_ref(), Ok(&clean), "{variant}");
        }
    }

    const SLICE: &str = "apiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\nmetadata:\n  name: web\n  labels:\n    kubernetes.io/service-name: web\naddressType: IPv4\nendpoints:\n  - addresses: [10.0.0.1]\n";

    fn warnings(text: &str) -> Vec<String> {
        super::read(text, "here").unwrap().warnings
    }

    #[test]
    fn a_near_miss_is_named_with_the_likely_spelling() {
        let cases = [
            (SERVICE.replace("Service", "service"), "Service"),
            (SERVICE.replace("Service", "Serivce"), "Service"),
            (SLICE.replace("EndpointSlice", "EndpointSlices"), "EndpointSlice"),
            ("kind: list\nitems: []".into(), "List"),
            ("kind: List\nitem: []".into(), "items"),
            (SERVICE.replace("v1", "core/v1"), "apiVersion: v1"),
            (SLICE.replace("k8s.io/v1", "k8s.oi/v1"), "apiVersion: discovery.k8s.io/v1"),
            (format!("{SERVICE}  sessionAffinty: ClientIP"), "sessionAffinity"),
            (format!("{SERVICE}  load_balancer_source_range: []"), "loadBalancerSourceRanges"),
            (format!("{SERVICE}      nodeport: 30000"), "nodePort"),
            (format!("{SERVICE}Status: {{}}"), "status"),
            (format!("{SERVICE}sessionAffinity: ClientIP"), "spec.sessionAffinity"),
            (format!("{SLICE}    ready: false"), "endpoints.conditions.ready"),
            (format!("{SLICE}    conditions: {{redy: false}}"), "ready"),
            (SLICE.replace("service-name", "serviceName"), "kubernetes.io/service-name"),
            ("kind: Node\nmetadata: {name: here}\nspec: {podCidr: 10.0.0.0/24}".into(), "podCIDR"),
            ("kind: ServiceCIDR\nmetadata: {name: all}\nspec: {cidr: [10.0.0.0/24]}".into(), "cidrs"),
        ];
        for (text, likely) in cases {
            let found = warnings(&text);
            assert!(found.len() == 1 && found[0].ends_with(&format!("did you mean {likely}?")), "{text}\n{found:?}");
        }
        assert!(warnings("kind: Ｓｅｒｖｉｃｅ")[0].ends_with("in ASCII letters"));
        for (right, wrong) in [("clusterIP", "clusterIp"), ("kind", "Kind"), ("metadata", "metdata")] {
            assert!(read(&SERVICE.replace(right, wrong)).unwrap_err().ends_with(&format!("did you mean {right}?")));
        }
    }

    #[test]
    fn what_is_valid_or_resembles_nothing_gives_no_warning() {
        let kinds = "Pod Role Secret Endpoints ServiceAccount Lease Event CSINode PodList IPAddress Ingress";
        let texts = [
            kinds.split(' ').map(|kind| format!("---\nkind: {kind}\n")).collect(),
            "apiVersion: serving.knative.dev/v1\nkind: Service\n---\napiVersion: longhorn.io/v1\nkind: Node".into(),
            SERVICE.replace("  name: web", "  name: web\n  labels: {name: a, type: b, app.kubernetes.io/name: c}"),
            format!("{SERVICE}      targetPort: 1\n  selector: {{prot: a}}\n  externalName: ''\n  ofNextYear: 1"),
            format!("{SERVICE}  ? {}\n  : 1", "x".repeat(200_000)),
            format!("{SLICE}    zone: a\n    hostname: b\n    targetRef: {{kind: Pod, name: c}}"),
        ];
        for text in texts {
            assert_eq!(warnings(&text), [""; 0], "{text}");
        }
        assert_eq!(warnings(&"---\nkind: service\n".repeat(100)).len(), MAX_WARNINGS);
    }

    #[test]
    fn a_text_gives_the_same_in_any_number_of_pieces() {
        let many =
            String::from_iter((0..12).map(|it| format!("--- # é\n{}", SERVICE.replace("web", &format!("web{it}")))));
        let texts = [
            many.replace('\n', "\r\n"),
            many.replace("--- # é\n", "...\n%YAML 1.2\n---\n"),
            many.replace("spec:", "---x: 1\nnote: |\n  ---\nspec:"),
            many.replace("web9", "web1"),
            many.replace("web10", "[web10"),
            many.replace("  ports", "  sessionAffinty: None\n  tpye: ClusterIP\n  ports"),
        ];
        assert_eq!(cuts(&many, 4).len(), 5);
        for (index, text) in texts.iter().enumerate() {
            let read = |count| {
                let contents = read_in_pieces(text, "here", count).map_err(|error| error.to_string());
                contents.map(|it| format!("{:?} {:?}", it.objects, it.warnings))
            };
            assert_eq!(read(1).is_err(), [3, 4].contains(&index), "{:?}", read(1));
            (2..=20).for_each(|count| assert_eq!(read(count), read(1), "{count} pieces of {text}"));
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        let second = |text: &str| format!("kind: Namespace\n---\n{text}");
        let cases = [
            (SERVICE.replace("port: 80", "port: [80"), "line 10:"),
            (SERVICE.replace("port: 80", "port: http"), "line 3: Service: spec.ports[0].port: invalid type"),
            (
                SERVICE.replace("port: 80", "port: 70000"),
                "line 3: Service default/web: spec.ports.port: 70000 is not a port",
            ),
            (SERVICE.replace("10.96.0.1", "10.96.0"), "spec.clusterIP: \"10.96.0\" is not an IP address"),
            (SERVICE.replace("  clusterIP: 10.96.0.1\n", ""), "spec.clusterIP: missing"),
            (format!("{SERVICE}  sessionAffinity: clientip\n"), "one of None, ClientIP"),
            (format!("{SERVICE}---\n{SERVICE}"), "line 12: Service default/web is already defined on line 3"),
            ("apiVersion: v1\n".into(), "line 3: this object has no kind"),
            ("[".repeat(10_000), "line 3:"),
        ];
        for (text, wanted) in cases {
            let message = read(&second(&text)).unwrap_err();
            assert!(message.contains(wanted), "{message}");
        }
    }
}
