//! Who is in the cluster. The views in `entente-election` decide that; this carries it out for the whole node.

pub(crate) mod host;
pub(crate) mod members;
