//! The commands for groups and shards. They belong to the process, whichever caller gives them.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use entente::{Error, Membership, Node, Shard, Shards, block_on};
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

/// How long a command waits for the cluster.
const TIMEOUT: Duration = Duration::from_secs(8);

/// The shards of one set that this process holds, or why it can hold none.
type Owned = Arc<Mutex<Result<BTreeMap<u32, Shard>, Error>>>;

#[derive(Default)]
pub(crate) struct Recipes {
    memberships: Mutex<HashMap<String, Membership>>,
    /// Each set of shards, with its count.
    shards: Mutex<HashMap<String, (u32, Owned)>>,
}

impl Recipes {
    /// The reply to a command, or `None` if it is not one of these.
    pub(crate) fn run(&self, node: &Node, verb: &str, arguments: &[&str]) -> Result<Option<String>, String> {
        let words = match (verb, arguments) {
            ("enter", [group, value]) => self.enter(node, group, value).map(|()| Vec::new()),
            ("leave", [group]) => {
                let membership = self.memberships.lock().unwrap().remove(*group);
                membership
                    .ok_or_else(|| format!("this process is not in `{group}`"))?
                    .leave()
                    .map(|()| Vec::new())
            }
            ("group", [group]) => node.group(group).timeout(TIMEOUT).members().map(|members| {
                let mut values = Vec::from_iter(members.iter().map(|member| member.value().to_owned()));
                values.sort();
                values
            }),
            ("shards", [name, count]) => {
                let count = count.parse().map_err(|_| format!("`{count}` is not a number of shards"))?;
                self.take_part(node, name, count).map(|()| Vec::new())
            }
            ("owned", [name]) => {
                let shards = self.shards.lock().unwrap();
                let (_, owned) =
                    shards.get(*name).ok_or_else(|| format!("this process takes no part in `{name}`"))?;
                owned.lock().unwrap().as_ref().map_err(Error::clone).map(|owned| {
                    let valid = owned.values().filter(|shard| shard.is_valid());
                    valid.map(|shard| format!("{}:{}", shard.index(), shard.token())).collect()
                })
            }
            _ => return Ok(None),
        };
        Ok(Some([vec!["ok".into()], words.map_err(|error| error.to_string())?].concat().join(" ")))
    }

    /// Enters a group, or changes the value if this process is in it.
    fn enter(&self, node: &Node, group: &str, value: &str) -> Result<(), Error> {
        let mut memberships = self.memberships.lock().unwrap();
        match memberships.get(group).filter(|membership| membership.is_valid()) {
            Some(membership) => membership.set_value(value),
            None => node
                .group(group)
                .timeout(TIMEOUT)
                .enter(value)
                .map(|new| _ = memberships.insert(group.into(), new)),
        }
    }

    fn take_part(&self, node: &Node, name: &str, count: u32) -> Result<(), Error> {
        let mut sets = self.shards.lock().unwrap();
        match sets.get(name).filter(|(_, owned)| owned.lock().unwrap().is_ok()) {
            Some((known, _)) if *known == count => Ok(()),
            Some((known, _)) => {
                Err(Error::Invalid(format!("this process has {known} shards of `{name}` already")))
            }
            None => {
                let (shards, owned) = (node.shards(name, count)?, Arc::new(Mutex::new(Ok(BTreeMap::new()))));
                sets.insert(name.into(), (count, owned.clone()));
                thread::spawn(move || block_on(hold(shards, &owned)));
                Ok(())
            }
        }
    }
}

/// Keeps each shard until it is asked for.
async fn hold(mut shards: Shards, owned: &Owned) {
    let mut asked_for = FuturesUnordered::new();
    asked_for.push(std::future::pending().boxed());
    loop {
        let next = select(shards.next(), asked_for.next()).await;
        let mut owned = owned.lock().unwrap();
        let Ok(held) = &mut *owned else { return };
        match next {
            Either::Left((Some(Ok(shard)), _)) => {
                let (index, token) = (shard.index(), shard.token());
                asked_for.push(shard.wait_for_hand_over_async().map(move |()| (index, token)).boxed());
                held.insert(index, shard);
            }
            Either::Left((error, _)) => {
                return *owned = Err(error.and_then(Result::err).unwrap_or(Error::ShutDown));
            }
            Either::Right((asked, _)) => held.retain(|index, shard| Some((*index, shard.token())) != asked),
        }
    }
}
