//! A Service's `fairlead/` annotations. One that is wrong is passed over with a warning, and the Service is served.

use std::collections::BTreeMap;
use std::ops::Bound;

use model::{Annotations, Notice};

use crate::config::annotations::{self, Error, KEYS, PREFIX};
use crate::source::spelling::nearest;

/// Each is an Event, and a Service can have thousands of annotations.
const MAX_UNKNOWN: usize = 8;
const MAX_QUOTED_LEN: usize = 100;

pub fn read(all: &BTreeMap<String, String>, warnings: &mut Vec<(&'static str, String)>) -> Option<Box<Annotations>> {
    let (mut read, mut unknown) = (Annotations::NONE, 0);
    // Annotations mostly have a domain for a prefix, so people write `fairlead.io/` too.
    let ours = all.range::<str, _>((Bound::Included("fairlead."), Bound::Excluded("fairlead0")));
    for (name, text) in ours {
        match name.strip_prefix(PREFIX).map_or(Err(Error::UnknownKey), |key| annotations::set(&mut read, key, text)) {
            Ok(()) => {}
            Err(Error::BadValue(cause)) => {
                let message = format!("{name}: {} has no effect, as it {cause}", quoted(text));
                warnings.push((Notice::INVALID_ANNOTATION, message));
            }
            Err(error @ Error::UnknownKey) if unknown < MAX_UNKNOWN => {
                unknown += 1;
                let likely = nearest(name.split_once('/').unwrap_or_default().1, KEYS);
                let cure = likely.map_or(error.to_string(), |key| format!("did you mean {PREFIX}{key}?"));
                let message = format!("the annotation {} is unknown, and has no effect; {cure}", quoted(name));
                warnings.push((Notice::UNKNOWN_ANNOTATION, message));
            }
            Err(Error::UnknownKey) => {}
        }
    }
    (read != Annotations::NONE).then(|| read.into())
}

fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(MAX_QUOTED_LEN)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}
