//! The command line, after kubectl's conventions.

use std::num::NonZero;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use reports::target::{self, Target};

use crate::Error;

const TARGET: &str = "[namespace/]name[:port], service/name[:port] or address:port[/protocol]";

/// Asks the Fairlead agents of a cluster side by side, and shows the nodes that differ.
#[derive(Parser)]
#[command(name = "kubectl fairlead", bin_name = "kubectl fairlead", version, after_help = reports::STATUSES)]
pub struct Cli {
    #[command(flatten)]
    pub options: Options,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// The namespace of a Service or a pod that is given by name alone [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// Ask only these nodes
    #[arg(long, global = true, value_delimiter = ',')]
    pub node: Vec<String>,
    /// Ask only the nodes with these labels
    #[arg(short = 'l', long, global = true)]
    pub selector: Option<String>,
    /// The form of the report
    #[arg(short, long, global = true, default_value = "table", value_parser = ["table", "json"])]
    output: String,
    /// How long to wait for one node, or for the API server
    #[arg(long, global = true, default_value = "30s", value_parser = duration)]
    pub request_timeout: std::time::Duration,
    /// How many nodes to ask at once
    #[arg(long, global = true, default_value = "16")]
    pub parallel: NonZero<usize>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true)]
    kubeconfig: Option<String>,
    /// The kubeconfig cluster to use
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig user to use
    #[arg(long, global = true)]
    user: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show each agent's mode, watches and counts, and what it has left out
    Status,
    /// Say why a Service does not answer, and on which node
    Explain {
        #[arg(help = TARGET)]
        target: String,
        /// The client: an address, or a pod as [namespace/]name, whose node is then the one to ask
        #[arg(long, value_name = "CLIENT")]
        from: Option<String>,
        /// The client's port, which a hash by flow goes by
        #[arg(long, value_name = "PORT", requires = "from", value_parser = clap::value_parser!(u16).range(1..))]
        from_port: Option<u16>,
        /// Try the frontends and each backend with a few real connections from each node
        #[arg(long)]
        probe: bool,
    },
    /// Show what has changed on the nodes, and when
    History {
        #[arg(help = TARGET)]
        target: Option<String>,
    },
    /// Show connections by Service and backend, added up: live on a terminal, and otherwise once
    Top {
        /// [namespace/]name or service/name
        service: Option<String>,
    },
    /// Check each node for what Services need
    Doctor,
    /// Write one archive for a bug report, with no secret in it
    Report {
        /// A Service to explain in it
        target: Option<String>,
        /// Where to write it [default: fairlead-report-TIME.tar.gz]
        #[arg(long)]
        file: Option<PathBuf>,
    },
}

impl Options {
    pub fn wants_json(&self) -> bool {
        self.output == "json"
    }

    /// Those that say which cluster, and as whom.
    pub fn for_kubectl(&self) -> Vec<String> {
        let Self { context, kubeconfig, cluster, user, as_user, as_group, .. } = self;
        let single =
            [("context", context), ("kubeconfig", kubeconfig), ("cluster", cluster), ("user", user), ("as", as_user)];
        let all = single.into_iter().filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
        all.chain(as_group.iter().map(|group| ("as-group", group)))
            .map(|(flag, value)| format!("--{flag}={value}"))
            .collect()
    }
}

impl Command {
    pub fn target(&self) -> Option<&str> {
        match self {
            Self::Explain { target, .. } => Some(target),
            Self::History { target } | Self::Top { service: target } | Self::Report { target, .. } => target.as_deref(),
            Self::Status | Self::Doctor => None,
        }
    }
}

/// As in kubectl, a bare number is seconds, and 0 is no limit.
fn duration(text: &str) -> Result<std::time::Duration, String> {
    let text = if text.parse::<u32>().is_ok() { format!("{text}s") } else { text.into() };
    let duration: Option<std::time::Duration> =
        text.parse::<jiff::SignedDuration>().ok().and_then(|it| it.try_into().ok());
    duration
        .map(|it| if it.is_zero() { std::time::Duration::MAX } else { it })
        .ok_or("must be such as 30s or 2m".into())
}

/// What the API server allows as the name of a namespace, a Service, a port or a pod. None looks like a flag.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it))
}

pub fn target(text: &str, namespace: &str) -> Result<Target, Error> {
    let bare = ["service/", "services/", "svc/"].iter().find_map(|kind| text.strip_prefix(kind));
    let parsed = match (bare, target::parse(text)) {
        (None, Ok(target)) => Ok(target),
        (bare, _) => target::parse(&format!("{namespace}/{}", bare.unwrap_or(text))),
    };
    let is_valid = |target: &Target| match target {
        // With a dot it is an address without its port, or a DNS name.
        Target::Service { namespace, name, port } => {
            [namespace, name].into_iter().chain(port).all(|it| is_name(it) && !it.contains('.'))
        }
        Target::Address { .. } => true,
    };
    parsed.ok().filter(is_valid).ok_or_else(|| Error::Usage(format!("the target {text:?} must be {TARGET}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_read_as_kubectl_would() {
        let good = [
            ("web", "shop/web"),
            ("web:http", "shop/web:http"),
            ("svc/web:80", "shop/web:80"),
            ("service/web", "shop/web"),
            ("other/web", "other/web"),
            ("10.96.0.1:443", "10.96.0.1:443"),
            ("[fd00::1]:53/UDP", "[fd00::1]:53/udp"),
        ];
        good.iter().for_each(|(text, meaning)| assert_eq!(target(text, "shop").unwrap().to_string(), *meaning));
        for bad in ["", "10.96.0.1", "10.96.0.1:80/icmp", "web.shop.svc", "a/b/c", "--help/x", "a/-b", "svc/", "a b"] {
            assert!(target(bad, "shop").is_err(), "{bad}");
        }
    }

    #[test]
    fn the_flags_for_kubectl_are_passed_on_from_either_side_of_the_command() {
        let words = "plugin --context prod status --as=ann --as-group a --as-group b --request-timeout 5 -ojson";
        let Cli { options, .. } = Cli::parse_from(words.split(' '));
        assert_eq!(options.for_kubectl(), ["--context=prod", "--as=ann", "--as-group=a", "--as-group=b"]);
        assert!(options.wants_json() && options.request_timeout.as_secs() == 5);
    }
}
