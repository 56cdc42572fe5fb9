//! What was given for each option, and by whom: the flag, the file, an override or the environment.

use std::collections::HashMap;
use std::fmt;

use clap::ArgMatches;

use super::file::{self, File};
use super::options::{Effect, Kind, OPTIONS, Opt, SECTIONS};
use super::{flags, values};

/// Beats the flag and the file, so that a canary can share the cluster's ConfigMap.
pub const MODE_VARIABLE: &str = "FAIRLEAD_PROXY_MODE";
/// The same for any field of the file.
pub const OVERRIDE_VARIABLE: &str = "FAIRLEAD_CONFIG_OVERRIDE";

#[derive(Default)]
pub struct Given {
    /// By flag, or by field if there is none: the text, and where it stood.
    texts: HashMap<&'static str, (String, String)>,
    /// Their values may hold commas, so they are not joined.
    pub service_defaults: Vec<String>,
    /// Whether the mode is ipvs, or was before an override chose another.
    pub names_ipvs: bool,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

fn key(option: &Opt) -> &'static str {
    if option.flag.is_empty() { option.field } else { option.flag }
}

fn section_of(mode: &str) -> &'static str {
    if mode == "nftables" || mode == "ebpf" { "nftables" } else { "iptables" }
}

impl Given {
    pub fn gather(matches: &ArgMatches, variable: impl Fn(&str) -> Option<String>) -> Self {
        let mut given = Self::default();
        for option in OPTIONS {
            given
                .texts
                .extend(flags::given(matches, option).map(|text| (key(option), (text, format!("--{}", option.flag)))));
        }
        if !given.text("config").is_empty()
            && let Some(file) = given.parse("config", |path| file::read(path.as_ref()))
        {
            given.merge(file);
        }
        given.service_defaults = flags::repeated(matches, "service-default").cloned().collect();
        given.names_ipvs = given.text("proxy-mode") == "ipvs";
        let mode = variable(MODE_VARIABLE).filter(|mode| !mode.is_empty());
        let of_flags = flags::repeated(matches, "config-override").map(|text| (text.clone(), "--config-override"));
        for (text, origin) in of_flags.chain(variable(OVERRIDE_VARIABLE).map(|text| (text, OVERRIDE_VARIABLE))) {
            match file::parse_fields(&text) {
                Ok(fields) => given.replace(fields, origin, mode.as_deref()),
                Err(cause) => given.errors.push(format!("invalid value {text:?} for {origin}: {cause}")),
            }
        }
        given.texts.extend(mode.map(|mode| ("proxy-mode", (mode, MODE_VARIABLE.into()))));
        given.names_ipvs |= given.text("proxy-mode") == "ipvs";
        given.check_the_inert();
        given
    }

    /// The option's text, which is its default if it was not given or is empty.
    pub fn text(&self, flag: &str) -> &str {
        let default = || OPTIONS.iter().find(|option| key(option) == flag).expect("a known option").default;
        self.texts.get(flag).map(|(text, _)| &**text).filter(|text| !text.is_empty()).unwrap_or_else(default)
    }

    pub fn text_of(&self, option: &Opt) -> String {
        self.text(key(option)).into()
    }

    pub fn has(&self, flag: &str) -> bool {
        self.texts.contains_key(flag)
    }

    /// A failure is recorded and yields `None`, so that checking goes on.
    pub fn parse<T, E: fmt::Display>(&mut self, flag: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        let text = self.text(flag);
        let cause = match parse(text) {
            Ok(value) => return Some(value),
            Err(cause) => cause,
        };
        let origin = self.texts.get(flag).map_or(format!("--{flag}"), |(_, origin)| origin.clone());
        self.errors.push(format!("invalid value {text:?} for {origin}: {cause}"));
        None
    }

    fn merge(&mut self, mut file: File) {
        let section = section_of(file.fields.get("mode").map_or("", |mode| mode));
        let mut overridden = Vec::new();
        for option in OPTIONS {
            if option.effect == Effect::FileWins {
                overridden.extend(self.texts.remove(key(option)).map(|(_, origin)| origin));
            }
            let field = option.field_in(section);
            if let Some(text) = file.fields.remove(&field)
                && self.texts.get(key(option)).is_none_or(|(text, _)| text.is_empty())
            {
                self.texts.insert(key(option), (text, field));
            }
        }
        if !overridden.is_empty() {
            self.warnings
                .push(format!("--config replaces these flags, so they have no effect: {}", overridden.join(", ")));
        }
        self.errors.extend(file.errors);
        self.warnings.extend(file.warnings);
        let is_unknown = |path| format!("the field {path:?} is unknown or removed, and has no effect");
        self.warnings.extend(file.unknown.iter().map(is_unknown));
    }

    /// An override is written for Fairlead alone, so a field that it does not know is a mistake.
    fn replace(&mut self, mut fields: File, origin: &str, mode: Option<&str>) {
        self.errors.extend(fields.errors.iter().map(|error| format!("{origin}: {error}")));
        self.errors.extend(fields.unknown.iter().map(|path| format!("{origin}: the field {path:?} is unknown")));
        let own = section_of(mode.or(fields.fields.get("mode").map(|it| &**it)).unwrap_or(self.text("proxy-mode")));
        // Either section counts, and the mode's own comes last.
        let sections = SECTIONS.into_iter().filter(|section| *section != own).chain([own]);
        for (option, field) in sections.flat_map(|section| OPTIONS.iter().map(move |it| (it, it.field_in(section)))) {
            if let Some(mut text) = fields.fields.remove(&field) {
                if option.kind == Kind::Gates && !self.text(key(option)).is_empty() {
                    text = format!("{},{text}", self.text(key(option)));
                }
                self.texts.insert(key(option), (text, format!("{field} in {origin}")));
            } else if let Some(index) = fields.blanks.iter().position(|blank| *blank == field) {
                fields.blanks.swap_remove(index);
                self.texts.remove(key(option));
            }
        }
    }

    fn check_the_inert(&mut self) {
        let mut changed = Vec::new();
        for option in OPTIONS.iter().filter(|option| option.effect == Effect::None) {
            let meaning = |text: &str| match option.kind {
                Kind::Bool => values::boolean(text).map(|it| it.to_string()),
                Kind::Duration => values::duration(text).map(|it| format!("{it:?}")),
                Kind::Integer => values::count(text).map(|it| it.to_string()),
                Kind::Number => text.parse::<f64>().map(|it| it.to_string()).map_err(|_| "must be a number"),
                _ => Ok(text.to_owned()),
            };
            if self.parse(key(option), meaning).is_some_and(|it| Ok(it) != meaning(option.default)) {
                changed.extend(self.texts.get(key(option)).map(|(_, origin)| origin.clone()));
            }
        }
        if !changed.is_empty() {
            self.warnings.push(format!("these settings of kube-proxy have no effect here: {}", changed.join(", ")));
        }
    }
}
