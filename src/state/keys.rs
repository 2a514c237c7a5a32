//! The key space, whatever a key's type.

use std::ops::Bound;

use super::{
    Effect, SourceDetails, Topic, Txn,
    effect::SequenceId::{Dead, Messages},
    fact::{Key, Kind, Number, Stream},
};
use crate::{
    model::{End, Error, Glob, Name, Position, Quoted, Reason, Result, Right},
    storage::Reserve,
};

/// A listing looks at no more keys than this, so that a rare pattern cannot stall others.
const MAX_KEYS_SEARCHED: usize = 20_000;
/// The most groups, and the most consumers, that one description holds.
const MAX_DESCRIBED: usize = 1_000;

#[derive(Clone, Debug, PartialEq)]
pub struct KeySummary {
    pub name: Name,
    pub kind: Kind,
    /// A list's ready messages, a sorted set's members, or a stream's entries.
    pub length: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeyDetails {
    pub summary: KeySummary,
    pub bytes: u64,
    pub sources: Vec<SourceDetails>,
    pub group_count: usize,
    /// With the id of its first entry.
    pub stream: Option<(Stream, Option<Position>)>,
}

pub(super) fn no_key(name: &[u8]) -> Error {
    Reason::KeyNotFound.because(format!("there is no key {}; check its name", Quoted(name)))
}

impl Txn<'_> {
    pub(super) fn summarize(&self, key: &Key) -> KeySummary {
        let members = self.facts().set(key.number).map_or(0, |set| set.len() as u64);
        let length = members + self.state.store.sequences.len(Messages(key.number));
        KeySummary { name: key.name.clone(), kind: key.kind(), length }
    }

    /// Up to `max` keys that match `pattern` and that the caller may read, by name, from those
    /// `after` a name. Also returns the name to go on after, if the search did not reach the end.
    pub fn list_keys(
        &self,
        pattern: Glob,
        after: Option<&[u8]>,
        max: usize,
    ) -> (Vec<KeySummary>, Option<Name>) {
        let prefix = pattern.prefix();
        let from =
            after.filter(|after| *after >= prefix).map_or(Bound::Included(prefix), Bound::Excluded);
        let mut candidates = self
            .facts()
            .keys_by_name(from)
            .take_while(|key| key.name.starts_with(prefix))
            .peekable();
        let (mut keys, mut searched) = (Vec::new(), 0);
        while let Some(key) = candidates.next() {
            // A page never ends on a key that the caller may not read: its name would leak.
            if !self.rights.allows(Right::Read, &key.name) {
                continue;
            }
            keys.extend(pattern.matches(&key.name).then(|| self.summarize(key)));
            searched += 1;
            if (keys.len() >= max || searched >= MAX_KEYS_SEARCHED) && candidates.peek().is_some() {
                return (keys, Some(key.name.clone()));
            }
        }
        (keys, None)
    }

    pub fn describe_key(&mut self, name: &[u8]) -> Result<KeyDetails> {
        self.rights.check(Right::Read, name)?;
        let key = self.facts().key(name).ok_or_else(|| no_key(name))?;
        let (number, summary) = (key.number, self.summarize(key));
        let stream = self.stream_numbered(number);
        let tables: Vec<_> = match stream {
            Some(_) => self.facts().groups(number).map(|group| group.number).collect(),
            None => vec![number],
        };
        let mut consumers_left = MAX_DESCRIBED;
        let described = tables.iter().take(MAX_DESCRIBED);
        Ok(KeyDetails {
            summary,
            sources: described
                .map(|table| self.describe_source(*table, &mut consumers_left))
                .collect(),
            group_count: stream.map_or(0, |_| tables.len()),
            bytes: self.sequences().bytes(Messages(number)),
            stream: stream
                .map(|stream| (stream, self.sequences().end(Messages(number), End::Left))),
        })
    }

    /// Removes a key with its messages in every state. Returns whether it existed.
    pub fn delete_key(&mut self, name: &[u8]) -> Result<bool> {
        Ok(self.delete_keys(&[name])? > 0)
    }

    /// Removes all of `names` or none, and returns how many existed.
    pub fn delete_keys(&mut self, names: &[impl AsRef<[u8]>]) -> Result<usize> {
        let mut owners = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            self.rights.check(Right::Admin, name)?;
            owners.extend(self.facts().key(name).map(|key| key.number));
        }
        if owners.is_empty() {
            return Ok(0);
        }
        owners.sort_unstable();
        owners.dedup();
        let groups = owners.iter().flat_map(|key| self.facts().groups(*key));
        let groups: Vec<_> = groups.map(|group| group.number).collect();
        self.claim(Reserve::Consumer, groups.len() + owners.len(), 0)?;
        // Each group is named, since a replay may know a group's rows and not whose group it is.
        groups.iter().chain(&owners).for_each(|owner| self.delete_all(*owner));
        Ok(owners.len())
    }

    pub(super) fn delete_all(&mut self, owner: Number) {
        if !self.state.sessions.is_empty() {
            let holders: Vec<_> = self.facts().table(owner).holders().collect();
            holders.into_iter().for_each(|holder| self.touch(Topic::Consumer(holder)));
        }
        self.emit(Effect::DeleteAll(owner));
    }

    /// A list or a sorted set exists only while it has a message in some state.
    pub(super) fn delete_key_if_empty(&mut self, owner: Number) {
        let store = &self.state.store;
        let is_empty = store.sequences.len(Messages(owner)) == 0
            && store.facts.set(owner).is_none_or(|set| set.len() == 0)
            && store.facts.table(owner).rows() == 0
            && store.sequences.len(Dead(owner)) == 0;
        if is_empty && store.facts.key_of(owner).is_some_and(|key| key.kind() != Kind::Stream) {
            self.delete_all(owner);
        }
    }
}
