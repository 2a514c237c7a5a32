//! Removing a stream's oldest entries: once, or by its retention.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{
    Effect, Store, Txn,
    effect::SequenceId::Messages,
    fact::{Fact, Key, Number, Shape, Stream},
};
use crate::{
    model::{End, Name, Position, Result, Retention, Right, Span},
    storage::Reserve,
};

/// Entries that age out one after another are removed this often, not each by its own write.
const SWEEP_GAP_MS: u64 = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trimmed {
    pub removed: u64,
    /// How many of those some group had not finished.
    pub unfinished: u64,
}

/// When each stream's retention must next be applied, though nothing touches the stream.
#[derive(Default)]
pub(super) struct Sweeps {
    by_time: BTreeSet<(u64, Number)>,
    by_stream: HashMap<Number, u64>,
}

impl Sweeps {
    /// Every retention, due at once.
    pub fn of_all(store: &Store) -> Self {
        let mut sweeps = Self::default();
        for key in store.facts.keys_by_number(0) {
            if matches!(&key.shape, Shape::Stream(stream) if stream.retention.is_some()) {
                sweeps.set(key.number, Some(0));
            }
        }
        sweeps
    }

    pub fn set(&mut self, stream: Number, at_ms: Option<u64>) {
        if let Some(old_ms) = self.by_stream.remove(&stream) {
            self.by_time.remove(&(old_ms, stream));
        }
        if let Some(at_ms) = at_ms {
            self.by_stream.insert(stream, at_ms);
            self.by_time.insert((at_ms, stream));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, Number)> {
        self.by_time.iter().copied()
    }
}

impl Txn<'_> {
    /// Removes what `keep` does not, and what is below `min_id`.
    pub fn trim(&mut self, key: &[u8], keep: Retention, min_id: Position) -> Result<Trimmed> {
        let (Some(stream), _) = self.stream(key, Right::Consume)? else {
            return Ok(Trimmed::default());
        };
        self.claim(Reserve::Consumer, 0, 0)?;
        Ok(self.trim_stream(stream, keep, min_id))
    }

    /// Replaces the retention and applies it.
    pub fn set_retention(&mut self, key: &[u8], retention: Option<Retention>) -> Result<Trimmed> {
        let (found, stream) = self.stream(key, Right::Admin)?;
        self.claim(Reserve::Consumer, 0, 0)?;
        let number = found.unwrap_or_else(|| self.create_key(key, Shape::Stream(Box::default())));
        let shape = Shape::Stream(Box::new(Stream { retention, ..stream }));
        self.emit(Effect::Put(Fact::Key(Key { number, name: Name::new(key), shape })));
        self.retained.push(number);
        Ok(self.trim_stream(number, retention.unwrap_or_default(), Position::MIN))
    }

    /// Applies the retention of each stream that was touched or whose sweep is due.
    pub(super) fn apply_retentions(&mut self) {
        let mut streams = std::mem::take(&mut self.retained);
        streams.sort_unstable();
        streams.dedup();
        for stream in streams {
            let retention = self.stream_numbered(stream).and_then(|stream| stream.retention);
            let next_ms = retention.and_then(|retention| self.apply_retention(stream, retention));
            self.state
                .sweeps
                .set(stream, next_ms.map(|at_ms| at_ms.max(self.now_ms + SWEEP_GAP_MS)));
        }
        self.retained.clear();
    }

    /// Returns when time alone will give it more to do.
    fn apply_retention(&mut self, stream: Number, retention: Retention) -> Option<u64> {
        if self.claim(Reserve::Consumer, 0, 0).is_err() {
            return Some(self.now_ms);
        }
        self.trim_stream(stream, retention, Position::MIN);
        let first = self.sequences().end(Messages(stream), End::Left)?;
        // An entry that is old enough and still there waits for a group, whose ack will touch it.
        Some(first.ms.saturating_add(retention.max_age_ms? + 1))
            .filter(|at_ms| *at_ms > self.now_ms)
    }

    fn trim_stream(&mut self, stream: Number, keep: Retention, min_id: Position) -> Trimmed {
        let id = Messages(stream);
        let aged_out =
            keep.max_age_ms.map(|age_ms| Position::new(self.now_ms.saturating_sub(age_ms), 0));
        let sequences = self.sequences();
        let by_length = keep.max_length.and_then(|max| sequences.nth(id, End::Right, max));
        let excess_bytes = keep.max_bytes.and_then(|max| sequences.bytes(id).checked_sub(max));
        let by_bytes = excess_bytes
            .filter(|excess| *excess > 0)
            .and_then(|excess| sequences.reaching(id, excess));
        let by_id = min_id.max(aged_out.unwrap_or_default()).step(-1);
        let by_limits = by_length.max(by_bytes).max(by_id);

        // This runs for every ack under a retention, so the groups are asked only if it matters.
        let has_groups = self.facts().groups(stream).next().is_some();
        let unless_unfinished = match keep.until_finished && has_groups {
            true => Some(Position::MAX),
            false => by_limits.filter(|_| !keep.force),
        };
        let finished = unless_unfinished.map(|at_most| self.finished_through(stream, at_most));
        let through = finished.max(by_limits.filter(|_| keep.force));
        through.map_or_else(Trimmed::default, |through| self.trim_through(stream, through))
    }

    /// Removes the entries up to `through`, whatever the groups have done.
    pub(super) fn trim_through(&mut self, stream: Number, through: Position) -> Trimmed {
        let mut last = None;
        self.sequences().scan(Messages(stream), Position::MIN..=through, End::Right, |entry| {
            last = Some(entry.position);
            false
        });
        let first = self.sequences().end(Messages(stream), End::Left);
        let Some((first, last)) = first.zip(last) else { return Trimmed::default() };
        let removed = self.sequences().count(Messages(stream), first..=last);
        let unfinished = self.unfinished_through(stream, last);
        // Below `first` there may be any number of rows that outlived their entries.
        self.cut_stream(stream, first..=last);
        self.change_tally(stream, |tally| {
            tally.max_trimmed = last;
            tally.unfinished_removed += unfinished;
        });
        Trimmed { removed, unfinished }
    }

    /// The id up to which every group has finished, looking no further than `at_most`.
    fn finished_through(&mut self, stream: Number, at_most: Position) -> Position {
        let Some(first) = self.sequences().end(Messages(stream), End::Left) else { return at_most };
        let (groups, slowest) = self.groups_and_slowest(stream);
        groups.into_iter().fold(slowest.min(at_most), |finished, group| {
            let pending = self.pending_entries(stream, group, first..=finished).next();
            pending.and_then(|id| id.step(-1)).unwrap_or(finished)
        })
    }

    /// The stream's groups, and the id up to which all have been handed their entries.
    fn groups_and_slowest(&self, stream: Number) -> (Vec<Number>, Position) {
        let groups = || self.facts().groups(stream);
        let slowest = groups().map(|group| group.cursor.after).min();
        (groups().map(|group| group.number).collect(), slowest.unwrap_or(Position::MAX))
    }

    /// How many entries up to `through` some group has not finished.
    fn unfinished_through(&mut self, stream: Number, through: Position) -> u64 {
        let (groups, slowest) = self.groups_and_slowest(stream);
        let first = self.sequences().end(Messages(stream), End::Left).unwrap_or_default();
        let mut pending = BTreeSet::new();
        for group in groups {
            pending.extend(self.pending_entries(stream, group, first..=slowest.min(through)));
        }
        let unread = slowest
            .step(1)
            .map_or(0, |next| self.sequences().count(Messages(stream), next..=through));
        pending.len() as u64 + unread
    }

    /// The entries in `span` that are still in the stream and that `group` is working on.
    fn pending_entries(
        &mut self,
        stream: Number,
        group: Number,
        span: Span,
    ) -> impl Iterator<Item = Position> {
        let Store { facts, sequences } = &mut self.state.store;
        let facts = &*facts;
        let rows = facts.rows(group, span).filter(move |row| facts.row_payload(row).is_none());
        rows.map(|row| row.position)
            .filter(move |id| sequences.get(Messages(stream), *id).is_some())
    }
}
