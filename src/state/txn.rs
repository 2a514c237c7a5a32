//! A transaction's means: checking access, claiming space, emitting effects, and asking to wait.

use std::sync::Arc;

use super::{
    Effect, State,
    delivery::Origin,
    effect::{Holder, SequenceId},
    fact::{Fact, Key, Kind, Number, Shape},
    store::{Facts, Sequences},
    transact::Mode,
};
use crate::{
    model::{
        Content, Limits, Location, Name, Position, Quoted, Reason, Result, Right, Rights, Span,
    },
    storage::{Journal, Reserve},
};

/// More than the effects that go with one message take in the log, names aside.
const EFFECT_BYTES: usize = 96;

/// Something whose change may let a waiter go on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    /// A key and its messages, but not what its groups do with them.
    Key(Name),
    /// A group's cursor and rows.
    Group(Number),
    /// What a consumer holds.
    Consumer(Number),
    /// What a session overran, and whether its consumer was deleted.
    Session(Number),
}

/// What a waiter lacks. When one still lacks it, so does every later waiter with the same need,
/// unless that need is `Own`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Something that only this waiter can judge, such as an entry past its cursor.
    Own,
    Element,
    Room,
    Member,
    Due,
    /// An entry for a Redis client of the group of this name.
    Unread(Name),
    /// From the key, or from its group of this name.
    Delivery(Option<Name>),
}

/// Why an operation came back empty-handed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    pub topic: Topic,
    pub need: Need,
    /// When time alone will meet the need.
    pub at_ms: Option<u64>,
}

/// Access to the state at one instant. An operation that fails has changed nothing.
pub struct Txn<'a> {
    pub(super) state: &'a mut State,
    pub(super) journal: &'a mut dyn Journal,
    pub(super) now_ms: u64,
    pub(super) mode: Mode,
    /// Whose transaction this is.
    pub rights: Arc<Rights>,
    /// Set by whoever can wait: an operation with nothing to give then says here what it wants.
    pub wants: Option<Vec<Want>>,
    /// Whether this is a waiter being run again.
    pub woken: bool,
    touched: Vec<Topic>,
    /// Spares a run of effects on one key from looking its name up for each.
    last_touched: Number,
    /// The touched streams that have a retention.
    pub(super) retained: Vec<Number>,
}

impl<'a> Txn<'a> {
    pub fn new(
        state: &'a mut State,
        journal: &'a mut dyn Journal,
        rights: Arc<Rights>,
        now_ms: u64,
    ) -> Self {
        // A clock that is set back to before the start must not lengthen every later lease.
        state.started_ms = state.started_ms.min(now_ms);
        Self {
            state,
            journal,
            now_ms,
            mode: Mode::Plain,
            rights,
            wants: None,
            woken: false,
            touched: Vec::new(),
            last_touched: 0,
            retained: Vec::new(),
        }
    }

    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    pub fn limits(&self) -> &Limits {
        &self.state.limits
    }

    /// The frame that must be durable before anything seen so far may leave the process.
    pub fn observed(&self) -> u64 {
        self.journal.observed()
    }

    /// Ends this transaction and begins another. Adds what it changed to `touched`.
    pub fn commit(&mut self, touched: &mut Vec<Topic>) {
        self.apply_retentions();
        self.journal.end_transaction(self.now_ms);
        self.last_touched = 0;
        self.state.watches.note_changes(&self.touched);
        touched.append(&mut self.touched);
    }

    pub(super) fn facts(&self) -> &Facts {
        &self.state.store.facts
    }

    pub(super) fn sequences(&mut self) -> &mut Sequences {
        &mut self.state.store.sequences
    }

    /// The key `name` if it exists, once the caller is known to have `right` and it is a `kind`.
    pub(super) fn key(&self, name: &[u8], right: Right, kind: Kind) -> Result<Option<&Key>> {
        self.rights.check(right, name)?;
        Limits::check_name("key", name)?;
        let key = self.facts().key(name);
        match key.map(Key::kind).or_else(|| self.mode.rehearsed_kind(name)) {
            Some(is) if is != kind => Err(wrong_type(name, is, kind)),
            _ => Ok(key),
        }
    }

    pub(super) fn key_number(
        &self,
        name: &[u8],
        right: Right,
        kind: Kind,
    ) -> Result<Option<Number>> {
        Ok(self.key(name, right, kind)?.map(|key| key.number))
    }

    /// Like `key_number`, for a call that blocks on the key. As in Redis, one that is already
    /// waiting goes on waiting if the key appears with another type.
    pub(super) fn awaited_key(&self, name: &[u8], kind: Kind) -> Result<Option<Number>> {
        match self.key_number(name, Right::Consume, kind) {
            Err(error) if self.woken && error.reason == Reason::WrongType => Ok(None),
            other => other,
        }
    }

    pub(super) fn create_key(&mut self, name: &[u8], shape: Shape) -> Number {
        let (number, name) = (self.draw(1), Name::new(name));
        self.touch(Topic::Key(name.clone()));
        self.emit(Effect::Put(Fact::Key(Key { number, name, shape })));
        number
    }

    /// The first of `count` numbers that are never given out again.
    pub(super) fn draw(&mut self, count: usize) -> Number {
        let last = self.facts().counter();
        self.emit(Effect::Put(Fact::Counter(last + count as u64)));
        last + 1
    }

    /// Claims room in the log for effects on `messages` messages, and for `bytes` of payloads
    /// and names. It is an operation's last check.
    pub(super) fn claim(&mut self, reserve: Reserve, messages: usize, bytes: usize) -> Result<()> {
        let bytes = bytes + messages * EFFECT_BYTES + 2048;
        match self.mode.cumulative_claim(bytes) {
            Some(bytes) => self.journal.claim(reserve, bytes, self.now_ms),
            None => Ok(()),
        }
    }

    pub(super) fn want(&mut self, key: &[u8], need: Need, at_ms: Option<u64>) {
        if let Some(wants) = &mut self.wants {
            wants.push(Want { topic: Topic::Key(Name::new(key)), need, at_ms });
        }
    }

    /// Like `want`, for what can come to a source that may be a group.
    pub(super) fn want_from(&mut self, origin: &Origin, need: Need, at_ms: Option<u64>) {
        if let Some(wants) = self.wants.as_mut().filter(|_| origin.kind == Kind::Stream) {
            wants.push(Want { topic: Topic::Group(origin.table), need: need.clone(), at_ms: None });
        }
        self.want(&origin.source.key, need, at_ms);
    }

    /// Asks to be run again whenever `topic` changes.
    pub(super) fn want_news_of(&mut self, topic: Topic) {
        if let Some(wants) = &mut self.wants {
            wants.push(Want { topic, need: Need::Own, at_ms: None });
        }
    }

    pub(super) fn touch(&mut self, topic: Topic) {
        // A run of settled rows alternates between their key and their consumer.
        if !self.touched.iter().rev().take(2).any(|recent| *recent == topic) {
            self.touched.push(topic);
        }
    }

    pub(super) fn emit(&mut self, effect: Effect) {
        self.emit_with(effect, &[]);
    }

    fn emit_with(&mut self, effect: Effect, payloads: &[Location]) {
        if let Some(owner) = effect.owner().filter(|owner| *owner != self.last_touched)
            && let Some(key) = self.state.store.facts.key_of(owner)
        {
            if matches!(&key.shape, Shape::Stream(stream) if stream.retention.is_some()) {
                self.retained.push(key.number);
            }
            self.last_touched = owner;
            let is_group = owner != key.number;
            self.touch(if is_group { Topic::Group(owner) } else { Topic::Key(key.name.clone()) });
        }
        self.record(effect, payloads);
    }

    /// Logs and applies an effect, telling no waiter.
    pub(super) fn record(&mut self, effect: Effect, payloads: &[Location]) {
        debug_assert!(!self.mode.is_rehearsal(), "a rehearsal emitted {effect:?}");
        let frame = self.journal.frame();
        effect.encode(&mut frame.effects);
        self.state.store.apply(effect, payloads, frame.segment());
    }

    fn add_payload(&mut self, message: &impl Content) -> Location {
        self.journal.frame().add_payload(None, |out| message.encode_payload(out))
    }

    pub(super) fn put_with_payload(&mut self, holder: Holder, message: &impl Content) -> Location {
        let payload = self.add_payload(message);
        self.emit_with(Effect::PutWithPayload(holder), &[payload]);
        payload
    }

    /// Puts `messages` at consecutive positions of a list or a stream.
    pub(super) fn put_run(
        &mut self,
        key: Number,
        first: Position,
        descending: bool,
        messages: &[impl Content],
    ) {
        let (sequence, count) = (SequenceId::Messages(key), messages.len() as u32);
        self.state.traffic.produced += u64::from(count);
        let effect = Effect::PutRun { sequence, first, count, descending };
        if let [only] = messages {
            let payload = self.add_payload(only);
            return self.emit_with(effect, &[payload]);
        }
        let payloads: Vec<_> = messages.iter().map(|message| self.add_payload(message)).collect();
        self.emit_with(effect, &payloads);
    }

    pub(super) fn delete_span(&mut self, sequence: SequenceId, span: Span) {
        self.emit(Effect::DeleteSpan { sequence, first: *span.start(), last: *span.end() });
    }
}

pub(super) fn wrong_type(name: &[u8], is: Kind, wanted: Kind) -> crate::model::Error {
    let noun = |kind| match kind {
        Kind::List => "a list",
        Kind::SortedSet => "a delayed set",
        Kind::Stream => "a stream",
    };
    Reason::WrongType.because(format!(
        "the key {} is {}, not {}; use another key or delete this one",
        Quoted(name),
        noun(is),
        noun(wanted)
    ))
}
