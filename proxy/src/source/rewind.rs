//! Whether the cluster's history has been wound back, as it is when etcd is restored from a snapshot.
//!
//! The API server then accepts a watch from a version that it has not reached, and says nothing. So before a broken
//! watch is resumed, the server is asked for the one object that changed last. That is a list by name, which the
//! proxy's role allows, and which costs etcd one key.

use model::Name;

/// The last change that has been seen of a kind.
#[derive(Clone, Debug)]
pub struct LastChange {
    pub object: Name,
    pub version: u64,
    pub was_deletion: bool,
}

impl LastChange {
    /// Keeps the later of the two.
    pub fn note(last: &mut Option<Self>, object: &Name, version: &str, was_deletion: bool) {
        if let Ok(version) = version.parse()
            && last.as_ref().is_none_or(|last| last.version < version)
        {
            *last = Some(Self { object: object.clone(), version, was_deletion });
        }
    }
}

/// What the server has now.
pub struct Present<'a> {
    pub version: &'a str,
    /// That of the object which changed last, if it is there.
    pub of_object: Option<&'a str>,
}

/// Whether a watch from `version` would follow on from what has been seen. Where that cannot be known, it would not.
pub fn follows_on(version: &str, last: Option<&LastChange>, present: &Present<'_>) -> bool {
    let (Ok(seen), Ok(reached)) = (version.parse::<u64>(), present.version.parse::<u64>()) else { return false };
    // A busy cluster soon passes the old version again, with another history.
    let has_last_change = match (last, present.of_object.map(str::parse::<u64>)) {
        (None, _) => true,
        (Some(last), None) => last.was_deletion,
        (Some(last), Some(Ok(found))) => found > seen || (found == last.version && !last.was_deletion),
        (Some(_), Some(Err(_))) => false,
    };
    reached >= seen && has_last_change
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_history_follows_on() {
        let follows = |was_deletion: Option<bool>, version, of_object| {
            let last =
                was_deletion.map(|was_deletion| LastChange { object: Name::new("a", "b"), version: 90, was_deletion });
            follows_on("100", last.as_ref(), &Present { version, of_object })
        };
        assert!(follows(None, "100", None) && !follows(None, "99", None) && !follows(None, "opaque", None));
        for (of_object, after_change, after_deletion) in [
            (Some("90"), true, false),
            (Some("120"), true, true),
            (Some("80"), false, false),
            (Some("95"), false, false),
            (None, false, true),
        ] {
            assert_eq!([false, true].map(|it| follows(Some(it), "150", of_object)), [after_change, after_deletion]);
            assert!(!follows(Some(false), "99", of_object));
        }
    }
}
