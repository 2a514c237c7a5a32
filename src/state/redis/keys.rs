//! Walking, emptying and watching the key space.

use foldhash::HashMap;

use crate::{
    model::{Limits, Name, Result, Right, Rights},
    state::{Kind, Number, Topic, Txn, fact::Key},
};

/// Counts the changes to each key that someone watches.
#[derive(Default)]
pub(in crate::state) struct Watches(HashMap<Name, Watch>);

#[derive(Default)]
struct Watch {
    watchers: usize,
    changes: u64,
}

/// The keys that one client watches, each with its count of changes at the time.
/// It must be given back to [`Txn::unwatch`].
#[derive(Default)]
pub struct Watched(HashMap<Name, u64>);

impl Watches {
    pub fn note_changes(&mut self, touched: &[Topic]) {
        for topic in touched {
            if let Topic::Key(key) = topic
                && let Some(watch) = self.0.get_mut(key)
            {
                watch.changes += 1;
            }
        }
    }
}

impl Watched {
    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl Txn<'_> {
    /// Whether `key` exists, once the caller is known to have `right` and it is a `kind`.
    pub fn exists_as(&self, key: &[u8], kind: Kind, right: Right) -> Result<bool> {
        Ok(self.key(key, right, kind)?.is_some())
    }

    pub fn kind_of(&self, key: &[u8]) -> Result<Option<Kind>> {
        self.rights.check(Right::Read, key)?;
        Ok(self.facts().key(key).map(Key::kind))
    }

    /// The keys that the caller may read, oldest first, beginning at the number `from`. A key keeps
    /// its number for life, so a walk that resumes at one misses no key that was there throughout.
    pub fn keys_from(&self, from: Number) -> impl Iterator<Item = (Number, &[u8], Kind)> {
        self.facts()
            .keys_by_number(from)
            .filter(|key| self.rights.allows(Right::Read, &key.name))
            .map(|key| (key.number, &*key.name, key.kind()))
    }

    /// How many keys the caller may read.
    pub fn key_count(&self) -> usize {
        match *self.rights {
            Rights::All => self.facts().key_count(),
            _ => self.keys_from(0).count(),
        }
    }

    pub fn delete_every_key(&mut self) -> Result<()> {
        self.rights.check_everywhere(Right::Admin)?;
        let names: Vec<_> = self.facts().keys_by_number(0).map(|key| key.name.clone()).collect();
        self.delete_keys(&names).map(drop)
    }

    pub fn watch(&mut self, watched: &mut Watched, keys: &[&[u8]]) -> Result<()> {
        for key in keys {
            self.rights.check(Right::Read, key)?;
            Limits::check_name("key", key)?;
        }
        for key in keys.iter().map(Name::new) {
            watched.0.entry(key.clone()).or_insert_with(|| {
                let watch = self.state.watches.0.entry(key).or_default();
                watch.watchers += 1;
                watch.changes
            });
        }
        Ok(())
    }

    /// Stops watching, and says whether any of the keys changed meanwhile.
    pub fn unwatch(&mut self, watched: &mut Watched) -> bool {
        let (watches, mut changed) = (&mut self.state.watches.0, false);
        for (key, changes) in std::mem::take(&mut watched.0) {
            let watch = watches.get_mut(&key).expect("it has a watcher");
            changed |= watch.changes != changes;
            watch.watchers -= 1;
            if watch.watchers == 0 {
                watches.remove(&key);
            }
        }
        changed
    }
}
