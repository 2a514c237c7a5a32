//! Streams: a sequence that grows at one end, under ids that never go back.

use super::{
    Effect, Entry, Need, Txn,
    effect::{Patch, SequenceId::Messages},
    fact::{Key, Kind, Number, Shape, Stream, StreamTally},
};
use crate::{
    model::{Budget, Content, End, Position, Reason, Result, Right, Span},
    storage::Reserve,
};

/// How the first of some appended entries gets its id.
#[derive(Clone, Copy, Debug)]
pub enum NewId {
    FromClock,
    /// The next one in this millisecond.
    InMs(u64),
    Exactly(Position),
}

/// A place in a stream to go on from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum After {
    Start,
    End,
    Id(Position),
}

/// What a read found in one stream.
#[derive(Clone, Debug)]
pub struct Batch {
    pub entries: Vec<Entry>,
    /// Where to go on from.
    pub cursor: Position,
    /// Whether entries that the reader had not seen were trimmed away.
    pub trimmed: bool,
}

impl NewId {
    /// The first and the last of `count` ids above `last`.
    fn resolve(self, last: Position, count: usize, now_ms: u64) -> Result<(Position, Position)> {
        let first = match self {
            Self::FromClock => last.step(1).map(|next| next.max(Position::new(now_ms, 0))),
            Self::InMs(ms) if ms == last.ms => {
                last.seq.checked_add(1).map(|seq| Position::new(ms, seq))
            }
            Self::InMs(ms) => Some(Position::new(ms, 0)),
            Self::Exactly(id) => Some(id),
        };
        let ids = first
            .filter(|first| *first > last)
            .and_then(|first| Some((first, first.step(count as i64 - 1)?)));
        ids.ok_or_else(|| {
            Reason::IdTooSmall.because(format!(
                "the ids must be above the stream's last, {last:?}; give a higher one"
            ))
        })
    }
}

impl After {
    pub(super) fn resolve(self, tally: &StreamTally) -> Position {
        match self {
            Self::Start => Position::MIN,
            Self::End => tally.last_id,
            Self::Id(id) => id,
        }
    }
}

impl Txn<'_> {
    /// The stream `name` if it exists, and otherwise what a new one would be.
    pub(super) fn stream(&self, name: &[u8], right: Right) -> Result<(Option<Number>, Stream)> {
        Ok(match self.key(name, right, Kind::Stream)? {
            Some(Key { number, shape: Shape::Stream(stream), .. }) => (Some(*number), **stream),
            _ => (None, Stream::default()),
        })
    }

    pub(super) fn stream_numbered(&self, number: Number) -> Option<Stream> {
        match &self.facts().key_of(number)?.shape {
            Shape::Stream(stream) => Some(**stream),
            _ => None,
        }
    }

    pub(super) fn change_tally(&mut self, stream: Number, change: impl FnOnce(&mut StreamTally)) {
        let mut tally = self.stream_numbered(stream).expect("the stream exists").tally;
        change(&mut tally);
        self.emit(Effect::Patch(Patch::Tally(stream, tally)));
    }

    /// Adds `messages` under consecutive ids, and returns the first.
    pub fn append(&mut self, key: &[u8], id: NewId, messages: &[impl Content]) -> Result<Position> {
        let (found, Stream { mut tally, .. }) = self.stream(key, Right::Produce)?;
        let bytes = self.limits().check_messages(messages)?;
        if messages.is_empty() {
            return Ok(tally.last_id);
        }
        let rehearsed = self.mode.tally(key, Kind::Stream);
        let after = rehearsed.as_ref().map_or(tally.last_id, |key| key.last_id.max(tally.last_id));
        let (first, last) = id.resolve(after, messages.len(), self.now_ms)?;
        if let Some(key) = rehearsed {
            key.last_id = last;
        }
        self.claim(Reserve::Producer, messages.len(), bytes)?;
        if !self.is_rehearsal() {
            let stream =
                found.unwrap_or_else(|| self.create_key(key, Shape::Stream(Box::default())));
            self.put_run(stream, first, false, messages);
            tally.last_id = last;
            tally.entries_added += messages.len() as u64;
            self.emit(Effect::Patch(Patch::Tally(stream, tally)));
        }
        Ok(first)
    }

    pub fn stream_len(&mut self, key: &[u8]) -> Result<u64> {
        let stream = self.key_number(key, Right::Read, Kind::Stream)?;
        Ok(stream.map_or(0, |stream| self.sequences().len(Messages(stream))))
    }

    /// Reads the entries in `span`, beginning at the end `from`. Also says whether more follow.
    pub fn stream_range(
        &mut self,
        key: &[u8],
        span: Span,
        from: End,
        mut budget: Budget,
    ) -> Result<(Vec<Entry>, bool)> {
        let stream = self.key_number(key, Right::Read, Kind::Stream)?;
        Ok(stream
            .map_or_else(Default::default, |stream| self.entries(stream, span, from, &mut budget)))
    }

    /// Of a stream or a list, for as long as `budget` lasts. Also says whether more follow.
    pub(super) fn entries(
        &mut self,
        key: Number,
        span: Span,
        from: End,
        budget: &mut Budget,
    ) -> (Vec<Entry>, bool) {
        let mut more = false;
        let entries = self.sequences().take_while(Messages(key), span, from, |entry| {
            more = !budget.admit(entry.payload.len as usize);
            !more
        });
        (entries, more)
    }

    /// Reads what follows each cursor: up to `budget.messages` from each stream, and its bytes from
    /// all together. `After::End` is replaced by the id that it stands for, so that a read that is
    /// run again misses nothing.
    pub fn read(
        &mut self,
        cursors: &mut [(impl AsRef<[u8]>, After)],
        mut budget: Budget,
    ) -> Result<Vec<Batch>> {
        let per_stream = budget.messages;
        let mut batches = Vec::with_capacity(cursors.len());
        for (key, after) in &mut *cursors {
            let (stream, Stream { tally, .. }) = match self.stream(key.as_ref(), Right::Read) {
                Err(error) if self.woken && error.reason == Reason::WrongType => Default::default(),
                other => other?,
            };
            let cursor = after.resolve(&tally);
            if *after == After::End {
                *after = After::Id(cursor);
            }
            budget.messages = per_stream;
            let entries =
                stream.map(|stream| self.entries(stream, cursor.above(), End::Left, &mut budget).0);
            let entries = entries.unwrap_or_default();
            batches.push(Batch {
                trimmed: *after != After::Start && cursor < tally.max_trimmed,
                cursor: entries
                    .last()
                    .map_or(cursor.max(tally.max_trimmed), |entry| entry.position),
                entries,
            });
        }
        if batches.iter().all(|batch| batch.entries.is_empty()) {
            cursors.iter().for_each(|(key, _)| self.want(key.as_ref(), Need::Own, None));
        }
        Ok(batches)
    }

    /// Removes entries by id, and returns how many there were.
    pub fn delete_entries(&mut self, key: &[u8], ids: &[Position]) -> Result<u64> {
        let Some(stream) = self.key_number(key, Right::Consume, Kind::Stream)? else {
            return Ok(0);
        };
        self.claim(Reserve::Consumer, ids.len(), 0)?;
        Ok(ids.iter().filter(|id| self.delete_entry(stream, **id)).count() as u64)
    }

    pub(super) fn delete_entry(&mut self, stream: Number, id: Position) -> bool {
        let exists = self.sequences().get(Messages(stream), id).is_some();
        if exists {
            self.cut_stream(stream, id.only());
            self.change_tally(stream, |tally| tally.max_deleted = tally.max_deleted.max(id));
        }
        exists
    }

    /// Removes the entries in `span`, and ends their leases and retries. What Redis clients hold
    /// with no lease stays pending, and a redriven letter has its own copy.
    pub(super) fn cut_stream(&mut self, stream: Number, span: Span) {
        let facts = self.facts();
        let rows = facts.groups(stream).flat_map(|group| facts.rows(group.number, span.clone()));
        let ended =
            rows.filter(|row| !row.is_held_without_lease() && facts.row_payload(row).is_none());
        for (group, id) in ended.map(|row| (row.table, row.position)).collect::<Vec<_>>() {
            self.delete_row(group, id);
        }
        self.delete_span(Messages(stream), span);
    }
}
