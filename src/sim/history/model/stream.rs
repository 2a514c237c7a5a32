//! The model's streams and groups.

use std::collections::BTreeMap;

use super::{Body, Call, Key, Model, Op, Phase, Result, Table};
use crate::{
    model::{Budget, End, Position, Reason, Retention, Source},
    sim::Rig,
    state::{After, Kind, NewId, Trimmed},
};

#[derive(Default)]
pub struct Stream {
    pub entries: BTreeMap<Position, Body>,
    pub last_id: Position,
    pub retention: Option<Retention>,
}

impl Stream {
    fn place(&self, after: After) -> Position {
        match after {
            After::Start => Position::MIN,
            After::End => self.last_id,
            After::Id(id) => id,
        }
    }
}

impl Key {
    fn is_unfinished(&self, id: Position) -> bool {
        let is_pending = |table: &Table| table.rows.get(&id).is_some_and(|row| row.body.is_none());
        self.tables.values().any(|table| id > table.cursor || is_pending(table))
    }

    fn remove_entry(&mut self, id: Position) -> bool {
        let existed = self.stream.entries.remove(&id).is_some();
        for table in self.tables.values_mut().filter(|_| existed) {
            table.rows.retain(|at, row| {
                *at != id || row.body.is_some() || row.phase == Phase::Leased(None)
            });
        }
        existed
    }

    /// The first entry, if `keep` lets it go.
    fn surplus(&self, keep: Retention, min_id: Position, now_ms: u64) -> Option<Position> {
        let entries = &self.stream.entries;
        let id = *entries.keys().next()?;
        let bytes = entries.values().map(|body| body.0.payload().len() as u64);
        let is_over = id < min_id
            || keep.max_age_ms.is_some_and(|age_ms| id.ms + age_ms < now_ms)
            || keep.max_length.is_some_and(|max| entries.len() as u64 > max)
            || keep.max_bytes.is_some_and(|max| bytes.sum::<u64>() > max);
        let may_go = match self.is_unfinished(id) {
            true => is_over && keep.force,
            false => is_over || (keep.until_finished && !self.tables.is_empty()),
        };
        may_go.then_some(id)
    }

    fn trim(&mut self, mut keep: Retention, min_id: Position, now_ms: u64) -> Trimmed {
        let mut trimmed = Trimmed::default();
        while let Some(id) = self.surplus(keep, min_id, now_ms) {
            if self.is_unfinished(id) {
                (trimmed.unfinished, keep.until_finished) = (trimmed.unfinished + 1, false);
            }
            trimmed.removed += u64::from(self.remove_entry(id));
        }
        trimmed
    }
}

impl Model {
    /// A length or a size is enforced at once. The other limits may act later.
    pub(super) fn follow_retentions(&mut self, twin: &Rig) {
        for (name, key) in &mut self.keys {
            let Some(keep) = key.stream.retention else { continue };
            let first =
                twin.peek(|txn| txn.stream_range(name, Position::ALL, End::Left, Budget::count(1)));
            let first = first.unwrap().0.pop().map_or(Position::MAX, |entry| entry.position);
            while let Some(id) =
                key.surplus(keep, Position::MIN, self.now_ms).filter(|id| *id < first)
            {
                key.remove_entry(id);
            }
            let prompt = Retention { max_age_ms: None, until_finished: false, ..keep };
            assert_eq!(key.surplus(prompt, Position::MIN, self.now_ms), None, "{name:?} is over");
            assert_eq!(*key.stream.entries.keys().next().unwrap_or(&Position::MAX), first);
        }
    }

    pub(super) fn stream_step(&mut self, op: &Op, call: &mut Call) -> Result {
        let now_ms = self.now_ms;
        match op {
            Op::Append(name, id, bodies) => {
                let last = self
                    .find(name, Kind::Stream)?
                    .map(|key| key.stream.last_id)
                    .unwrap_or_default();
                let next = Position { seq: last.seq + 1, ..last };
                let first = match *id {
                    NewId::FromClock => next.max(Position::new(now_ms, 0)),
                    NewId::InMs(ms) if ms == last.ms => next,
                    NewId::InMs(ms) => Position::new(ms, 0),
                    NewId::Exactly(id) => id,
                };
                if first <= last {
                    return Err(Reason::IdTooSmall);
                }
                let stream = &mut self.open(name, Kind::Stream, None)?.stream;
                for (seq, body) in (first.seq..).zip(bodies) {
                    stream.last_id = Position { seq, ..first };
                    stream.entries.insert(stream.last_id, body.clone());
                }
                call.say(first);
            }
            Op::DeleteEntries(name, ids) => {
                let key = self.find(name, Kind::Stream)?;
                call.say(
                    key.map_or(0, |key| ids.iter().filter(|id| key.remove_entry(**id)).count()),
                );
            }
            Op::Trim(name, keep, min_id) => {
                let key = self.find(name, Kind::Stream)?;
                call.say(key.map(|key| key.trim(*keep, *min_id, now_ms)).unwrap_or_default());
            }
            Op::SetRetention(name, retention) => {
                let key = self.open(name, Kind::Stream, None)?;
                key.stream.retention = *retention;
                call.say(key.trim(retention.unwrap_or_default(), Position::MIN, now_ms));
            }
            Op::CreateGroup(name, group, after) => {
                let key = self.open(name, Kind::Stream, None)?;
                if key.tables.contains_key(&Some(group.clone())) {
                    return Err(Reason::GroupExists);
                }
                let table = Table { cursor: key.stream.place(*after), ..Table::default() };
                key.tables.insert(Some(group.clone()), table);
            }
            Op::Seek(name, group, after) => {
                let source = Source::group(name, group);
                self.exists(&source)?;
                self.table(&source).cursor = self.keys[name].stream.place(*after);
            }
            Op::DeleteGroup(name, group) => {
                let key = self.find(name, Kind::Stream)?;
                call.say(key.and_then(|key| key.tables.remove(&Some(group.clone()))).is_some());
            }
            other => unreachable!("{other:?}"),
        }
        Ok(())
    }
}
