//! Reads the table in time linear in its size.
//!
//! A dump is quadratic, so a large set is asked for its keys one by one. They follow from the frontends: the name of
//! each one's set or entry chain tells how many slots a packet can draw. An element that no packet could reach is not seen.

use std::collections::{HashMap, HashSet};

use model::{Family, List};

use super::direct::{DirectSet, Steering};
use super::draw::FIRST_STEERED_SLOT;
use super::elements::Visit;
use super::entry::Reach;
use super::kernel::Outline;
use super::keys::KeyForm;
use super::plain::Plain;
use super::presence::LISTENER_SLOT;
use super::sets::{Element, Packed, Set, Value};
use super::syntax::Verdict;
use super::{Error, Kernel};

/// Up to this size a dump is the quicker way.
const SMALL_SET: usize = 16_384;

pub struct Crawl<'a> {
    pub kernel: &'a mut Kernel,
    pub family: Family,
    pub outline: &'a Outline,
    /// How many elements the sets should have, if that is known.
    pub expected: &'a HashMap<Set, usize>,
    /// The frontends and affinity ids that should be there. A repair would bring what lies under them within reach.
    pub roots: &'a [Element],
}

/// A key, and the slots that lie under it.
type Root = (Packed, Reach);

impl Crawl<'_> {
    /// Visits the frontends, and the sets that are `wanted`. Returns those that were too large to dump.
    pub fn run(mut self, wanted: impl Fn(Set) -> bool, mut visit: impl Visit) -> Result<Vec<Set>, Error> {
        let (mut large, mut ids, mut tokens) = (Vec::new(), HashMap::new(), HashSet::new());
        let mut read = |crawl: &mut Self, set, keys: Option<Keys<'_>>, note: &mut dyn FnMut(&Element)| {
            crawl.roots.iter().filter(|root| root.set == set).for_each(&mut *note);
            let visit = |element: Element, packets| {
                note(&element);
                visit(element, packets);
            };
            if set.frontends().is_some() || wanted(set) {
                large.extend(crawl.read(set, keys, visit)?.then_some(set));
            }
            Ok::<_, Error>(())
        };
        let mut direct_ports = HashSet::new();
        for form in KeyForm::all() {
            let (mut frontends, mut sticky) = (HashMap::new(), HashMap::new());
            read(&mut self, Set::Frontends(form), None, &mut |element| {
                if let Value::Verdict(Verdict::Goto(chain)) = &element.value {
                    let reach = Reach::of(chain);
                    let words = chain.split(['/', '-']).filter(|word| Steering::rows_of(word).is_some());
                    direct_ports.extend(words.map(str::to_owned));
                    widen(frontends.entry(element.key).or_insert(reach), &reach);
                    if reach.sticky {
                        widen(sticky.entry(element.key).or_default(), &reach);
                    }
                }
            })?;
            for plain in Plain::all().filter(|_| form == KeyForm::Address) {
                let reach = Reach { slots: [plain.slots(), 0], ..Reach::default() };
                let note = &mut |element: &Element| widen(frontends.entry(element.key).or_insert(reach), &reach);
                read(&mut self, Set::Plain(plain), None, note)?;
            }
            // Steered rows are within reach only while there is a budget.
            let mut with_budget = HashSet::new();
            for list in List::ALL {
                read(&mut self, Set::Budgets(form, list), None, &mut |element| _ = with_budget.insert(element.key))?;
            }
            let without_budget = frontends.iter_mut().chain(&mut sticky).filter(|(key, _)| !with_budget.contains(*key));
            without_budget.for_each(|(_, reach)| reach.steered = 0);
            let frontends = Vec::from_iter(frontends);
            for list in List::ALL {
                read(&mut self, Set::Backends(form, list), Some(slots(&frontends, list)), &mut |_| {})?;
            }
            read(&mut self, Set::StickyPorts(form), None, &mut |element| {
                if let (Some(reach), Value::Data(id)) = (sticky.get(&element.key), &element.value) {
                    widen(ids.entry(*id).or_default(), reach);
                }
            })?;
        }
        let (ids, family) = (Vec::from_iter(ids), self.family);
        for list in List::ALL {
            let mut pairs = HashSet::new();
            read(&mut self, Set::StickySlots(list), Some(slots(&ids, list)), &mut |element| {
                if let (Some(id), Value::Data(token)) = (element.key.read(family).tag(), &element.value) {
                    pairs.insert(Packed::default().tag(family, id).bytes(token.as_bytes()));
                    tokens.insert(*token);
                }
            })?;
            read(&mut self, Set::StickyTokens(list), Some((pairs.len(), Box::new(pairs.into_iter()))), &mut |_| {})?;
        }
        read(&mut self, Set::StickyBackends, Some((tokens.len(), Box::new(tokens.into_iter()))), &mut |_| {})?;
        // Nothing tells which ranges a list has. Its name is their digest, so one that is left over does no harm.
        read(&mut self, Set::AllowedSources, Some((0, Box::new(std::iter::empty()))), &mut |_| {})?;
        let others = [Set::ClusterIps, Set::NodePortAddresses, Set::EqualBytes, Set::RelayPorts, Set::StickyTimeouts];
        let counted = KeyForm::all().flat_map(|form| [Set::Rejected(form), Set::Dropped(form)]);
        for set in counted.chain(others).chain([Set::StickyIdentities, Set::Pings]) {
            read(&mut self, set, None, &mut |_| {})?;
        }
        for set in DirectSet::OF_ROWS {
            let rows = direct_ports.iter().filter_map(|word| Steering::rows_of(word)).flatten();
            read(&mut self, Set::Direct(set), Some((0, Box::new(rows))), &mut |_| {})?;
        }
        for set in DirectSet::SMALL {
            read(&mut self, Set::Direct(set), None, &mut |_| {})?;
        }
        Ok(large)
    }

    /// Returns whether the set was too large to dump.
    fn read(&mut self, set: Set, keys: Option<Keys<'_>>, visit: impl Visit) -> Result<bool, Error> {
        let size = self.outline.sizes.get(&set.name()).copied();
        let known = size.max(self.expected.get(&set).copied());
        match keys {
            _ if !self.outline.sets.contains_key(&set.name()) => Ok(false),
            Some((count, keys)) if count.max(known.unwrap_or(0)) > SMALL_SET => {
                self.kernel.look_up(self.family, set, size, keys, visit).map(|()| true)
            }
            _ => self.kernel.dump_set(self.family, set, visit).map(|()| false),
        }
    }
}

/// Makes `all` cover the slots of both.
fn widen(all: &mut Reach, other: &Reach) {
    all.slots = [0, 1].map(|list| all.slots[list].max(other.slots[list]));
    all.steered = all.steered.max(other.steered);
    (all.sticky, all.relayed) = (all.sticky && other.sticky, all.relayed || other.relayed);
}

/// With their number.
type Keys<'a> = (usize, Box<dyn Iterator<Item = Packed> + 'a>);

fn slots(roots: &[Root], list: List) -> Keys<'_> {
    let numbers = move |reach: &Reach| {
        let count = reach.slots[list as usize];
        let steered = FIRST_STEERED_SLOT..FIRST_STEERED_SLOT + if count > 0 { reach.steered } else { 0 };
        (0..count)
            .chain(steered)
            .take(if reach.sticky { 0 } else { usize::MAX })
            .chain((reach.relayed && count > 0).then_some(LISTENER_SLOT))
    };
    let keys = roots.iter().flat_map(move |(key, reach)| numbers(reach).map(|slot| key.slot(slot as usize)));
    (roots.iter().map(|(_, reach)| numbers(reach).count()).sum(), Box::new(keys))
}
