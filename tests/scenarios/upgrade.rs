//! upgrade

scenarios! {}
