//! credentials

scenarios! {}
