//! The addresses whose fragments are sent to one node. A later fragment has no port, so all of an address's frontends
//! must be direct, whichever Services they belong to.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use model::{Protocol, ServicePort};

use super::super::sets::{Element, Packed, Set, Value};
use super::super::syntax::Verdict;
use super::{DirectSet, Steering};

type Place = (IpAddr, Protocol);

#[derive(Default)]
pub struct Gathering {
    /// Each frontend's port, with the chain that could gather for it, and a count.
    frontends: HashMap<Place, BTreeMap<(u16, Option<String>), isize>>,
    touched: HashSet<Place>,
    chains: HashMap<Place, String>,
}

impl Gathering {
    pub fn count(&mut self, port: &ServicePort, by: isize) {
        let is_stateless = port.direct.as_ref().is_some_and(|it| it.is_stateless());
        let chain = Steering::of(port).filter(|_| is_stateless).map(|it| it.chain("fragments"));
        for (key, address) in port.external_frontends().filter_map(|it| Some((it.key, it.key.address?))) {
            let place = (address, key.protocol);
            *self.frontends.entry(place).or_default().entry((key.port, chain.clone())).or_default() += by;
            self.touched.insert(place);
        }
    }

    /// Returns the elements to add, and those to delete.
    pub fn settle(&mut self) -> (Vec<Element>, Vec<Element>) {
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for place in std::mem::take(&mut self.touched) {
            let mut frontends = self.frontends.remove(&place).unwrap_or_default();
            frontends.retain(|_, count| *count != 0);
            let are_all_direct = frontends.keys().all(|(_, chain)| chain.is_some());
            let wanted = frontends.keys().next().and_then(|(_, chain)| chain.clone()).filter(|_| are_all_direct);
            self.frontends.extend((!frontends.is_empty()).then_some((place, frontends)));
            if wanted.as_ref() != self.chains.get(&place) {
                removed.extend(self.chains.remove(&place).map(|chain| element(&place, &chain)));
                added.extend(wanted.iter().map(|chain| element(&place, chain)));
                self.chains.extend(wanted.map(|chain| (place, chain)));
            }
        }
        (added, removed)
    }

    pub fn elements(&self) -> impl Iterator<Item = Element> {
        self.chains.iter().map(|(place, chain)| element(place, chain))
    }
}

fn element(&(address, protocol): &Place, chain: &str) -> Element {
    let key = Packed::default().address(address).bytes(&[protocol as u8]);
    Element { set: Set::Direct(DirectSet::Fragments), key, value: Value::Verdict(Verdict::Goto(chain.into())) }
}
