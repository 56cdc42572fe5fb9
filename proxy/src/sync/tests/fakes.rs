//! Stages that keep their rules in memory, and fail when the dice say so.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use model::{Change, Feature, FrontendKey, Host, Name, PortId, ServicePort, Table};
use parking_lot::Mutex;

use crate::stages::{Drift, Error, Findings, Purpose, ReadBack, Repair, Rules, Stage, Support};

pub type Frontends = HashMap<FrontendKey, Arc<ServicePort>>;

pub fn frontends(table: &Table) -> Frontends {
    table.keys().map(|key| (key, table.port(&key).unwrap().clone())).collect()
}

/// What one stage has written.
#[derive(Default)]
pub struct Written {
    pub frontends: Frontends,
    pub host: Option<Arc<Host>>,
    /// Whether another program has changed it since the stage last compared.
    pub is_damaged: bool,
}

pub struct Node {
    pub dice: fastrand::Rng,
    /// In percent.
    pub failure_rate: u8,
    pub rules: Written,
    pub shortcut: Written,
    /// What the changes that the shortcut was to prepare for add up to.
    pub prepared: Frontends,
    pub refused_service: Option<Name>,
    pub largest_write: usize,
}

impl Node {
    pub fn new(seed: u64, failure_rate: u8) -> Arc<Mutex<Self>> {
        let (dice, (rules, shortcut, prepared, refused_service)) = (fastrand::Rng::with_seed(seed), Default::default());
        Arc::new(Mutex::new(Self { dice, failure_rate, rules, shortcut, prepared, refused_service, largest_write: 4 }))
    }

    fn try_to(&mut self, action: &'static str) -> Result<(), Error> {
        let fails = self.dice.u8(..100) < self.failure_rate;
        if fails { Err(Error::System(action, std::io::Error::other("the dice say no"))) } else { Ok(()) }
    }

    fn refuses(&self, port: &ServicePort) -> bool {
        self.refused_service.as_ref() == Some(&port.id.service)
    }

    fn check<'a>(&self, mut ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> Result<(), Error> {
        let refusal = Error::System("write", std::io::Error::other("refused"));
        if ports.any(|port| self.refuses(port)) { Err(refusal) } else { Ok(()) }
    }
}

fn keys(port: &Option<Arc<ServicePort>>) -> impl Iterator<Item = FrontendKey> {
    port.iter().flat_map(|port| port.frontends.iter().map(|frontend| frontend.key))
}

/// With `is_exact`, each change must find just what it replaces, and no key may be taken from another port.
fn apply(frontends: &mut Frontends, changes: &[Change], is_exact: bool) {
    for change in changes {
        keys(&change.old).for_each(|key| assert!(frontends.remove(&key) == change.old || !is_exact, "{change:?}"));
    }
    for (change, port) in changes.iter().filter_map(|change| Some((change, change.new.clone()?))) {
        keys(&change.new).for_each(|key| assert!(frontends.insert(key, port.clone()).is_none() || !is_exact));
    }
}

pub struct FakeRules {
    pub node: Arc<Mutex<Node>>,
    /// Whether a read-back under way will find damage.
    pub is_mending: bool,
}

impl Stage for FakeRules {
    fn support(&self, feature: Feature) -> Support {
        if feature == Feature::AvoidFailingBackends { Support::Indifferent } else { Support::Offers }
    }

    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        let node = &mut *self.node.lock();
        node.check(changes.iter().flat_map(|change| &change.new))?;
        // A write that fails may have done any part of its work.
        let result = node.try_to("write the rules");
        let done = if result.is_ok() { changes.len() } else { node.dice.usize(..=changes.len()) };
        apply(
            &mut node.rules.frontends,
            &changes[..done],
            result.is_ok() && !node.rules.is_damaged && !self.is_mending,
        );
        node.rules.host = Some(table.host.clone()).filter(|_| result.is_ok());
        result
    }

    fn look(&mut self, _: &Table, thorough: bool) -> Drift {
        match self.node.lock().rules.is_damaged {
            true => Drift::Damaged,
            false if thorough => Drift::Suspected,
            false => Drift::None,
        }
    }
}

impl Rules for FakeRules {
    fn read_back(&mut self, _: &Table, _: Purpose) -> ReadBack {
        self.is_mending |= std::mem::take(&mut self.node.lock().rules.is_damaged);
        let node = self.node.clone();
        Box::new(move || node.lock().try_to("read the rules back").map(|()| Box::new(()) as Findings))
    }

    fn repair(&mut self, table: &Table, _: Findings) -> Result<Repair, Error> {
        let (node, wanted) = (&mut *self.node.lock(), frontends(table));
        node.check(table.ports())?;
        node.try_to("repair the rules").inspect_err(|_| node.rules.frontends.clear())?;
        (self.is_mending, node.rules.host) = (false, Some(table.host.clone()));
        let before = std::mem::replace(&mut node.rules.frontends, wanted);
        Ok(Repair { wrote: before != node.rules.frontends, ..Repair::default() })
    }

    fn culprits(&mut self, _: &Table, ports: &[Arc<ServicePort>]) -> HashSet<PortId> {
        ports.iter().filter(|port| self.node.lock().refuses(port)).map(|port| port.id.clone()).collect()
    }

    fn largest_write(&self) -> usize {
        self.node.lock().largest_write
    }
}

pub struct FakeShortcut(pub Arc<Mutex<Node>>);

impl Stage for FakeShortcut {
    fn prepare(&mut self, _: &Table, changes: &[Change]) -> Result<(), Error> {
        let node = &mut *self.0.lock();
        apply(&mut node.prepared, changes, true);
        node.try_to("prepare the shortcut")
    }

    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        let node = &mut *self.0.lock();
        for change in changes.iter().filter(|_| !node.rules.is_damaged) {
            assert!(keys(&change.new).all(|key| node.rules.frontends.get(&key) == change.new.as_ref()), "too early");
        }
        node.try_to("write the shortcut")?;
        apply(&mut node.shortcut.frontends, changes, false);
        node.shortcut.host = Some(table.host.clone());
        Ok(())
    }

    fn rewrite(&mut self, table: &Table, _: &[FrontendKey]) -> Result<(), Error> {
        let node = &mut *self.0.lock();
        node.try_to("rewrite the shortcut")?;
        node.shortcut = Written { frontends: frontends(table), host: Some(table.host.clone()), is_damaged: false };
        Ok(())
    }

    fn look(&mut self, _: &Table, _: bool) -> Drift {
        if std::mem::take(&mut self.0.lock().shortcut.is_damaged) { Drift::Damaged } else { Drift::None }
    }
}
