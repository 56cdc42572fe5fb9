//! Follows a manifest file, or a folder of them.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use inotify::{EventMask, Inotify, WatchMask};
use model::Update;
use nix::poll::{PollFd, PollFlags, poll};
use tracing::{info, warn};

use super::catalogue::Catalogue;
use super::documents::Contents;
use super::{Freshness, documents};
use crate::inbox::{OBJECTS_PER_MESSAGE, Sink};

/// Catches what inotify cannot see: a replaced folder, or a link's target elsewhere.
const POLL_MILLISECONDS: u16 = 1000;
/// Editors save by moving the old file away first. A file counts as deleted only once it has stayed away this long.
const ABSENCE: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("larger than the limit of {} MiB; split it", documents::MAX_FILE_LEN >> 20)]
    TooLarge,
    #[error("the file has become empty, as after a failed command; to remove its objects, delete it")]
    Emptied,
    #[error("line {0}: not UTF-8 text; save the file as UTF-8")]
    NotText(usize),
    #[error(transparent)]
    Content(#[from] documents::Error),
}

/// Every object as it is now and the files' warnings, or the first fault.
pub fn read_once(path: &Path, node: &str) -> Result<(Vec<Update>, Vec<String>), String> {
    let (mut catalogue, mut warnings) = (Catalogue::default(), Vec::new());
    for path in files_at(path).map_err(|error| format!("{path:?}: {error}"))? {
        let contents = read(&path, node).map_err(|error| format!("{path:?}: {error}"))?;
        warnings.extend(contents.warnings.iter().map(|warning| format!("{path:?}: {warning}")));
        catalogue.set(&path, contents.objects);
    }
    Ok((catalogue.take_updates().collect(), warnings))
}

pub fn spawn(path: PathBuf, node: String, sink: Sink, freshness: Arc<Freshness>) -> io::Result<()> {
    let inotify = Inotify::init()?;
    let mut manifests = Manifests {
        path,
        node,
        inotify,
        being_written: HashSet::new(),
        files: BTreeMap::new(),
        catalogue: Catalogue::default(),
        last_error: None,
    };
    std::thread::spawn(move || {
        let mut started = false;
        loop {
            manifests.scan();
            let faults = manifests.files.iter().filter_map(|(path, file)| Some((path.clone(), file.fault.clone()?)));
            let of_folder = manifests.last_error.clone().map(|error| (manifests.path.clone(), error));
            *freshness.bad_files.lock() = faults.chain(of_folder).collect();
            let files = manifests.files.iter();
            *freshness.misspellings.lock() =
                files.flat_map(|(path, file)| file.warnings.iter().map(|it| (path.clone(), it.clone()))).collect();
            // At the start, the last good state of a bad file is in the kernel alone. Leave that serving.
            let is_good = || manifests.files.keys().all(|it| manifests.catalogue.count(it).is_some());
            if started || manifests.last_error.is_none() && is_good() {
                // A later change is applied whole. Before the first is complete nothing is written, so it can go in parts.
                let most = if std::mem::replace(&mut started, true) { usize::MAX } else { OBJECTS_PER_MESSAGE };
                let mut updates = manifests.catalogue.take_updates().peekable();
                while updates.peek().is_some() {
                    sink.blocking_send(updates.by_ref().take(most).collect());
                }
            }
            _ = poll(&mut [PollFd::new(manifests.inotify.as_fd(), PollFlags::POLLIN)], POLL_MILLISECONDS);
        }
    });
    Ok(())
}

struct Manifests {
    path: PathBuf,
    node: String,
    inotify: Inotify,
    /// Files that a writer has changed and not yet closed.
    being_written: HashSet<OsString>,
    files: BTreeMap<PathBuf, File>,
    catalogue: Catalogue,
    last_error: Option<String>,
}

#[derive(Default)]
struct File {
    /// Identifies the content that was last read, good or bad.
    stamp: Option<Stamp>,
    fault: Option<String>,
    warnings: Vec<String>,
}

type Stamp = (u64, u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

impl Manifests {
    /// Reads what has changed.
    fn scan(&mut self) {
        let mut listing = self.listing();
        if listing.as_ref().map_or(true, |paths| self.files.keys().any(|known| paths.binary_search(known).is_err())) {
            std::thread::sleep(ABSENCE);
            listing = self.listing();
        }
        let error = listing.as_ref().err().map(ToString::to_string);
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error) {
            warn!(path = ?self.path, error, "cannot read the manifests; the last good state keeps serving");
        }
        self.last_error = error;
        let Ok(paths) = listing else { return };
        for (path, _) in self.files.extract_if(.., |known, _| paths.binary_search(known).is_err()) {
            self.catalogue.remove(&path);
        }
        paths.into_iter().for_each(|path| self.refresh(path));
    }

    /// The manifest files, sorted. Also renews the watch, in case the folder is a new one.
    fn listing(&mut self) -> io::Result<Vec<PathBuf>> {
        let is_folder = self.path.metadata()?.is_dir();
        let whole = self.path.canonicalize()?;
        let folder = if is_folder { &whole } else { whole.parent().unwrap_or(&whole) };
        let events = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
        self.inotify.watches().add(folder, events)?;
        self.note_writers();
        files_at(&self.path)
    }

    fn note_writers(&mut self) {
        let mut buffer = [0; 4096];
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                match event.name {
                    Some(name) if event.mask.contains(EventMask::MODIFY) => _ = self.being_written.insert(name.into()),
                    Some(name) => _ = self.being_written.remove(name),
                    // The queue overflowed, so a close may have been missed.
                    None => self.being_written.clear(),
                }
            }
        }
    }

    fn is_being_written(&mut self, path: &Path) -> bool {
        self.note_writers();
        let target = path.canonicalize().unwrap_or_default();
        target.file_name().is_some_and(|name| self.being_written.contains(name))
    }

    fn refresh(&mut self, path: PathBuf) {
        let before = stamp(&path);
        if self.files.entry(path.clone()).or_default().stamp == before || self.is_being_written(&path) {
            return;
        }
        let had_objects = self.catalogue.count(&path).is_some_and(|count| count > 0);
        let is_empty = before.is_some_and(|(_, length, ..)| length == 0);
        let result = if had_objects && is_empty { Err(FileError::Emptied) } else { read(&path, &self.node) };
        // A file cut off at the end of a document is valid, and only its writer knows better.
        if self.is_being_written(&path) || stamp(&path) != before {
            return;
        }
        let file = self.files.entry(path.clone()).or_default();
        let was_bad = file.fault.is_some();
        (file.stamp, file.fault) = (before, result.as_ref().err().map(ToString::to_string));
        match result {
            Ok(Contents { objects, warnings }) => {
                warnings.iter().filter(|it| !file.warnings.contains(it)).for_each(|it| warn!(file = ?path, "{it}"));
                file.warnings = warnings;
                self.catalogue.set(&path, objects);
            }
            Err(error) => {
                warn!(file = ?path, error = error.to_string(), "bad manifest; its last good state keeps serving")
            }
        }
        if was_bad && file.fault.is_none() {
            info!(file = ?path, "the manifest is good again");
        }
    }
}

/// Sorted.
fn files_at(place: &Path) -> io::Result<Vec<PathBuf>> {
    if !place.metadata()?.is_dir() {
        return Ok(vec![place.into()]);
    }
    let mut paths = std::fs::read_dir(place)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let is = |wanted| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(wanted));
        !is_hidden && ["yaml", "yml", "json"].into_iter().any(is) && path.is_file()
    });
    paths.sort();
    Ok(paths)
}

fn read(path: &Path, node: &str) -> Result<Contents, FileError> {
    let file = std::fs::File::open(path)?;
    let limit = documents::MAX_FILE_LEN as u64;
    if file.metadata()?.len() > limit {
        return Err(FileError::TooLarge);
    }
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    let text = std::str::from_utf8(&bytes)
        .map_err(|error| FileError::NotText(bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count()))?;
    Ok(documents::read(text, node)?)
}
