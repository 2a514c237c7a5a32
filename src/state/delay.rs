//! Delayed sets: sorted sets whose scores are due times in Unix milliseconds.

use std::ops::Range;

use foldhash::HashSet;

use super::{
    Effect, MessageId, MessageState, Need, Receipt, Txn,
    effect::{Holder, Patch},
    fact::{Fact, FactId, Kind, Member, Number, Shape},
};
use crate::{
    model::{
        Budget, Content, Limits, Location, MAX_TIME_MS, Name, Position, Quoted, Reason, Result,
        Right,
    },
    storage::Reserve,
};

#[derive(Clone, Copy, Debug)]
pub enum Due {
    AfterMs(u64),
    AtMs(u64),
}

pub struct Schedule<'a, M> {
    /// Generated if absent.
    pub id: Option<&'a str>,
    pub due: Due,
    /// If absent, `id` must be scheduled already, and keeps its message.
    pub message: Option<&'a M>,
}

/// A message of a delayed set.
#[derive(Clone, Debug, PartialEq)]
pub struct Delayed {
    pub member: Name,
    /// Minus infinity for a message that has returned.
    pub score: f64,
    /// If absent, the member is its own body.
    pub payload: Option<Location>,
}

impl Delayed {
    pub fn id(&self) -> String {
        super::store::id_of(&self.member).into_owned()
    }

    /// What it takes of a reply.
    pub(super) fn reply_bytes(member: &Member, payload: Option<Location>) -> usize {
        member.name.len() + payload.map_or(member.name.len(), |payload| payload.len as usize)
    }
}

impl Txn<'_> {
    /// Schedules or reschedules `items`, and returns their ids.
    pub fn schedule<M: Content>(
        &mut self,
        key: &[u8],
        items: &[Schedule<M>],
        keep_existing: bool,
    ) -> Result<Vec<String>> {
        let found = self.key_number(key, Right::Produce, Kind::SortedSet)?;
        self.mode.tally(key, Kind::SortedSet);
        let mut bytes =
            self.limits().check_messages(items.iter().filter_map(|item| item.message))?;
        for item in items {
            let id = item.id.unwrap_or_default();
            Limits::check_name("id", id.as_bytes())?;
            bytes += id.len();
            if self.due_ms(item.due) > MAX_TIME_MS {
                return Err(Reason::InvalidArgument
                    .because("a message would be due after the year 9999; give an earlier time"));
            }
        }
        self.check_rescheduled(key, found, items)?;
        self.claim(Reserve::Producer, items.len(), bytes)?;
        if self.is_rehearsal() || items.is_empty() {
            return Ok(Vec::new());
        }

        let set = found.unwrap_or_else(|| self.create_key(key, Shape::SortedSet));
        self.state.traffic.produced += items.len() as u64;
        let mut numbers = 0..0;
        let mut ids = Vec::with_capacity(items.len());
        for (done, item) in items.iter().enumerate() {
            let id = item.id.map_or_else(
                || self.generate_id(set, &mut numbers, items.len() - done),
                str::to_owned,
            );
            let name = Name::new(self.facts().member_named(set, &id));
            let exists = item.id.is_some() && self.facts().member(set, &name).is_some();
            let score = self.due_ms(item.due) as f64;
            let member = |name| Holder::Fact(Fact::Member(Member { key: set, name, score }));
            match item.message {
                _ if exists && keep_existing => {}
                None => self.emit(Effect::Patch(Patch::Score(set, name, score))),
                Some(message) => drop(self.put_with_payload(member(name), message)),
            }
            ids.push(id);
        }
        Ok(ids)
    }

    /// An item with no message only moves one. If that was delivered or cancelled meanwhile, an
    /// empty message must not take its place.
    fn check_rescheduled<M>(
        &mut self,
        key: &[u8],
        set: Option<Number>,
        items: &[Schedule<M>],
    ) -> Result<()> {
        let last_bare = items.iter().rposition(|item| item.message.is_none());
        let mut given = HashSet::default();
        for item in &items[..last_bare.map_or(0, |last| last + 1)] {
            if item.message.is_some() {
                given.extend(item.id);
                continue;
            }
            let Some(id) = item.id else {
                return Err(Reason::InvalidArgument
                    .because("an item has no message; give one, or the id of one to reschedule"));
            };
            let is_stored = || set.and_then(|set| self.member_with_id(set, id)).is_some();
            if !given.contains(id) && !self.mode.rehearsed_id(key, id).unwrap_or_else(is_stored) {
                return Err(Reason::NotScheduled.because(format!(
                    "the id {} is not scheduled, so it has no message to keep; give it one",
                    Quoted(id.as_bytes())
                )));
            }
        }
        self.mode.tally_ids(key, items.iter().filter_map(|item| item.id), true);
        Ok(())
    }

    fn member_with_id(&self, set: Number, id: &str) -> Option<&Member> {
        self.facts().member(set, self.facts().member_named(set, id))
    }

    /// The clock is read in whole milliseconds, so a delay gets one more: it must never be short.
    pub(super) fn due_ms(&self, due: Due) -> u64 {
        match due {
            Due::AfterMs(delay_ms) => self.now_ms + delay_ms + u64::from(delay_ms > 0),
            Due::AtMs(at_ms) => at_ms,
        }
    }

    /// An id that sorts after every one generated before, and that no user has taken.
    fn generate_id(&mut self, set: Number, numbers: &mut Range<Number>, at_most: usize) -> String {
        loop {
            let Some(number) = numbers.next() else {
                let first = self.draw(at_most);
                *numbers = first..first + at_most as u64;
                continue;
            };
            let id = format!("{number:016x}");
            if self.facts().member(set, id.as_bytes()).is_none() {
                return id;
            }
        }
    }

    /// Removes each of `ids` in every state, and says which it found: an index into `ids` each.
    pub fn cancel(
        &mut self,
        key: &[u8],
        ids: &[impl AsRef<str>],
    ) -> Result<Vec<(usize, MessageState)>> {
        let found = self.key_number(key, Right::Produce, Kind::SortedSet)?;
        self.claim(Reserve::Consumer, ids.len(), ids.iter().map(|id| id.as_ref().len()).sum())?;
        if found.is_some() {
            self.mode.tally(key, Kind::SortedSet);
        }
        self.mode.tally_ids(key, ids.iter().map(AsRef::as_ref), false);
        let mut cancelled = Vec::new();
        let Some(set) = found else { return Ok(cancelled) };
        if self.is_rehearsal() {
            for id in ids.iter().map(AsRef::as_ref) {
                let rows = self.rows_with_id(set, MessageId::span_of_member(id), id);
                rows.iter().for_each(|row| self.mode.use_up(Receipt::of(row)));
            }
            return Ok(cancelled);
        }
        for (which, id) in ids.iter().map(AsRef::as_ref).enumerate() {
            if let Some(member) = self.member_with_id(set, id) {
                self.emit(Effect::Delete(FactId::Member(set, member.name.clone())));
                cancelled.push((which, MessageState::Scheduled));
            }
            let span = MessageId::span_of_member(id);
            for row in self.rows_with_id(set, span.clone(), id) {
                cancelled.push((which, row.status.phase.into()));
                self.delete_row(set, row.position);
            }
            for letter in self.letters_with_id(set, span, id) {
                cancelled.push((which, MessageState::Dead));
                self.delete_span(super::effect::SequenceId::Dead(set), letter.position.only());
            }
        }
        self.delete_key_if_empty(set);
        Ok(cancelled)
    }

    /// Reads undelivered messages with scores from `from` through `to`, resuming `after` a score
    /// and an id. Also says whether more follow.
    pub fn delayed_range(
        &mut self,
        key: &[u8],
        (from, to): (f64, f64),
        after: Option<(f64, &str)>,
        mut budget: Budget,
    ) -> Result<(Vec<Delayed>, bool)> {
        let Some(number) = self.key_number(key, Right::Read, Kind::SortedSet)? else {
            return Ok(Default::default());
        };
        let Some(set) = self.facts().set(number) else { return Ok(Default::default()) };
        let resume = after.map_or(0, |(score, id)| {
            set.rank_of(score, &[self.facts().member_named(number, id), &[0]].concat())
        });
        let ranks = set.rank_of_score(from, false).max(resume)..set.rank_of_score(to, true);
        let page = self.delayed(number, ranks.clone(), &mut budget);
        let more = page.len() < ranks.len();
        Ok((page, more))
    }

    /// The members of these ranks, for as long as `budget` lasts.
    pub(super) fn delayed(
        &self,
        set: Number,
        ranks: Range<usize>,
        budget: &mut Budget,
    ) -> Vec<Delayed> {
        self.facts()
            .prefetch_members(set, ranks.start..ranks.start + ranks.len().min(budget.messages));
        self.facts()
            .members(set, ranks)
            .take_while(|(member, payload)| budget.admit(Delayed::reply_bytes(member, *payload)))
            .map(|(member, payload)| Delayed {
                member: member.name.clone(),
                score: member.score,
                payload,
            })
            .collect()
    }

    /// How many undelivered messages are due.
    pub(super) fn due_count(&self, set: Number) -> usize {
        self.facts().set(set).map_or(0, |set| set.rank_of_score(self.now_ms as f64, true))
    }

    /// When the first message that is not yet due will be.
    pub(super) fn next_due_ms(&self, set: Number) -> Option<u64> {
        let due = self.due_count(set);
        let (next, _) = self.facts().members(set, due..due + 1).next()?;
        next.score.is_finite().then(|| next.score.ceil() as u64)
    }

    /// Removes messages that have returned, and then those that are due.
    pub fn pop_due(&mut self, key: &[u8], mut budget: Budget) -> Result<Vec<Delayed>> {
        let Some(set) = self.key_number(key, Right::Consume, Kind::SortedSet)? else {
            self.want(key, Need::Due, None);
            return Ok(Vec::new());
        };
        let returned: Vec<_> = self
            .facts()
            .ready_rows(set, Position::ALL)
            .take_while(|row| budget.admit(row.reply_bytes()))
            .cloned()
            .collect();
        let due = self.delayed(set, 0..self.due_count(set), &mut budget);
        if returned.is_empty() && due.is_empty() {
            self.want(key, Need::Due, self.next_due_ms(set));
            return Ok(due);
        }
        self.claim(
            Reserve::Consumer,
            returned.len() + due.len(),
            due.iter().map(|item| item.member.len()).sum(),
        )?;

        let mut popped = Vec::with_capacity(returned.len() + due.len());
        for row in returned {
            let payload = self.facts().row_payload(&row);
            self.delete_row(set, row.position);
            popped.push(Delayed {
                member: row.member.unwrap_or_default(),
                score: f64::NEG_INFINITY,
                payload,
            });
        }
        for item in due {
            self.emit(Effect::Delete(FactId::Member(set, item.member.clone())));
            popped.push(item);
        }
        self.delete_key_if_empty(set);
        self.state.traffic.delivered += popped.len() as u64;
        Ok(popped)
    }
}
