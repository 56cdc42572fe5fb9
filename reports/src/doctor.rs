//! `fairlead doctor`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Report, table};

#[derive(Serialize, Deserialize)]
pub struct Diagnosis {
    pub mode: String,
    pub findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub message: String,
    pub cure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// May be harmless on this node.
    Warning,
    Problem,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Problem => "PROBLEM",
        }
    }
}

impl Finding {
    pub fn ok(check: &str, message: impl Into<String>) -> Self {
        Self { check: check.into(), level: Level::Ok, message: message.into(), cure: None }
    }

    pub fn warning(check: &str, message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { level: Level::Warning, cure: Some(cure.into()), ..Self::ok(check, message) }
    }

    pub fn problem(check: &str, message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { level: Level::Problem, ..Self::warning(check, message, cure) }
    }
}

impl Report for Diagnosis {
    fn shows_a_problem(&self) -> bool {
        self.findings.iter().any(|finding| finding.level == Level::Problem)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "For the {} mode:\n", self.mode)?;
        let rows = self.findings.iter().flat_map(|Finding { check, level, message, cure }| {
            let cure = cure.as_ref().map(|cure| [String::new(), String::new(), format!("to do: {cure}")]);
            [[check.clone(), level.name().into(), message.clone()]].into_iter().chain(cure)
        });
        table::write(f, ["CHECK", "RESULT", "FINDING"], rows)
    }
}
