//! Which manifest file defines which object, so that a change to one file costs no more than that file.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use model::{Kind, Name, Object, Update};
use smallvec::SmallVec;
use tracing::warn;

/// Files are known by their path. Of several that define one object, the first by path counts.
#[derive(Default)]
pub struct Catalogue {
    /// Each file's objects, sorted by kind and name.
    files: HashMap<Arc<Path>, Vec<Object>>,
    definers: HashMap<(Kind, Name), SmallVec<[Arc<Path>; 1]>>,
    /// The objects whose state may have changed since the last [`Self::take_updates`].
    touched: BTreeSet<(Kind, Name)>,
    has_listed: bool,
}

impl Catalogue {
    /// How many objects the file had when it was last good.
    pub fn count(&self, path: &Path) -> Option<usize> {
        self.files.get(path).map(Vec::len)
    }

    pub fn set(&mut self, path: &Path, mut objects: Vec<Object>) {
        self.remove(path);
        objects.sort_by(|left, right| (left.kind, &left.name).cmp(&(right.kind, &right.name)));
        let path = Arc::<Path>::from(path);
        for Object { kind, name, .. } in &objects {
            let definers = self.definers.entry((*kind, name.clone())).or_default();
            definers.insert(definers.partition_point(|other| *other < path), path.clone());
            if let [used, ignored, ..] = &definers[..] {
                warn!(kind = kind.name(), %name, ?used, ?ignored, "two manifests define one object");
            }
            self.touched.insert((*kind, name.clone()));
        }
        self.files.insert(path, objects);
    }

    pub fn remove(&mut self, path: &Path) {
        for key in self.files.remove(path).into_iter().flatten().map(|object| (object.kind, object.name)) {
            let definers = self.definers.remove(&key).unwrap_or_default();
            let rest = SmallVec::from_iter(definers.into_iter().filter(|other| **other != *path));
            self.definers.extend((!rest.is_empty()).then(|| (key.clone(), rest)));
            self.touched.insert(key);
        }
    }

    /// The first call also ends the list of each kind. The model skips the objects that are as they were.
    pub fn take_updates(&mut self) -> Vec<Update> {
        let state = |key: (Kind, Name)| {
            let defined = self.definers.get(&key).and_then(|definers| {
                let objects = &self.files[&definers[0]];
                objects.get(objects.binary_search_by(|it| (it.kind, &it.name).cmp(&(key.0, &key.1))).ok()?)
            });
            Update::Object(defined.cloned().unwrap_or_else(|| Object::deleted(key.0, key.1)))
        };
        let ends = Kind::ALL.map(Update::ListFinished).into_iter().filter(|_| !self.has_listed);
        let updates = std::mem::take(&mut self.touched).into_iter().map(state).chain(ends).collect();
        self.has_listed = true;
        updates
    }
}
