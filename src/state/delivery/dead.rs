//! Dead letters: listing, redriving and purging them.

use std::sync::Arc;

use super::{MessageId, Origin};
use crate::{
    model::{Budget, End, Location, Name, Position, Result, Right, Source, Span},
    state::{
        Effect, Entry, Kind, Number, Txn,
        effect::{Address, Holder, SequenceId::Dead},
        fact::{Fact, Note, Phase, Row, Shape, Status},
        store::id_of,
    },
    storage::Reserve,
};

/// The most letters redriven in one transaction, so that others are not kept waiting.
const REDRIVE_SLICE: usize = if cfg!(test) { 4 } else { 2_000 };
pub const DAMAGED: &str = "the stored message failed its checksum";

#[derive(Clone, Debug)]
pub struct DeadLetter {
    pub position: Position,
    pub id: MessageId,
    pub note: Arc<Note>,
    pub payload: Location,
}

/// Which dead letters.
#[derive(Clone, Debug)]
pub enum Selection<'a> {
    Ids(&'a [String]),
    Span(Span),
}

fn note(letter: &Entry) -> &Arc<Note> {
    letter.note.as_ref().expect("a dead letter has a note")
}

impl Txn<'_> {
    /// The letters in `span`, but of a sorted set's only those of the member `id`.
    pub(in crate::state) fn letters_with_id(
        &mut self,
        table: Number,
        span: Span,
        id: &str,
    ) -> Vec<Entry> {
        let mut letters = self.sequences().take_while(Dead(table), span, End::Left, |_| true);
        letters
            .retain(|letter| note(letter).member.as_ref().is_none_or(|member| id_of(member) == id));
        letters
    }

    /// The letters of `ids`, once each, last first.
    fn named_letters(&mut self, origin: &Origin, ids: &[String]) -> Result<Vec<Entry>> {
        let mut letters = Vec::new();
        for id in ids {
            letters.extend(self.letters_with_id(
                origin.table,
                MessageId::span(origin.kind, id)?,
                id,
            ));
        }
        letters.sort_unstable_by_key(|letter| std::cmp::Reverse(letter.position));
        letters.dedup_by_key(|letter| letter.position);
        Ok(letters)
    }

    /// Reads the letters in `span`. Also says whether more follow.
    pub fn list_dead(
        &mut self,
        source: &Source,
        span: Span,
        mut budget: Budget,
    ) -> Result<(Vec<DeadLetter>, bool)> {
        let Some(origin) = self.origin(source, Right::Read)? else { return Ok(Default::default()) };
        let mut more = false;
        let letters = self.sequences().take_while(Dead(origin.table), span, End::Left, |letter| {
            let Note { member, reason, .. } = &**note(letter);
            more = !budget.admit(
                letter.payload.len as usize
                    + reason.len()
                    + member.as_deref().map_or(0, <[u8]>::len),
            );
            !more
        });
        let letters = letters.iter().map(|letter| DeadLetter {
            position: letter.position,
            id: MessageId::new(origin.kind, letter.position, note(letter).member.as_ref()),
            note: note(letter).clone(),
            payload: letter.payload,
        });
        Ok((letters.collect(), more))
    }

    /// Makes letters ready again, at attempt 1, and returns how many. Damaged ones stay. Of a span
    /// only a slice is done, and what is left of it is returned to be passed again.
    pub fn redrive(
        &mut self,
        source: &Source,
        selection: Selection,
    ) -> Result<(u64, Option<Span>)> {
        let Some(origin) = self.origin(source, Right::Admin)? else { return Ok((0, None)) };
        let (mut letters, rest) = match selection {
            Selection::Ids(ids) => (self.named_letters(&origin, ids)?, None),
            Selection::Span(span) => {
                let mut budget = Budget::count(REDRIVE_SLICE);
                let letters = self.sequences().take_while(
                    Dead(origin.table),
                    span.clone(),
                    End::Right,
                    |_| budget.admit(0),
                );
                let below = letters.get(REDRIVE_SLICE - 1).and_then(|last| last.position.step(-1));
                (letters, below.map(|below| *span.start()..=below))
            }
        };
        letters.retain(|letter| !note(letter).damaged);
        self.claim(Reserve::Consumer, 2 * letters.len(), 0)?;
        for letter in &letters {
            let position = letter.position;
            // After a seek, the entry may be under way again. The letter takes its place.
            self.delete_row(origin.table, position);
            let phase = Phase::Waiting { until_ms: self.now_ms };
            let status =
                Status { phase, attempts: 0, consumer: 0, delivered_ms: self.now_ms, token: 0 };
            let row = Row {
                table: origin.table,
                position,
                member: note(letter).member.clone(),
                size: letter.payload.len,
                status,
            };
            let from = Address::Entry(Dead(origin.table), position);
            self.emit(Effect::Move { from, to: Holder::Fact(Fact::Row(row.clone())), keep: false });
            self.make_ready(&origin, &row, status);
        }
        Ok((letters.len() as u64, rest))
    }

    /// Removes letters, and returns how many.
    pub fn purge_dead(&mut self, source: &Source, selection: Selection) -> Result<u64> {
        let Some(origin) = self.origin(source, Right::Admin)? else { return Ok(0) };
        let spans = match selection {
            Selection::Ids(ids) => self
                .named_letters(&origin, ids)?
                .iter()
                .map(|letter| letter.position.only())
                .collect(),
            Selection::Span(span) => vec![span],
        };
        self.claim(Reserve::Consumer, spans.len(), 0)?;
        let before = self.sequences().len(Dead(origin.table));
        spans.into_iter().for_each(|span| self.delete_span(Dead(origin.table), span));
        let purged = before - self.sequences().len(Dead(origin.table));
        self.delete_key_if_empty(origin.table);
        Ok(purged)
    }

    /// Keeps a message that was popped from the list `key`, or as `member` from the sorted set
    /// `key`, and then found damaged.
    pub fn bury_popped(
        &mut self,
        key: &[u8],
        member: Option<Name>,
        bytes: &[u8],
        checksum: u32,
    ) -> Result<()> {
        let kind = if member.is_some() { Kind::SortedSet } else { Kind::List };
        let found = self.key_number(key, Right::Consume, kind)?;
        self.claim(Reserve::Consumer, 1, bytes.len())?;
        let (table, hash) = match &member {
            None => (self.open_list(key, found, None, false), 0),
            Some(member) => (
                found.unwrap_or_else(|| self.create_key(key, Shape::SortedSet)),
                MessageId::span_of_member(&id_of(member)).start().ms,
            ),
        };
        let position = Position::new(hash, self.draw(1));
        let note = Note {
            member,
            attempts: 1,
            reason: DAMAGED.into(),
            died_ms: self.now_ms,
            damaged: true,
        };
        let payload =
            self.journal.frame().add_payload(Some(checksum), |out| out.extend_from_slice(bytes));
        self.record(
            Effect::PutWithPayload(Holder::Entry(Dead(table), position, Some(note))),
            &[payload],
        );
        Ok(())
    }
}
