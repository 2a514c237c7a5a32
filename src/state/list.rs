//! Lists: a sequence that grows and shrinks at both ends.

use super::{
    Effect, Need, Txn,
    effect::{Address, Holder, SequenceId::Messages},
    fact::{Fact, Key, Kind, List, Number, Shape},
    transact::Mode,
};
use crate::{
    model::{Budget, Content, End, Location, Position, Quoted, Reason, Result, Right, Span},
    storage::Reserve,
};

/// Where a list begins, with room either way for longer than anyone can push.
pub(super) const ORIGIN: Position = Position::new(1, 1 << 27);

impl Txn<'_> {
    /// Adds `messages`, one after another, at `end` or the list's in end. Returns the new length.
    pub fn push(&mut self, key: &[u8], end: Option<End>, messages: &[impl Content]) -> Result<u64> {
        let found = self.key_number(key, Right::Produce, Kind::List)?;
        let bytes = self.limits().check_messages(messages)?;
        let length = self.check_room(key, found, messages.len() as u64)?;
        self.claim(Reserve::Producer, messages.len(), bytes)?;
        if self.is_rehearsal() || messages.is_empty() {
            return Ok(length);
        }
        let has_fields = messages.iter().any(|message| message.fields().next().is_some());
        let list = self.open_list(key, found, end, has_fields);
        let end = end.unwrap_or_else(|| self.in_end(list));
        let first = self.beyond(list, end);
        self.put_run(list, first, end == End::Left, messages);
        Ok(length)
    }

    /// The length that the list would have with `count` more, if its policy allows that.
    pub(super) fn check_room(
        &mut self,
        key: &[u8],
        list: Option<Number>,
        count: u64,
    ) -> Result<u64> {
        let added = self.mode.tally(key, Kind::List).map_or(count, |tally| {
            tally.pushed += count;
            tally.pushed
        });
        let length = list.map_or(0, |list| self.sequences().len(Messages(list))) + added;
        let max = self.facts().policy(key, &None).map_or(0, |policy| policy.max_length);
        if max == 0 || length <= max || matches!(self.mode, Mode::Performance) {
            return Ok(length);
        }
        let key_text = Quoted(key);
        if added > max {
            let what = format!(
                "the list {key_text} never holds more than {max} messages; push fewer at once"
            );
            return Err(Reason::LimitExceeded.because(what));
        }
        self.want(key, Need::Room, None);
        Err(Reason::ListFull.because(format!(
            "the list {key_text} is full at {max} messages; retry, or push with a wait"
        )))
    }

    /// Creates the list unless it was `found`, and notes that it may hold fields.
    pub(super) fn open_list(
        &mut self,
        name: &[u8],
        found: Option<Number>,
        end: Option<End>,
        has_fields: bool,
    ) -> Number {
        let Some(number) = found else {
            let in_end =
                end.or_else(|| self.facts().policy(name, &None)?.in_end).unwrap_or(End::Left);
            return self.create_key(name, Shape::List(List { in_end, has_fields }));
        };
        if has_fields && let (key, list @ List { has_fields: false, .. }) = self.list(number) {
            let shape = Shape::List(List { has_fields, ..list });
            self.emit(Effect::Put(Fact::Key(Key { shape, ..key.clone() })));
        }
        number
    }

    pub(super) fn list(&self, number: Number) -> (&Key, List) {
        match self.facts().key_of(number) {
            Some(key @ Key { shape: Shape::List(list), .. }) => (key, *list),
            other => unreachable!("{other:?} is not a list"),
        }
    }

    pub(super) fn in_end(&self, number: Number) -> End {
        let (key, list) = self.list(number);
        self.facts()
            .policy(&key.name, &None)
            .and_then(|policy| policy.in_end)
            .unwrap_or(list.in_end)
    }

    /// The free position next to `end`.
    pub(super) fn beyond(&mut self, list: Number, end: End) -> Position {
        let step = if end == End::Left { -1 } else { 1 };
        self.sequences().end(Messages(list), end).and_then(|last| last.step(step)).unwrap_or(ORIGIN)
    }

    /// Gives the payload at `from` a second address at `at`.
    pub(super) fn share_into_list(&mut self, from: Address, list: Number, at: Position) {
        self.emit(Effect::Move { from, to: Holder::Entry(Messages(list), at, None), keep: true });
    }

    /// Removes messages from the first of `keys` that has any, at `end` or its out end.
    /// Returns which key that was.
    pub fn pop(
        &mut self,
        keys: &[impl AsRef<[u8]>],
        end: Option<End>,
        mut budget: Budget,
    ) -> Result<Option<(usize, Vec<Location>)>> {
        keys.iter().try_for_each(|key| self.rights.check(Right::Consume, key.as_ref()))?;
        for (which, key) in keys.iter().enumerate() {
            let Some(list) = self.awaited_key(key.as_ref(), Kind::List)? else { continue };
            let end = end.unwrap_or_else(|| self.in_end(list).other());
            let (taken, _) = self.entries(list, Position::ALL, end, &mut budget);
            let Some(last) = taken.last() else { continue };
            self.claim(Reserve::Consumer, 0, 0)?;
            self.cut_list(list, from_end(end, last.position));
            self.state.traffic.delivered += taken.len() as u64;
            return Ok(Some((which, taken.iter().map(|entry| entry.payload).collect())));
        }
        keys.iter().for_each(|key| self.want(key.as_ref(), Need::Element, None));
        Ok(None)
    }

    /// Removes the messages in `span`, with the rows of any that had returned, and the key if
    /// nothing is left of it.
    pub(super) fn cut_list(&mut self, list: Number, span: Span) {
        let returned: Vec<_> =
            self.facts().ready_rows(list, span.clone()).map(|row| row.position).collect();
        returned.into_iter().for_each(|position| self.delete_row(list, position));
        self.delete_span(Messages(list), span);
        self.delete_key_if_empty(list);
    }

    /// Whether `key` is a list with messages ready, so that no pop is waiting on it.
    pub fn has_backlog(&mut self, key: &[u8]) -> bool {
        let list = self.key_number(key, Right::Produce, Kind::List).ok().flatten();
        list.is_some_and(|list| self.sequences().len(Messages(list)) > 0)
    }

    pub fn list_len(&mut self, key: &[u8]) -> Result<u64> {
        let list = self.key_number(key, Right::Read, Kind::List)?;
        Ok(list.map_or(0, |list| self.sequences().len(Messages(list))))
    }

    /// Reads messages, beginning `offset` from the end `from` or from the out end.
    pub fn list_range(
        &mut self,
        key: &[u8],
        from: Option<End>,
        offset: u64,
        mut budget: Budget,
    ) -> Result<Vec<Location>> {
        let Some(list) = self.key_number(key, Right::Read, Kind::List)? else {
            return Ok(Vec::new());
        };
        let from = from.unwrap_or_else(|| self.in_end(list).other());
        let first = self.sequences().nth(Messages(list), from, offset);
        let span = first.map_or(Position::NONE, |first| from_end(from.other(), first));
        let (entries, _) = self.entries(list, span, from, &mut budget);
        Ok(entries.iter().map(|entry| entry.payload).collect())
    }
}

/// The positions from `end` through `through`.
pub(super) fn from_end(end: End, through: Position) -> Span {
    match end {
        End::Left => Position::MIN..=through,
        End::Right => through..=Position::MAX,
    }
}
