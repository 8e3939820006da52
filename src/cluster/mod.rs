//! Who is in the cluster, and what they share. The views in `entente-election` decide that; this carries it out for the
//! whole node.

pub(crate) mod calls;
pub(crate) mod host;
pub(crate) mod members;
pub(crate) mod overview;
pub(crate) mod settings;
