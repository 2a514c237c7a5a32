//! Finds the subscriptions that a channel matches, without trying those that cannot.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use foldhash::HashMap;

use super::Mailbox;
use crate::model::{Glob, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Channel,
    Pattern,
    Shard,
}

impl Scope {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::Shard];
}

/// By name, then by subscriber.
type Subscribers = BTreeMap<Name, BTreeMap<u128, Arc<Mailbox>>>;

#[derive(Default)]
pub struct Routes {
    channels: Subscribers,
    shards: Subscribers,
    /// By the length of their literal prefix, then by that prefix.
    patterns: BTreeMap<usize, HashMap<Name, Subscribers>>,
}

impl Routes {
    fn subscribers(&mut self, scope: Scope, name: &[u8]) -> &mut Subscribers {
        let prefix = Glob(name).prefix();
        match scope {
            Scope::Channel => &mut self.channels,
            Scope::Shard => &mut self.shards,
            Scope::Pattern => {
                self.patterns.entry(prefix.len()).or_default().entry(Name::new(prefix)).or_default()
            }
        }
    }

    pub fn add(&mut self, scope: Scope, name: Name, id: u128, mailbox: Arc<Mailbox>) {
        self.subscribers(scope, &name).entry(name.clone()).or_default().insert(id, mailbox);
    }

    pub fn remove(&mut self, scope: Scope, name: &[u8], id: u128) {
        let subscribers = self.subscribers(scope, name);
        if subscribers
            .get_mut(name)
            .is_some_and(|mailboxes| mailboxes.remove(&id).is_some() && mailboxes.is_empty())
        {
            subscribers.remove(name);
        }
        let prefix = Glob(name).prefix();
        if scope == Scope::Pattern
            && subscribers.is_empty()
            && let Some(prefixes) = self.patterns.get_mut(&prefix.len())
            && prefixes.remove(prefix).is_some()
            && prefixes.is_empty()
        {
            self.patterns.remove(&prefix.len());
        }
    }

    /// Calls `each` for every subscription that `channel` matches, with the pattern if it is one.
    pub fn each_match(
        &self,
        channel: &[u8],
        sharded: bool,
        mut each: impl FnMut(&Mailbox, Option<&Name>),
    ) {
        let exact = if sharded { &self.shards } else { &self.channels };
        exact
            .get(channel)
            .into_iter()
            .flat_map(BTreeMap::values)
            .for_each(|mailbox| each(mailbox, None));
        if sharded {
            return;
        }
        let candidates = self.candidates(channel).flatten();
        for (pattern, mailboxes) in candidates.filter(|(pattern, _)| Glob(pattern).matches(channel))
        {
            mailboxes.values().for_each(|mailbox| each(mailbox, Some(pattern)));
        }
    }

    /// The patterns whose literal prefix `channel` begins with: one lookup for each prefix length.
    fn candidates(&self, channel: &[u8]) -> impl Iterator<Item = &Subscribers> {
        let by_length = self.patterns.range(..=channel.len());
        by_length.filter_map(|(len, prefixes)| prefixes.get(&channel[..*len]))
    }

    pub fn exact(&self, scope: Scope) -> &Subscribers {
        if scope == Scope::Shard { &self.shards } else { &self.channels }
    }

    pub fn channels(
        &self,
        scope: Scope,
        after: Option<&[u8]>,
    ) -> impl Iterator<Item = (&Name, usize)> {
        let channels = self
            .exact(scope)
            .range::<[u8], _>((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        channels.map(|(name, mailboxes)| (name, mailboxes.len()))
    }

    pub fn patterns(&self) -> usize {
        self.patterns.values().flat_map(HashMap::values).map(BTreeMap::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Rights;

    /// redis issue 10404.
    #[test]
    fn a_publish_tries_none_of_10_000_unrelated_prefix_patterns() {
        let (mut routes, mailbox) =
            (Routes::default(), Arc::new(Mailbox::new(Arc::new(Rights::All), 0, Arc::default())));
        let patterns: Vec<_> = (0..10_000).map(|n| Name::new(format!("user.{n}.*"))).collect();
        for pattern in &patterns {
            routes.add(Scope::Pattern, pattern.clone(), 1, mailbox.clone());
        }
        assert_eq!(routes.patterns.len(), 4, "lookups for each publish");
        assert_eq!(routes.candidates(b"orders.created").flatten().count(), 0);
        assert_eq!(routes.candidates(b"user.77.login").flatten().count(), 1);
        patterns.iter().for_each(|pattern| routes.remove(Scope::Pattern, pattern, 1));
        assert!(routes.patterns.is_empty());
    }
}
