//! Streams and groups as Redis describes them.

use crate::{
    model::{End, Name, Position, Result, Right, Span},
    state::{
        Number, Txn,
        effect::SequenceId::Messages,
        fact::{Consumer, Cursor, Group, Phase, Row, StreamTally},
        store::Facts,
    },
};

/// A stream to read from.
#[derive(Clone, Copy)]
pub struct StreamView<'a> {
    facts: &'a Facts,
    number: Number,
    pub tally: StreamTally,
    pub len: u64,
    /// 0-0 if it is empty.
    pub first_id: Position,
}

#[derive(Clone, Copy)]
pub struct GroupView<'a> {
    stream: StreamView<'a>,
    pub group: &'a Group,
}

/// An entry that was delivered and is not finished.
#[derive(Clone, Copy, Debug)]
pub struct PendingEntry<'a> {
    pub id: Position,
    /// Absent if it was given up, or its lease ran out.
    pub consumer: Option<&'a Name>,
    pub delivered_ms: u64,
    pub attempts: u32,
}

impl Txn<'_> {
    pub fn stream_view(&self, key: &[u8], right: Right) -> Result<Option<StreamView<'_>>> {
        Ok(self.stream(key, right)?.0.map(|stream| self.stream_view_of(stream)))
    }

    pub(in crate::state) fn stream_view_of(&self, number: Number) -> StreamView<'_> {
        let sequences = &self.state.store.sequences;
        StreamView {
            facts: self.facts(),
            number,
            tally: self.stream_numbered(number).expect("the stream exists").tally,
            len: sequences.len(Messages(number)),
            first_id: sequences.end(Messages(number), End::Left).unwrap_or_default(),
        }
    }
}

/// Redis counts how many entries a group has read, and gives up where deletes leave it in doubt.
impl<'a> StreamView<'a> {
    pub fn group(self, name: &[u8]) -> Option<GroupView<'a>> {
        Some(GroupView { stream: self, group: self.facts.group(self.number, name)? })
    }

    /// By name.
    pub fn groups(self) -> impl Iterator<Item = GroupView<'a>> {
        self.facts.groups(self.number).map(move |group| GroupView { stream: self, group })
    }

    fn has_holes_from(&self, id: Position) -> bool {
        self.len > 0 && self.tally.max_deleted != Position::MIN && id <= self.tally.max_deleted
    }

    /// How many entries the stream had been given up to `id`, where its counters tell.
    fn added_through(&self, id: Position) -> Option<u64> {
        let StreamTally { last_id, entries_added, max_deleted, .. } = self.tally;
        if entries_added == 0 || (self.len == 0 && id <= last_id) {
            Some(entries_added)
        } else if id != Position::MIN && id < max_deleted {
            None
        } else if id >= last_id {
            (id == last_id).then_some(entries_added)
        } else if max_deleted < self.first_id && id <= self.first_id {
            Some(entries_added - self.len + u64::from(id == self.first_id))
        } else {
            None
        }
    }

    /// The cursor of a group that goes on from `cursor` over the entries `ids`.
    pub(super) fn advance(&self, cursor: Cursor, ids: impl Iterator<Item = Position>) -> Cursor {
        ids.fold(cursor, |Cursor { after, entries_read }, id| {
            let is_exact = after >= self.first_id && !self.has_holes_from(after);
            let counted = entries_read.filter(|_| is_exact).map(|read| read + 1);
            Cursor { after: id, entries_read: counted.or_else(|| self.added_through(id)) }
        })
    }
}

impl<'a> GroupView<'a> {
    /// How many entries it has yet to read, if that can be told from the counters.
    pub fn lag(&self) -> Option<i64> {
        let (stream, Cursor { after, entries_read }) = (&self.stream, self.group.cursor);
        if stream.len == 0 || after.max(stream.tally.max_deleted) < stream.first_id {
            return Some(stream.len as i64);
        }
        let read = entries_read.filter(|_| !stream.has_holes_from(after));
        let read = read.or_else(|| stream.added_through(after))?;
        Some(stream.tally.entries_added.wrapping_sub(read) as i64)
    }

    pub fn pending_count(&self) -> usize {
        self.stream.facts.table(self.group.number).rows()
    }

    /// How many pending entries no consumer holds.
    pub fn unheld_count(&self) -> usize {
        let table = self.stream.facts.table(self.group.number);
        table.held(0).positions.len() + table.ready() + table.waiting()
    }

    pub fn consumer_count(&self) -> usize {
        self.stream.facts.table(self.group.number).consumers()
    }

    /// By name, each with how many entries it holds.
    pub fn consumers(self) -> impl Iterator<Item = (&'a Consumer, usize)> {
        let (facts, table) = (self.stream.facts, self.group.number);
        let held =
            move |consumer: &Consumer| facts.table(table).held(consumer.number).positions.len();
        facts.consumers(table).map(move |consumer| (consumer, held(consumer)))
    }

    /// The pending entries in `span`, or those of them that `consumer` holds.
    pub fn pending(
        self,
        consumer: Option<&[u8]>,
        span: Span,
    ) -> impl DoubleEndedIterator<Item = PendingEntry<'a>> + use<'a> {
        let (facts, table) = (self.stream.facts, self.group.number);
        let all = consumer.is_none().then(|| facts.rows(table, span.clone()));
        let holder = consumer.and_then(|name| facts.consumer(table, name));
        let held = holder.map(|holder| facts.held_rows(table, holder.number, span));
        let rows = all.into_iter().flatten().chain(held.into_iter().flatten());
        rows.map(move |Row { position, status, .. }| PendingEntry {
            id: *position,
            consumer: match status.phase {
                Phase::Leased(_) => facts.consumer_name(status.consumer),
                _ => None,
            },
            delivered_ms: status.delivered_ms,
            attempts: status.attempts,
        })
    }
}
