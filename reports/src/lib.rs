//! What the operator's commands report. The agent fills these in, and `kubectl fairlead` reads them back on a laptop,
//! so nothing here may need Linux.
//!
//! The JSON keys are stable. A new field has a default, as an older agent sends none. The Rust interface is not stable.

pub mod doctor;
pub mod explain;
pub mod history;
pub mod protocol;
pub mod services;
pub mod status;
pub mod table;
pub mod target;
pub mod top;

use std::io::Write;

pub const FAILED: i32 = 1;
pub const MISUSED: i32 = 2;
pub const NO_AGENT: i32 = 3;
pub const STATUSES: &str = "Exit status: 0 all is well, 1 a problem was found, 2 bad usage, 3 no agent answers.";

pub trait Report: std::fmt::Display + serde::Serialize {
    fn shows_a_problem(&self) -> bool;

    /// Returns the exit status.
    fn print(&self, as_json: bool) -> i32 {
        let text = match as_json {
            true => serde_json::to_string_pretty(self).unwrap_or_default() + "\n",
            false => self.to_string(),
        };
        // A reader such as `head` may close the pipe early.
        _ = std::io::stdout().write_all(text.as_bytes());
        if self.shows_a_problem() { FAILED } else { 0 }
    }
}
