//! shortcuts

scenarios! {}
