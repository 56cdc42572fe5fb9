//! What a scenario expects of new connections. It waits for a change to arrive, and from then on counts every answer.
//!
//! While a change is on its way, only the new answer or the old one is allowed. The old one is what this client was
//! last held to at that address. Where it has not dialled yet, nothing is known, and only going back is an error.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::thread::ScopedJoinHandle;

use parking_lot::Mutex;

use crate::{Family, Host, Mode, Outcome, Protocol, Subject, Target, eventually, require};

/// The answers that are counted. A rule that misroutes one connection in a hundred at random shows in two checks of
/// three, and a scenario makes many.
const COUNTED: usize = 100;
/// Where a right answer could also be an old one, this many in a row show that the change has arrived. One unwanted
/// backend among three passes for that once in ten million times.
const IN_A_ROW: usize = 40;
/// This many silent probes at once show that a drop has arrived, and not that an answer is late.
const SILENT_TOGETHER: usize = 8;
/// Refusals that are counted. The kernel sends at most 50 ICMP errors in a burst.
const COUNTED_REFUSALS: usize = 8;

/// The source address that backends should see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Anything,
    Client,
    /// An address that is not the client's.
    Masqueraded,
}

#[derive(Clone, Debug, PartialEq)]
enum Expected {
    Answers { backends: BTreeSet<&'static str>, seen: Seen, client: IpAddr },
    Failure(Outcome),
}

impl Expected {
    fn allows(&self, outcome: &Outcome) -> bool {
        match (self, outcome) {
            (Self::Answers { backends, seen, client }, Outcome::Answered(answer)) => {
                backends.contains(&*answer.backend)
                    && (*seen == Seen::Anything || (answer.source == *client) == (*seen == Seen::Client))
            }
            (Self::Failure(failure), _) => failure == outcome,
            _ => false,
        }
    }
}

/// What a client has done so far.
#[derive(Default)]
pub(crate) struct Memory {
    pub subject: OnceLock<Subject>,
    pub probes: AtomicU64,
    held_to: Mutex<HashMap<(SocketAddr, Protocol), Expected>>,
}

/// A change as one client sees it at one address.
struct Change<'a> {
    client: &'a Host,
    address: SocketAddr,
    protocol: Protocol,
    old: Option<Expected>,
    new: Expected,
}

impl<'a> Change<'a> {
    fn new(client: &'a Host, address: SocketAddr, protocol: Protocol, new: Expected) -> Self {
        let old = client.memory.held_to.lock().insert((address, protocol), new.clone());
        let has_a_gap = |subject: &Subject| match (&old, &new) {
            // kube-proxy's iptables mode lifts a refusal before it translates, and lets packets through in between.
            (Some(old @ Expected::Failure(_)), _) => !subject.is_fairlead() && subject.is_iptables() && *old != new,
            // What a relay has already accepted, it can only reset or drop.
            (Some(Expected::Answers { .. }), Expected::Failure(_)) => subject.mode == Mode::Userspace,
            _ => false,
        };
        let old = if client.memory.subject.get().is_some_and(has_a_gap) { None } else { old };
        Self { client, address, protocol, old, new }
    }

    fn what(&self) -> String {
        format!("{} gets {:?} from {}/{}", self.client.name, self.new, self.address, self.protocol)
    }

    /// Whether `outcome` is the new one. If it is not the old one either, the scenario fails.
    #[track_caller]
    fn is_new(&self, outcome: &Outcome) -> bool {
        let is_old = self.old.as_ref().is_none_or(|old| *old != self.new && old.allows(outcome));
        let is_new = self.new.allows(outcome);
        assert!(is_new || is_old, "expected: {}\nor still: {:?}\nseen: {outcome:?}", self.what(), self.old);
        is_new
    }

    #[track_caller]
    fn count(&self, outcome: &Outcome) {
        assert!(self.new.allows(outcome), "expected from then on: {}\nseen: {outcome:?}", self.what());
    }

    #[track_caller]
    fn wait_for_answers(&self) {
        let may_be_silent = self.old.as_ref().is_none_or(|old| old.allows(&Outcome::Silent));
        let mut was_answered = false;
        eventually(&self.what(), || {
            for _ in 0..IN_A_ROW {
                let outcome = match may_be_silent && !was_answered {
                    true => self.client.probe(self.address, self.protocol),
                    false => self.client.probe_once(self.address, self.protocol),
                };
                if was_answered && outcome.backend().is_none() {
                    self.count(&outcome);
                }
                require(self.is_new(&outcome), &outcome)?;
                was_answered = true;
                if self.old.as_ref().is_some_and(|old| *old == self.new || !old.allows(&outcome)) {
                    break;
                }
            }
            Ok(())
        });
    }

    fn probe_for_failure(&self) -> Outcome {
        self.client.probe_expecting(self.new.allows(&Outcome::Silent), self.address, self.protocol)
    }
}

impl Host {
    /// Waits until new connections to `target` reach `backends`. Then each must answer, and nothing else.
    #[track_caller]
    pub fn reaches(&self, target: &Target, backends: &[&Host]) {
        self.reaches_as(target, backends, Seen::Anything);
    }

    #[track_caller]
    pub fn reaches_as(&self, target: &Target, backends: &[&Host], seen: Seen) {
        let names: BTreeSet<_> = backends.iter().map(|backend| backend.name).collect();
        for &address in &target.addresses {
            let client = self.addresses[Family::of(address.ip())];
            let expected = Expected::Answers { backends: names.clone(), seen, client };
            let change = Change::new(self, address, target.protocol, expected);
            change.wait_for_answers();
            // A backend that joins may still be on its way, while the others' answers count already.
            let (mut answered, mut counted) = (BTreeSet::new(), 0);
            eventually(&format!("{}, from each", change.what()), || {
                for _ in 0..COUNTED {
                    let outcome = self.probe_once(address, target.protocol);
                    change.count(&outcome);
                    answered.extend(outcome.backend().map(str::to_owned));
                    counted += 1;
                    if counted >= COUNTED && answered.len() == names.len() {
                        return Ok(());
                    }
                }
                require(false, &answered)
            });
        }
    }

    /// For a scenario that has changed `target` in several steps, or broken it on purpose: its old answer is unknown.
    pub fn forgets(&self, target: &Target) -> &Self {
        self.memory.held_to.lock().retain(|(address, _), _| !target.addresses.contains(address));
        self
    }

    #[track_caller]
    pub fn is_refused(&self, target: &Target) {
        for &address in &target.addresses {
            let change = Change::new(self, address, target.protocol, Expected::Failure(Outcome::Refused));
            eventually(&change.what(), || {
                let outcome = change.probe_for_failure();
                require(change.is_new(&outcome), outcome)
            });
            (0..COUNTED_REFUSALS).for_each(|_| change.count(&change.probe_for_failure()));
        }
    }

    #[track_caller]
    pub fn is_dropped(&self, target: &Target) {
        let change = |address: &_| Change::new(self, *address, target.protocol, Expected::Failure(Outcome::Silent));
        let changes = Vec::from_iter(target.addresses.iter().map(change));
        // Silence takes time to observe, so the probes wait together.
        let round = |count: usize| -> Vec<Vec<Outcome>> {
            std::thread::scope(|scope| {
                let start = |change| (0..count).map(move |_| scope.spawn(move || Change::probe_for_failure(change)));
                let probes = Vec::from_iter(changes.iter().map(|change| Vec::from_iter(start(change))));
                let end = |probe: ScopedJoinHandle<'_, Outcome>| probe.join().expect("a probe ends");
                probes.into_iter().map(|it| it.into_iter().map(end).collect()).collect()
            })
        };
        if changes.iter().any(|change| change.old.as_ref() != Some(&change.new)) {
            eventually(&format!("{} gets silence from {target:?}", self.name), || {
                let rounds = round(SILENT_TOGETHER);
                let old = changes
                    .iter()
                    .zip(&rounds)
                    .flat_map(|(change, round)| round.iter().filter(|it| !change.is_new(it)));
                require(old.count() == 0, &rounds)
            });
        }
        for (change, outcomes) in changes.iter().zip(round(COUNTED)) {
            outcomes.iter().for_each(|outcome| change.count(outcome));
        }
    }
}
