//! Runs the iptables programs of the variant that the host uses. No wait is without a limit.

use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use model::Family;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::chain::Table;
use super::hooks::Hook;
use super::{Error, Variant, hangs, legacy};
use crate::stages::nftables::ForeignRule;
use crate::stages::survey::Survey;

const LOCK_WAIT: &str = "--wait=5";
const LIMIT: Duration = Duration::from_secs(120);

impl Variant {
    /// The variant that holds the kubelet's hint, or failing that an earlier proxy's rules. With neither, nft.
    pub async fn detect(families: &[Family]) -> Self {
        for (table, chain) in [("mangle", "KUBE-IPTABLES-HINT"), ("nat", "FL-SERVICES"), ("nat", "KUBE-SERVICES")] {
            for variant in Self::ALL {
                for &family in families {
                    if (Commands { family, variant }).has_chain(table, chain).await {
                        return variant;
                    }
                }
            }
        }
        Self::Nft
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Commands {
    pub family: Family,
    pub variant: Variant,
}

impl Commands {
    pub async fn check_installed(self) -> Result<(), Error> {
        let version = self.run("", &["--version"], "").await?.1.trim().to_owned();
        let numbers: Vec<u32> =
            version.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect();
        // Older ones silently turn a mask on an address's last bits into a match on everything.
        if self.variant == Variant::Nft && numbers[..] < [1, 8, 8][..] { Err(Error::TooOld(version)) } else { Ok(()) }
    }

    pub async fn save(self, table: Table) -> Result<String, Error> {
        self.save_with(table, false).await
    }

    async fn save_with(self, table: Table, counters: bool) -> Result<String, Error> {
        let arguments = Vec::from_iter(counters.then_some("--counters").into_iter().chain(["--table", table.name()]));
        // For some rules iptables-nft says so in a comment and succeeds, and for others it fails.
        let gave_up =
            |text: &str| text.lines().take(3).any(|it| it.starts_with("# Table") && it.contains("incompatible"));
        match self.run("-save", &arguments, "").await {
            Ok((_, text)) if !gave_up(&text) => Ok(text),
            Err(error) if self.variant == Variant::Legacy || !matches!(error, Error::Failed { .. }) => Err(error),
            _ => self.save_by_chain(table, counters).await,
        }
    }

    /// `None` if Fairlead has no rules in this variant.
    pub async fn survey(self) -> Result<Option<Survey>, Error> {
        if !self.has_chain("nat", "FL-SERVICES").await {
            return Ok(None);
        }
        let text = self.save_with(Table::Nat, true).await? + &self.save_with(Table::Filter, true).await?;
        Ok(Some(crate::off_thread(move || super::saved::survey(&text)).await))
    }

    /// The rules of one chain, after its policy if it has one.
    pub async fn list(self, table: &str, chain: &str) -> Option<String> {
        if self.may_have(table) { self.try_list(table, chain).await.ok() } else { None }
    }

    /// Empty if there is no such chain, and `None` if it cannot be listed now: another program holds the lock, or
    /// the kernel has the chain and iptables is not installed.
    pub async fn list_unless_busy(self, table: &str, chain: &str) -> Option<String> {
        match if self.may_have(table) { self.try_list(table, chain).await } else { Ok(String::new()) } {
            Err(Error::Failed { message, .. }) if message.contains("holding the xtables lock") => None,
            Err(Error::TimedOut { .. } | Error::Hung { .. }) => None,
            Err(Error::Start { .. })
                if self.variant == Variant::Legacy && legacy::has_chain(self.family, table, chain) =>
            {
                None
            }
            listing => Some(listing.unwrap_or_default()),
        }
    }

    pub(super) async fn try_list(self, table: &str, chain: &str) -> Result<String, Error> {
        self.run("", &[LOCK_WAIT, "--table", table, "--list-rules", chain], "").await.map(|(_, text)| text)
    }

    /// Asking about a legacy table would create it.
    pub fn may_have(self, table: &str) -> bool {
        let names =
            || std::fs::read_to_string(self.family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"));
        self.variant == Variant::Nft || names().is_ok_and(|names| names.lines().any(|name| name == table))
    }

    /// Applies `script` atomically, leaving the chains that it does not name. Returns the child's process id.
    pub async fn restore(self, script: &str) -> Result<u32, Error> {
        self.run("-restore", &["--noflush", LOCK_WAIT], script).await.map(|(id, _)| id)
    }

    /// Runs a script that only lists.
    pub(super) async fn restore_printing(self, script: &str) -> Result<String, Error> {
        self.run("-restore", &["--noflush", LOCK_WAIT], script).await.map(|(_, text)| text)
    }

    /// Inserts the hook as the rule of this number, or without one deletes its first copy.
    pub(super) async fn hook(self, hook: &'static Hook, number: Option<usize>) -> Result<(), Error> {
        if number.is_none() && self.variant == Variant::Nft {
            let first_copy = |rules: &mut Vec<ForeignRule>| {
                rules.retain(|rule| rule.digest.is_none() && rule.target.as_deref() == Some(hook.target));
                rules.truncate(1);
            };
            return self.delete_by_handle(hook.table, vec![hook.chain], first_copy).await;
        }
        // The crate's own `--wait` has no limit, so it is switched off and ours goes with the rule.
        let tool = iptables::IPTables { cmd: self.program(), has_check: true, has_wait: false, is_numeric: false };
        let rule = format!("{LOCK_WAIT} {}", hook.rule());
        let thread = Arc::new(OnceLock::new());
        let spawner = thread.clone();
        let change = tokio::task::spawn_blocking(move || {
            _ = spawner.set(nix::unistd::gettid().as_raw());
            let result = match number {
                Some(number) => tool.insert(hook.table.name(), hook.chain, &rule, number as i32),
                None => tool.delete(hook.table.name(), hook.chain, &rule),
            };
            result.map_err(|error| error.to_string())
        });
        let program = self.program().to_owned();
        let children = || thread.get().map(|it| hangs::children_of(std::process::id() as i32, *it)).unwrap_or_default();
        match within_limits(&program, change, children).await? {
            Ok(result) => result.map_err(|message| Error::Failed { program, message }),
            Err(error) => Err(Error::Start { program, source: error.into() }),
        }
    }

    pub async fn has_chain(self, table: &str, chain: &str) -> bool {
        self.list(table, chain).await.is_some()
    }

    fn program(self) -> &'static str {
        match self.variant {
            Variant::Nft => self.family.pick("iptables-nft", "ip6tables-nft"),
            Variant::Legacy => self.family.pick("iptables-legacy", "ip6tables-legacy"),
        }
    }

    /// Returns the child's process id and what it printed.
    async fn run(self, suffix: &str, arguments: &[&str], input: &str) -> Result<(u32, String), Error> {
        let program = format!("{}{suffix}", self.program());
        let cannot_run = |source| Error::Start { program: program.clone(), source };
        let mut command = Command::new(&program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().map_err(cannot_run)?;
        let (id, stdin) = (child.id().unwrap_or_default(), child.stdin.take());
        // If the child stops reading, its own message says why.
        let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
        let exchange = async { tokio::join!(feed, child.wait_with_output()).1 };
        let output = within_limits(&program, exchange, || vec![id as i32]).await?.map_err(cannot_run)?;
        if !output.status.success() {
            let message = format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
            return Err(Error::Failed { program, message });
        }
        Ok((id, String::from_utf8_lossy(&output.stdout).into_owned()))
    }
}

/// `children` gives the processes that do the work.
async fn within_limits<T>(
    program: &str,
    work: impl Future<Output = T>,
    children: impl Fn() -> Vec<i32>,
) -> Result<T, Error> {
    tokio::select! {
        result = tokio::time::timeout(LIMIT, work) => result.map_err(|_| Error::TimedOut { program: program.into(), limit: LIMIT }),
        () = hangs::end_when_stuck(children) => Err(Error::Hung { program: program.into() }),
    }
}
