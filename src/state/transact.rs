//! All or nothing, with no undo.
//!
//! The operations are run twice. In the rehearsal each makes its checks, against the state and a
//! tally of what those before it would have done, and returns without emitting. If all pass, none
//! can fail when they are performed.

use foldhash::{HashMap, HashSet};

use super::{Receipt, Txn, fact::Kind};
use crate::model::{Name, Position, Result};

pub(super) enum Mode {
    Plain,
    Rehearsal(Box<Tally>),
    Performance,
}

#[derive(Default)]
pub(super) struct Tally {
    keys: HashMap<Name, KeyTally>,
    /// Receipts that an ack, a nack or a cancel would have made stale.
    used_up: HashSet<Receipt>,
    claimed_bytes: usize,
}

pub(super) struct KeyTally {
    kind: Kind,
    pub pushed: u64,
    pub last_id: Position,
    /// Whether each id that was scheduled or cancelled would now be in the delayed set.
    ids: HashMap<Name, bool>,
}

impl Mode {
    pub fn is_rehearsal(&self) -> bool {
        matches!(self, Self::Rehearsal(_))
    }

    /// What to ask the log for, if anything, to have room for `bytes` more.
    pub fn cumulative_claim(&mut self, bytes: usize) -> Option<usize> {
        match self {
            Self::Plain => Some(bytes),
            Self::Rehearsal(tally) => {
                tally.claimed_bytes += bytes;
                Some(tally.claimed_bytes)
            }
            Self::Performance => None,
        }
    }

    /// In a rehearsal, the tally of a key that would be written as a `kind`.
    pub fn tally(&mut self, name: &[u8], kind: Kind) -> Option<&mut KeyTally> {
        let Self::Rehearsal(tally) = self else { return None };
        let new = KeyTally { kind, pushed: 0, last_id: Position::MIN, ids: HashMap::default() };
        Some(tally.keys.entry(Name::new(name)).or_insert(new))
    }

    /// In a rehearsal, the type that an earlier operation would have given the key.
    pub fn rehearsed_kind(&self, name: &[u8]) -> Option<Kind> {
        let Self::Rehearsal(tally) = self else { return None };
        Some(tally.keys.get(name)?.kind)
    }

    /// In a rehearsal that has a tally of `key`, notes whether `ids` would be scheduled.
    pub fn tally_ids<'a>(&mut self, key: &[u8], ids: impl Iterator<Item = &'a str>, are_in: bool) {
        if let Self::Rehearsal(tally) = self
            && let Some(key) = tally.keys.get_mut(key)
        {
            key.ids.extend(ids.map(|id| (Name::new(id), are_in)));
        }
    }

    /// In a rehearsal, whether `id` would be scheduled, if an earlier operation decides that.
    pub fn rehearsed_id(&self, key: &[u8], id: &str) -> Option<bool> {
        let Self::Rehearsal(tally) = self else { return None };
        tally.keys.get(key)?.ids.get(id.as_bytes()).copied()
    }

    /// In a rehearsal, notes that `receipt` would stop working.
    pub fn use_up(&mut self, receipt: Receipt) {
        if let Self::Rehearsal(tally) = self {
            tally.used_up.insert(receipt);
        }
    }

    pub fn has_used_up(&self, receipt: &Receipt) -> bool {
        matches!(self, Self::Rehearsal(tally) if tally.used_up.contains(receipt))
    }
}

impl<'a> Txn<'a> {
    /// Runs `operations` so that all take effect or none does. They may push, append, schedule,
    /// cancel, ack, nack and extend, and must make the same calls each time that they are run.
    pub fn atomically<C: AsMut<Txn<'a>>, T>(
        context: &mut C,
        operations: impl Fn(&mut C) -> Result<T>,
    ) -> Result<T> {
        context.as_mut().mode = Mode::Rehearsal(Box::default());
        let result = operations(context).map(|_| {
            context.as_mut().mode = Mode::Performance;
            // Half a transaction must never reach the log, and a panic stops the broker first.
            operations(context).expect("a rehearsed operation cannot fail")
        });
        context.as_mut().mode = Mode::Plain;
        result
    }

    pub fn is_rehearsal(&self) -> bool {
        self.mode.is_rehearsal()
    }
}

impl<'a> AsMut<Txn<'a>> for Txn<'a> {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
