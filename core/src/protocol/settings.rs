//! What all nodes of a cluster must agree on.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Named values that the nodes of a cluster share.
///
/// Those of an [`Environment`](crate::Environment) are stored with a node's records and compared with each peer's on
/// contact. Only names that both sides have are compared, so a later release can add some. Together they
/// must stay well within [`MIN_PACKET`](crate::MIN_PACKET) bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Settings(BTreeMap<String, String>);

const CLUSTER: &str = "cluster name";

impl Settings {
    /// The settings of the cluster named `cluster`.
    pub fn new(cluster: &str) -> Self {
        Self::empty().with(CLUSTER, cluster)
    }

    /// No settings, not even a cluster's name.
    pub const fn empty() -> Self {
        Self(BTreeMap::new())
    }

    /// Adds a setting. One whose name ends in ` format` is a version number: peers must have the same, but
    /// a log that was written with a lower one opens, and takes the new number with its next write.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.0.insert(name.to_owned(), value.to_string());
        self
    }

    /// The value of a setting, if it is there.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Each name with its value, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The cluster's name, or the empty text if it has none.
    pub fn cluster(&self) -> &str {
        self.get(CLUSTER).unwrap_or("")
    }

    /// Raises each format version to the one in `newer`, and says whether any was lower.
    pub(crate) fn upgrade(&mut self, newer: &Self) -> bool {
        let version = |settings: &Self, name| settings.0.get(name)?.parse::<u32>().ok();
        let mut raised = false;
        for (name, value) in newer.0.iter().filter(|(name, _)| name.ends_with(" format")) {
            if version(self, name).is_some_and(|stored| Some(stored) < version(newer, name)) {
                raised = self.0.insert(name.clone(), value.clone()).is_some();
            }
        }
        raised
    }

    /// The first setting that differs: its name, our value and theirs.
    pub(crate) fn mismatch<'a>(&'a self, theirs: &'a Self) -> Option<(&'a str, &'a str, &'a str)> {
        self.0.iter().find_map(|(name, ours)| {
            let theirs = theirs.0.get(name).filter(|theirs| *theirs != ours)?;
            Some((name.as_str(), ours.as_str(), theirs.as_str()))
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new("entente")
    }
}
