//! What the table says without the objects: the affinity numbers and listeners that an earlier run left, and the survey.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use model::{Family, FrontendKey, List, ServicePort};

use super::crawl::Crawl;
use super::elements::Visit;
use super::kernel::{Kernel, Outline};
use super::keys::KeyForm;
use super::placement::Sticky;
use super::presence::{self, LISTENER_SLOT};
use super::sets::{Element, Set, Value};
use super::{Error, TABLE};
use crate::stages::survey::{Count, Outcome, Survey};

fn read(
    kernel: &mut Kernel,
    family: Family,
    outline: &Outline,
    wanted: fn(Set) -> bool,
    visit: impl Visit,
) -> Result<(), Error> {
    Crawl { kernel, family, outline, expected: &HashMap::new(), roots: &[] }.run(wanted, visit).map(drop)
}

fn backend_of(element: &Element, family: Family) -> Option<SocketAddr> {
    let Value::Data(data) = &element.value else { return None };
    // A range's has no port.
    let mut fields = data.read(family);
    Some(SocketAddr::new(fields.address()?, fields.port().unwrap_or(0)))
}

/// The ids and tokens that the affinity map's entries refer to.
#[derive(Debug, Default)]
pub struct Affinities {
    ids: HashMap<FrontendKey, u32>,
    /// Each token's port. They are read before the backends.
    owners: HashMap<u32, u32>,
    ports: HashMap<u32, Sticky>,
}

impl Affinities {
    pub fn read(kernel: &mut Kernel, family: Family, outline: &Outline) -> Result<Self, Error> {
        let mut found = Self::default();
        read(kernel, family, outline, Self::needs, |element, _| _ = found.note(&element, family))?;
        Ok(found)
    }

    fn needs(set: Set) -> bool {
        matches!(set, Set::StickyPorts(_) | Set::StickySlots(_) | Set::StickyBackends)
    }

    fn note(&mut self, element: &Element, family: Family) -> Option<()> {
        let (mut key, Value::Data(data)) = (element.key.read(family), &element.value) else { return None };
        match element.set {
            Set::StickyPorts(form) => _ = self.ids.insert(key.frontend(form)?, data.read(family).tag()?),
            Set::StickySlots(_) => _ = self.owners.insert(data.read(family).tag()?, key.tag()?),
            Set::StickyBackends => {
                let token = key.tag()?;
                let id = *self.owners.get(&token)?;
                let sticky = self.ports.entry(id).or_insert(Sticky { id, ..Sticky::default() });
                sticky.tokens.insert(backend_of(element, family)?, token);
            }
            _ => {}
        }
        Some(())
    }

    pub fn of(&self, port: &ServicePort) -> Option<&Sticky> {
        port.frontends.iter().find_map(|frontend| self.ports.get(self.ids.get(&frontend.key)?))
    }
}

/// The relay's listener for each list of each frontend.
pub fn relay_listeners(family: Family) -> Result<HashMap<(FrontendKey, List), SocketAddr>, Error> {
    let (kernel, mut guarded, mut found) = (&mut Kernel::open()?, HashSet::new(), HashMap::new());
    let Some(outline) = kernel.outline(family, TABLE)?.filter(|it| it.sets.contains_key(&Set::RelayPorts.name()))
    else {
        return Ok(found);
    };
    kernel.dump_set(family, Set::RelayPorts, |it, _| guarded.extend(it.key.read(family).frontend(KeyForm::Address)))?;
    if !guarded.is_empty() {
        read(
            kernel,
            family,
            &outline,
            |set| matches!(set, Set::Backends(..)),
            |element, _| {
                if let Set::Backends(form, list) = element.set
                    && let Some((key, backend)) =
                        element.key.read(family).frontend(form).zip(backend_of(&element, family))
                    && guarded.contains(&FrontendKey::at(backend, key.protocol))
                {
                    found.insert((key, list), backend);
                }
            },
        )?;
    }
    Ok(found)
}

/// `None` if there is no table. While a relay listens, its listeners stand for the backends.
pub fn survey(kernel: &mut Kernel, family: Family) -> Result<Option<Survey>, Error> {
    let Some(outline) = kernel.outline(family, TABLE)? else { return Ok(None) };
    let (mut survey, mut affinities, mut by_token) = (Survey::new(), Affinities::default(), HashMap::new());
    let is_relayed = presence::is_announced(kernel, family);
    read(
        kernel,
        family,
        &outline,
        |set| set.counts() || Affinities::needs(set),
        |element, packets| {
            affinities.note(&element, family);
            let outcome = match element.set {
                Set::Rejected(_) => Some(Outcome::Rejected),
                Set::Dropped(_) => Some(Outcome::Dropped),
                _ => backend_of(&element, family).map(Outcome::Connected),
            };
            let (count, mut key) =
                (outcome.map(|it| Count::new(it, packets.unwrap_or(0), &element)), element.key.read(family));
            survey.extend(element.set.frontends().and_then(|form| key.frontend(form)).map(|key| (key, Vec::new())));
            match element.set {
                Set::Backends(form, _) | Set::Rejected(form) | Set::Dropped(form) => {
                    let counts = key.frontend(form).and_then(|key| survey.get_mut(&key));
                    let is_in_use =
                        key.slot().is_none_or(|slot| (slot == LISTENER_SLOT) == (is_relayed && !form.is_range()));
                    counts.filter(|_| is_in_use).into_iter().for_each(|it| it.extend(count));
                }
                Set::StickyBackends if !is_relayed => by_token.extend(key.tag().zip(count)),
                _ => {}
            }
        },
    )?;
    for (key, id) in &affinities.ids {
        let tokens = affinities.ports.get(id).into_iter().flat_map(|sticky| sticky.tokens.values());
        if let Some(counts) = survey.get_mut(key) {
            counts.extend(tokens.filter_map(|token| by_token.get(token)));
        }
    }
    Ok(Some(survey))
}
