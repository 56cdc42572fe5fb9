//! real_neighbours

scenarios! {}
