//! The command line, in Go's syntax. Values stay text here, so that every bad one can be reported together.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::options::{Kind, OPTIONS, Opt};

pub fn with_flags(command: Command) -> Command {
    command.args_override_self(true).args(OPTIONS.iter().filter(|option| !option.flag.is_empty()).map(argument))
}

pub fn with_some_flags(command: Command, flags: &[&str]) -> Command {
    command.args_override_self(true).args(OPTIONS.iter().filter(|option| flags.contains(&option.flag)).map(argument))
}

fn argument(option: &Opt) -> Arg {
    let default = if option.default.is_empty() { String::new() } else { format!(" [default: {}]", option.default) };
    let argument = Arg::new(option.flag)
        .long(option.flag)
        .short((option.flag == "v").then_some('v'))
        .help(format!("{}{default}", option.help))
        .hide(option.help.is_empty());
    match option.kind {
        Kind::Bool => argument.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
        Kind::List | Kind::Gates => argument.value_name("LIST").action(ArgAction::Append),
        Kind::Fields => argument.value_name("YAML").action(ArgAction::Append).allow_hyphen_values(true),
        Kind::Pair => argument.value_name("KEY=VALUE").action(ArgAction::Append),
        Kind::Integer | Kind::Number => argument.value_name("NUMBER").allow_hyphen_values(true),
        Kind::Duration => argument.value_name("DURATION").allow_hyphen_values(true),
        Kind::Text | Kind::Any => argument.value_name("TEXT").allow_hyphen_values(true),
    }
}

/// Go's flags take underscores for hyphens.
pub fn normalise(argument: OsString) -> OsString {
    let Some(text) = argument.to_str().filter(|text| text.starts_with("--")) else { return argument };
    let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    (name.replace('_', "-") + value).into()
}

pub fn repeated<'a>(matches: &'a ArgMatches, flag: &str) -> impl Iterator<Item = &'a String> {
    matches.try_get_many(flag).ok().flatten().into_iter().flatten()
}

/// The flag's text if it was given. A repeated list is joined by commas.
pub fn given(matches: &ArgMatches, option: &Opt) -> Option<String> {
    let values = matches.try_get_many::<String>(option.flag).ok()??;
    Some(values.cloned().collect::<Vec<_>>().join(","))
}
