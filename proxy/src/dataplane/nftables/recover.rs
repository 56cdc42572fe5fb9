//! Reading the table: what an earlier run left that the objects alone cannot tell, and the survey.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use super::kernel::Kernel;
use super::placement::Sticky;
use super::presence::{self, LISTENER_SLOT};
use super::sets::{Door, Set, Unpacker, Value};
use super::{Error, TABLE};
use crate::dataplane::survey::{Count, Fate, Survey};
use crate::model::{Family, FrontendKey, List, ServicePort};

/// The ids and tokens that the affinity map's entries refer to.
#[derive(Debug, Default)]
pub struct Affinities {
    ids: HashMap<FrontendKey, u32>,
    ports: HashMap<u32, Sticky>,
}

impl Affinities {
    pub fn read(kernel: &mut Kernel, family: Family) -> Result<Self, Error> {
        let mut found = Self::default();
        for door in Door::ALL {
            found.ids.extend(read(kernel, family, Set::StickyPorts(door), |key, id| {
                Some((key.frontend(door)?, id?.tag()?))
            })?);
        }
        let backends =
            read(kernel, family, Set::StickyBackends, |key, backend| Some((key.tag()?, backend?.socket()?)))?;
        let backends: HashMap<u32, SocketAddr> = backends.into_iter().collect();
        for list in List::ALL {
            for (id, token) in read(kernel, family, Set::StickyTokens(list), |key, _| Some((key.tag()?, key.tag()?)))? {
                let sticky = found.ports.entry(id).or_insert(Sticky { id, ..Sticky::default() });
                sticky.tokens.extend(backends.get(&token).map(|backend| (*backend, token)));
            }
        }
        Ok(found)
    }

    pub fn of(&self, port: &ServicePort) -> Option<&Sticky> {
        port.frontends.iter().find_map(|frontend| self.ports.get(self.ids.get(&frontend.key)?))
    }
}

/// The relay's listener for each list of each frontend.
pub fn listeners(kernel: &mut Kernel, family: Family) -> Result<HashMap<(FrontendKey, List), SocketAddr>, Error> {
    let guarded = match read(kernel, family, Set::RelayPorts, |key, _| key.frontend(Door::Address)) {
        Err(Error::Netlink(error)) if error.is_not_found() => return Ok(HashMap::new()),
        keys => HashSet::<_>::from_iter(keys?),
    };
    let mut found = HashMap::new();
    for (door, list) in Door::ALL.into_iter().flat_map(|door| List::ALL.map(|list| (door, list))) {
        let listener = |key: &mut Unpacker<'_>, backend: Option<Unpacker<'_>>| {
            let (key, backend) = (key.frontend(door)?, backend?.socket()?);
            guarded.contains(&FrontendKey::at(backend, key.protocol)).then_some(((key, list), backend))
        };
        match read(kernel, family, Set::Backends(door, list), listener) {
            Err(Error::Netlink(error)) if error.is_not_found() => {}
            entries => found.extend(entries?),
        }
    }
    Ok(found)
}

/// `None` if there is no table. While a relay listens, its listeners stand for the backends.
pub fn survey(kernel: &mut Kernel, family: Family) -> Result<Option<Survey>, Error> {
    let Some(outline) = kernel.outline(family, TABLE)? else { return Ok(None) };
    let mut survey = Survey::new();
    if Set::all().any(|set| !outline.sets.contains_key(&set.name())) {
        return Ok(Some(survey));
    }
    for door in Door::ALL {
        survey.extend(read(kernel, family, Set::Frontends(door), |key, _| Some((key.frontend(door)?, Vec::new())))?);
    }
    let (mut by_token, is_relayed) = (HashMap::new(), presence::is_announced(kernel, family));
    for set in Set::all().filter(|set| set.counts()) {
        kernel.elements(family, set, |element, packets| {
            let fate = match (set, &element.value) {
                (Set::Rejected(_), _) => Some(Fate::Rejected),
                (_, Value::Data(data)) => data.read(family).socket().map(Fate::Connected),
                _ => Some(Fate::Dropped),
            };
            let (count, mut key) =
                (fate.map(|it| Count::new(it, packets.unwrap_or(0), &element)), element.key.read(family));
            match set {
                Set::Backends(door, _) | Set::Rejected(door) | Set::Dropped(door) => {
                    let counts = key.frontend(door).and_then(|key| survey.get_mut(&key));
                    let is_in_use = key.slot().is_none_or(|slot| (slot == LISTENER_SLOT) == is_relayed);
                    counts.filter(|_| is_in_use).into_iter().for_each(|it| it.extend(count));
                }
                _ => by_token.extend(key.tag().zip(count).filter(|_| !is_relayed)),
            }
        })?;
    }
    let affinities = Affinities::read(kernel, family)?;
    for (key, id) in &affinities.ids {
        let tokens = affinities.ports.get(id).into_iter().flat_map(|sticky| sticky.tokens.values());
        if let Some(counts) = survey.get_mut(key) {
            counts.extend(tokens.filter_map(|token| by_token.get(token)));
        }
    }
    Ok(Some(survey))
}

fn read<T>(
    kernel: &mut Kernel,
    family: Family,
    set: Set,
    parse: impl Fn(&mut Unpacker<'_>, Option<Unpacker<'_>>) -> Option<T>,
) -> Result<Vec<T>, Error> {
    let mut parsed = Vec::new();
    kernel.elements(family, set, |element, _| {
        let value = if let Value::Data(data) = &element.value { Some(data.read(family)) } else { None };
        parsed.extend(parse(&mut element.key.read(family), value));
    })?;
    Ok(parsed)
}
