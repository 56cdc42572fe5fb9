//! Rules in other tables than Fairlead's, as far as they can be known without decoding them.

use std::hash::{DefaultHasher, Hash, Hasher};

use model::Family;
use nfnetlink::Attributes;
use nix::libc;

use super::batch::{Batch, SIGNED};
use super::kernel::{nfta, request};
use super::{Error, Kernel};

const MAX_READINGS: usize = 8;

#[derive(Debug)]
pub struct ForeignRule {
    pub chain: String,
    /// The chain that it jumps or goes to.
    pub target: Option<String>,
    /// Stands for what it does besides counting and jumping, if it does more. Writing it again gives the same.
    pub digest: Option<u64>,
    pub(super) is_signed: bool,
    pub handle: u64,
}

impl Kernel {
    /// The rules of one chain, or of all, in their order. One chain is read again if a commit came meanwhile.
    pub fn rules(&mut self, family: Family, table: &str, chain: Option<&str>) -> Result<Vec<ForeignRule>, Error> {
        let request = request(libc::NFT_MSG_GETRULE, family, table);
        let request = chain.into_iter().fold(request, |request, chain| request.text(nfta::RULE_CHAIN, chain));
        let mut rules = Vec::new();
        for _ in 0..if chain.is_some() { MAX_READINGS } else { 1 } {
            let before = self.generation()?;
            rules.clear();
            self.dump(family, table, request.clone(), |rule| rules.extend(parse(rule)))?;
            if self.generation()? == before {
                break;
            }
        }
        Ok(rules)
    }

    pub fn delete_rules(&mut self, family: Family, table: &'static str, rules: &[ForeignRule]) -> Result<(), Error> {
        let mut batch = Batch::new(family, table);
        rules.iter().for_each(|rule| batch.delete_rule(&rule.chain, rule.handle));
        self.commit(batch).map(drop)
    }
}

fn parse(rule: Attributes<'_>) -> Option<ForeignRule> {
    let (mut target, mut hasher) = (None, None::<DefaultHasher>);
    for (_, expression) in rule.get(nfta::RULE_EXPRESSIONS).unwrap_or_default().iter() {
        let name = expression.get(nfta::EXPRESSION_NAME).and_then(Attributes::text);
        match destination(expression).filter(|_| name == Some("immediate")) {
            Some((chain, libc::NFT_JUMP)) => target = Some(chain.to_owned()),
            _ if name == Some("counter") => {}
            other => {
                target = other.map(|(chain, _)| chain.to_owned());
                expression.bytes().hash(hasher.get_or_insert_default());
            }
        }
    }
    Some(ForeignRule {
        chain: rule.get(nfta::RULE_CHAIN)?.text()?.to_owned(),
        target,
        digest: hasher.map(|hasher| hasher.finish()),
        is_signed: rule.get(nfta::RULE_USER_DATA).is_some_and(|it| it.bytes().starts_with(&SIGNED)),
        handle: u64::from_be_bytes(rule.get(nfta::RULE_HANDLE)?.array()?),
    })
}

/// The chain that a verdict names, and its code.
fn destination(immediate: Attributes<'_>) -> Option<(&str, i32)> {
    let verdict = immediate.get(nfta::EXPRESSION_DATA)?.get(nfta::IMMEDIATE_DATA)?.get(nfta::DATA_VERDICT)?;
    Some((verdict.get(nfta::VERDICT_CHAIN)?.text()?, verdict.get(nfta::VERDICT_CODE)?.be_u32()? as i32))
}
