//! Lets objects share what they have in common with those that were read just before, such as their ports.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::fast::FixedState;
use model::Name;
use model::objects::Port;

/// Each value has one place, and takes it from whatever was there.
type Recent<T> = RefCell<[Option<T>; 64]>;

thread_local! {
    static PORTS: Recent<Arc<[Port]>> = const { RefCell::new([const { None }; _]) };
    static NAMES: Recent<Name> = const { RefCell::new([const { None }; _]) };
}

pub fn ports(ports: &[Port]) -> Arc<[Port]> {
    PORTS.with(|recent| shared(recent, ports, || ports.into()))
}

pub fn name(name: Name) -> Name {
    NAMES.with(|recent| shared(recent, &name, || name.clone()))
}

fn shared<K: Hash + Eq + ?Sized, T: Borrow<K> + Clone>(recent: &Recent<T>, key: &K, make: impl FnOnce() -> T) -> T {
    let places = &mut *recent.borrow_mut();
    let place = &mut places[FixedState::default().hash_one(key) as usize % places.len()];
    place.take_if(|held| (*held).borrow() != key);
    place.get_or_insert_with(make).clone()
}
