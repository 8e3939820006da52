//! A decision to commit, with all that is needed to deliver it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::commit::Site;

/// A decision to commit. The order of the fields is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::commit) struct Decision {
    /// The sites that have prepared.
    pub(super) sites: Vec<Site>,
    /// The [local id](crate::commit::Participant::local_id) of each outside participant that gave one.
    pub(super) local_ids: BTreeMap<String, String>,
}

impl Decision {
    /// Its form in the shared log.
    pub(in crate::commit) fn to_note(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("lists and text can be written to memory")
    }

    /// Reads a note of the shared log, which may end after its sites.
    pub(in crate::commit) fn from_note(note: &[u8]) -> Option<Self> {
        let (sites, rest) = postcard::take_from_bytes(note).ok()?;
        let local_ids = if rest.is_empty() { BTreeMap::new() } else { postcard::from_bytes(rest).ok()? };
        Some(Self { sites, local_ids })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_is_a_list_of_sites_with_or_without_local_ids_after_it() {
        let sites = vec![Site::Outside("north".into())];
        let bare = Decision::from_note(b"\x01\x01\x05north").unwrap();
        assert_eq!(bare, Decision { sites: sites.clone(), local_ids: BTreeMap::new() });
        let full = Decision { local_ids: [("north".into(), "731".into())].into(), ..bare };
        assert_eq!(postcard::from_bytes::<Vec<Site>>(&full.to_note()).unwrap(), sites);
        assert_eq!(Decision::from_note(&full.to_note()), Some(full));
    }
}
