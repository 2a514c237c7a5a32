//! Sessions: what an open `Consume` stream adds to receiving. They end with the process.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{Origin, Receipt, Receiver};
use crate::{
    model::{Budget, Limits, Name, Position, Reason, Result, Right, Source},
    state::{
        Number, Topic, Txn,
        fact::{Phase, Row},
    },
    storage::Reserve,
};

/// How much a consumer may hold. The last message to fit may reach past `bytes`.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub messages: usize,
    pub bytes: u64,
}

struct Session {
    sources: Vec<Source>,
    consumer: Name,
    window: Window,
    /// How many of the overruns are this session's, and their size.
    overrun: (usize, u64),
    deleted: bool,
}

#[derive(Default)]
pub(in crate::state) struct Sessions {
    open: HashMap<Number, Session>,
    by_consumer: BTreeSet<(Name, Number)>,
    /// Deliveries that outran `max_lease`, with their sessions and sizes. Others may now have those
    /// messages, but they fill the window of a consumer that is stuck until it answers for them.
    overruns: HashMap<Receipt, (Number, u32)>,
}

impl Sessions {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn is_open(&self, session: Number) -> bool {
        self.open.contains_key(&session)
    }
}

impl Txn<'_> {
    /// Returns the number to put in `receiver`. [`Txn::close_session`] must follow.
    pub fn open_session(&mut self, receiver: &Receiver, window: Window) -> Result<Number> {
        Limits::check_name("consumer", &receiver.consumer)?;
        receiver
            .sources
            .iter()
            .try_for_each(|source| self.origin(source, Right::Consume).map(drop))?;
        self.claim(Reserve::Consumer, 0, 0)?;
        let number = self.draw(1);
        let (sources, consumer) = (receiver.sources.clone(), receiver.consumer.clone());
        let sessions = &mut self.state.sessions;
        sessions.by_consumer.insert((consumer.clone(), number));
        let session = Session { sources, consumer, window, overrun: (0, 0), deleted: false };
        sessions.open.insert(number, session);
        Ok(number)
    }

    /// Makes the next receive of each of the consumer's sessions on `source` fail.
    pub(super) fn end_sessions(&mut self, source: &Source, consumer: &[u8]) {
        let named = (Name::new(consumer), 0)..=(Name::new(consumer), Number::MAX);
        let numbers = self.state.sessions.by_consumer.range(named).map(|(_, number)| *number);
        for number in numbers.collect::<Vec<_>>() {
            let session = self.state.sessions.open.get_mut(&number).expect("it is open");
            if session.sources.contains(source) {
                session.deleted = true;
                self.touch(Topic::Session(number));
            }
        }
    }

    /// Stops keeping the session's leases alive. Each lasts its full length from now.
    pub fn close_session(&mut self, number: Number) {
        let Some(session) = self.state.sessions.open.get(&number) else { return };
        let consumer = session.consumer.clone();
        for source in session.sources.clone() {
            let Ok(Some(origin)) = self.origin(&source, Right::Consume) else { continue };
            let rows = self.rows_held_by(&origin, &consumer);
            if self.claim(Reserve::Consumer, rows.len(), 0).is_err() {
                break;
            }
            for row in rows {
                if let Phase::Leased(Some(mut lease)) = row.status.phase
                    && lease.session == number
                {
                    lease.until_ms = self.lease_end_ms(&origin, &row, lease);
                    self.renew(&origin, &row, lease);
                }
            }
        }
        let sessions = &mut self.state.sessions;
        sessions.by_consumer.remove(&(consumer, number));
        if sessions.open.remove(&number).is_some_and(|session| session.overrun.0 > 0) {
            sessions.overruns.retain(|_, (session, _)| *session != number);
        }
    }

    pub(in crate::state) fn rows_held_by(&self, origin: &Origin, consumer: &[u8]) -> Vec<Row> {
        let Some(consumer) = self.facts().consumer(origin.table, consumer) else {
            return Vec::new();
        };
        self.facts().held_rows(origin.table, consumer.number, Position::ALL).cloned().collect()
    }

    /// What is left of `budget` within the receiver's window, or `None` if that is full.
    pub(super) fn within_window(
        &self,
        receiver: &Receiver,
        origins: &[Option<Origin>],
        budget: Budget,
    ) -> Result<Option<Budget>> {
        let Some(session) =
            receiver.session.and_then(|number| self.state.sessions.open.get(&number))
        else {
            return Ok(Some(budget));
        };
        if session.deleted {
            return Err(Reason::ConsumerDeleted
                .because("this consumer was deleted; open a new stream to go on"));
        }
        let (mut messages, mut bytes) = session.overrun;
        for origin in origins.iter().flatten() {
            if let Some(consumer) = self.facts().consumer(origin.table, &receiver.consumer) {
                let held = self.facts().table(origin.table).held(consumer.number);
                (messages, bytes) = (messages + held.positions.len(), bytes + held.bytes);
            }
        }
        let window = session.window;
        let has_room = messages < window.messages && bytes < window.bytes;
        Ok(has_room.then(|| budget.at_most(window.messages - messages, window.bytes - bytes)))
    }

    /// A session whose window is full waits for its consumer to let go of something.
    pub(super) fn want_window(&mut self, receiver: &Receiver, origins: &[Option<Origin>]) {
        for origin in origins.iter().flatten() {
            if let Some(consumer) = self.facts().consumer(origin.table, &receiver.consumer) {
                self.want_news_of(Topic::Consumer(consumer.number));
            }
        }
        self.want_session(receiver);
    }

    pub(super) fn want_session(&mut self, receiver: &Receiver) {
        if let Some(session) = receiver.session {
            self.want_news_of(Topic::Session(session));
        }
    }

    /// Wakes the sessions of the consumer that holds `row`, which is about to change.
    pub(super) fn open_window(&mut self, row: &Row) {
        if !self.state.sessions.is_empty() {
            self.touch(Topic::Consumer(row.status.consumer));
        }
    }

    pub(super) fn note_overrun(&mut self, number: Number, row: &Row) {
        let sessions = &mut self.state.sessions;
        let Some(session) = sessions.open.get_mut(&number) else { return };
        if sessions.overruns.insert(Receipt::of(row), (number, row.size)).is_none() {
            session.overrun = (session.overrun.0 + 1, session.overrun.1 + u64::from(row.size));
        }
    }

    pub(super) fn forget_overrun(&mut self, receipt: &Receipt) {
        let sessions = &mut self.state.sessions;
        if !sessions.overruns.is_empty()
            && let Some((number, size)) = sessions.overruns.remove(receipt)
            && let Some(session) = sessions.open.get_mut(&number)
        {
            session.overrun = (session.overrun.0 - 1, session.overrun.1 - u64::from(size));
            self.touch(Topic::Session(number));
        }
    }
}
