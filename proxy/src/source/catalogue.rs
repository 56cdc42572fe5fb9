//! Which manifest file defines which object, so that a change to one file costs no more than that file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use model::objects::Content;
use model::{Kind, Name, Object, Update};
use tracing::warn;

/// Files are known by their path. Of several that define one object, the first by path counts.
#[derive(Default)]
pub struct Catalogue {
    /// Each file's objects, sorted by kind and name.
    files: HashMap<Arc<PathBuf>, Box<[Definition]>>,
    /// By kind, the file that counts.
    definers: [HashMap<Name, Arc<PathBuf>>; Kind::ALL.len()],
    /// The definitions that do not count.
    ignored: BTreeSet<(Kind, Name, Arc<PathBuf>)>,
    /// The objects whose state may have changed since the last [`Self::take_updates`].
    touched: Vec<(Kind, Name)>,
    has_listed: bool,
}

/// Nearly every object is all in its content, which the model shares.
enum Definition {
    Service(Name, Arc<model::objects::Service>),
    Slice(Name, Arc<model::objects::Slice>),
    Other(Box<Object>),
}

impl Definition {
    fn new(object: Object) -> Self {
        let is_plain = object.flaws.is_empty() && object.warnings.is_empty() && object.triggered.is_none();
        match object.content {
            Content::Service(service) if is_plain => Self::Service(object.name, service),
            Content::Slice(slice) if is_plain => Self::Slice(object.name, slice),
            _ => Self::Other(object.into()),
        }
    }

    fn key(&self) -> (Kind, &Name) {
        match self {
            Self::Service(name, _) => (Kind::Service, name),
            Self::Slice(name, _) => (Kind::EndpointSlice, name),
            Self::Other(object) => (object.kind, &object.name),
        }
    }

    fn object(&self) -> Object {
        let content = match self {
            Self::Service(_, service) => Content::Service(service.clone()),
            Self::Slice(_, slice) => Content::Slice(slice.clone()),
            Self::Other(object) => return (**object).clone(),
        };
        Object { content, ..Object::deleted(self.key().0, self.key().1.clone()) }
    }
}

impl Catalogue {
    /// How many objects the file had when it was last good.
    pub fn count(&self, path: &PathBuf) -> Option<usize> {
        self.files.get(path).map(|it| it.len())
    }

    pub fn set(&mut self, path: &Path, objects: Vec<Object>) {
        let path = Arc::new(path.to_owned());
        self.remove(&path);
        let mut definitions = Vec::with_capacity(objects.len());
        definitions.extend(objects.into_iter().map(Definition::new));
        definitions.sort_by(|left, right| left.key().cmp(&right.key()));
        for (kind, name) in definitions.iter().map(Definition::key) {
            let used = self.definers[kind as usize].entry(name.clone()).or_insert_with(|| path.clone());
            if !Arc::ptr_eq(used, &path) {
                let ignored = if path < *used { std::mem::replace(used, path.clone()) } else { path.clone() };
                warn!(kind = kind.name(), %name, ?used, ?ignored, "two manifests define one object");
                self.ignored.insert((kind, name.clone(), ignored));
            }
            self.touched.push((kind, name.clone()));
        }
        self.files.insert(path, definitions.into());
    }

    pub fn remove(&mut self, path: &PathBuf) {
        let Some((path, definitions)) = self.files.remove_entry(path) else { return };
        let first_path = Arc::new(PathBuf::new());
        for (kind, name) in definitions.iter().map(Definition::key) {
            if !self.ignored.remove(&(kind, name.clone(), path.clone())) {
                let next = self.ignored.range((kind, name.clone(), first_path.clone())..).next();
                let definers = &mut self.definers[kind as usize];
                match next.filter(|it| (it.0, &it.1) == (kind, name)).cloned().and_then(|it| self.ignored.take(&it)) {
                    Some((_, name, path)) => definers.insert(name, path),
                    None => definers.remove(name),
                };
            }
            self.touched.push((kind, name.clone()));
        }
        // While a bad file keeps the agent from starting, nobody takes them.
        if self.touched.len() > 4 * self.definers.iter().map(HashMap::len).sum::<usize>().max(1024) {
            self.sort_touched();
        }
    }

    /// The first call also ends the list of each kind. The model skips the objects that are as they were.
    pub fn take_updates(&mut self) -> impl Iterator<Item = Update> {
        self.sort_touched();
        let (touched, has_listed) = (std::mem::take(&mut self.touched), std::mem::replace(&mut self.has_listed, true));
        let state = |(kind, name): (Kind, Name)| {
            let defined = self.definers[kind as usize].get(&name).and_then(|path| {
                let definitions = &self.files[path];
                definitions.get(definitions.binary_search_by(|it| it.key().cmp(&(kind, &name))).ok()?)
            });
            Update::Object(defined.map_or_else(|| Object::deleted(kind, name), Definition::object))
        };
        touched
            .into_iter()
            .map(state)
            .chain(Kind::ALL.map(Update::ListFinished).into_iter().filter(move |_| !has_listed))
    }

    fn sort_touched(&mut self) {
        self.touched.sort();
        self.touched.dedup();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use model::samples;

    use super::*;

    #[test]
    fn the_first_file_that_defines_an_object_counts() {
        let (mut random, mut catalogue) = (fastrand::Rng::with_seed(3), Catalogue::default());
        let (mut files, mut told) = (BTreeMap::new(), BTreeMap::new());
        for _ in 0..500 {
            let file = random.u8(..4);
            let (path, names) = (PathBuf::from(file.to_string()), Vec::from_iter((0..5).filter(|_| random.bool())));
            if random.bool() {
                let object = |name: &u8| samples::service(&name.to_string(), [10, 96, 0, file].into(), 1, |_| {});
                catalogue.set(&path, names.iter().map(object).collect());
                files.insert(file, names);
            } else {
                catalogue.remove(&path);
                files.remove(&file);
            }
            for update in catalogue.take_updates() {
                let Update::Object(Object { name, content, .. }) = update else { continue };
                let name: u8 = name.name().parse().unwrap();
                match content {
                    Content::Service(it) => told.insert(name, it.cluster_ips[model::Family::V4]),
                    _ => told.remove(&name),
                };
            }
            let all = files.iter().rev().flat_map(|(file, names)| names.iter().map(move |name| (*name, *file)));
            assert_eq!(told, all.map(|(name, file)| (name, Some([10, 96, 0, file].into()))).collect());
        }
    }
}
