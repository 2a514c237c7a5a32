//! Whole keys from Redis. Each is built as a draft, and takes its name in one effect.
//!
//! A draft is an ordinary key whose name ends in its own number. Numbers never return, so no key
//! that a user made can be taken for one.

use std::ops::Bound;

use foldhash::HashSet;

use super::{
    Effect, Topic, Txn,
    effect::SequenceId::Messages,
    fact::{
        Consumer, Cursor, Fact, Group, Key, Kind, List, Member, Number, Phase, Row, Shape, Status,
        Stream, StreamTally,
    },
};
use crate::{
    model::{
        Content, End, Limits, MAX_TIME_MS, Name, Position, Quoted, Reason, Result, Right, Source,
    },
    storage::Reserve,
};

/// What a key is, apart from its items.
#[derive(Clone, Copy, Debug)]
pub enum Head {
    List { in_end: End },
    SortedSet,
    Stream { last_id: Position, entries_added: u64, max_deleted: Position },
}

/// One piece of a key as Redis has it, with messages of type `M`.
#[derive(Clone, Debug)]
pub enum Item<M> {
    Element(M),
    Member { name: Name, score: f64 },
    Entry(Position, M),
    Group { name: Name, after: Position, entries_read: Option<u64> },
    Consumer { group: Name, name: Name, seen_ms: u64, active_ms: Option<u64> },
    Pending { group: Name, id: Position, consumer: Option<Name>, attempts: u32, delivered_ms: u64 },
}

/// Where staged items go.
#[derive(Clone, Copy, Debug)]
pub enum Draft {
    New(Head),
    Numbered(Number),
}

impl Head {
    fn shape(self) -> Shape {
        match self {
            Self::List { in_end } => Shape::List(List { in_end, has_fields: false }),
            Self::SortedSet => Shape::SortedSet,
            Self::Stream { last_id, entries_added, max_deleted } => {
                let tally =
                    StreamTally { last_id, entries_added, max_deleted, ..Default::default() };
                Shape::Stream(Box::new(Stream { tally, retention: None }))
            }
        }
    }
}

fn draft_prefix(key: &[u8]) -> Vec<u8> {
    [key, b".stowq-draft-"].concat()
}

fn draft_name(key: &[u8], number: Number) -> Vec<u8> {
    [draft_prefix(key), number.to_string().into_bytes()].concat()
}

impl Txn<'_> {
    /// Returns how many bytes `items` would take, if they and `key` are within the limits.
    pub fn check_import(&self, key: &[u8], items: &[Item<impl Content>]) -> Result<usize> {
        self.rights.check(Right::Admin, key)?;
        Limits::check_name("key", key)?;
        let name_len = |what, name: &Name| Limits::check_name(what, name).map(|()| name.len());
        let bytes = items.iter().map(|item| match item {
            Item::Element(message) | Item::Entry(_, message) => {
                self.limits().check_messages([message])
            }
            Item::Member { name, .. } => self.limits().check_messages([&&**name]),
            Item::Group { name, .. } => name_len("group", name),
            Item::Consumer { name, .. } => name_len("consumer", name),
            Item::Pending { .. } => Ok(0),
        });
        bytes.sum()
    }

    /// Adds `items` to a draft of `key`, and returns its number. A new draft drops earlier ones.
    pub fn stage(&mut self, key: &[u8], to: Draft, items: &[Item<impl Content>]) -> Result<Number> {
        let bytes = self.check_import(key, items)?;
        let (found, shape) = match to {
            Draft::New(head) => (None, head.shape()),
            Draft::Numbered(number) => (Some(number), self.draft(key, number)?.shape.clone()),
        };
        self.check_fit(found, &shape, items)?;
        let dropped = if found.is_none() { self.draft_owners(key, None) } else { Vec::new() };
        self.claim(Reserve::Producer, items.len() + dropped.len(), key.len() + bytes)?;

        dropped.into_iter().for_each(|owner| self.delete_all(owner));
        let draft = found.unwrap_or_else(|| self.create_draft(key, shape));
        items.iter().for_each(|item| self.put_item(draft, item));
        self.delete_key_if_empty(draft);
        Ok(draft)
    }

    /// Passes over any number whose draft name a user's key already has.
    fn create_draft(&mut self, key: &[u8], shape: Shape) -> Number {
        let next = self.facts().counter() + 1;
        let is_taken = |number: &Number| self.facts().key(&draft_name(key, *number)).is_some();
        let taken = (next..).take_while(is_taken).count();
        let number = self.draw(taken) + taken as Number;
        self.create_key(&draft_name(key, number), shape)
    }

    /// Refuses items that do not belong in a key of this `shape`, after what `draft` holds.
    fn check_fit(
        &mut self,
        draft: Option<Number>,
        shape: &Shape,
        items: &[Item<impl Content>],
    ) -> Result<()> {
        let last = draft.and_then(|draft| self.sequences().end(Messages(draft), End::Right));
        let mut last = last.unwrap_or(Position::MIN);
        // A group, or one of its consumers.
        let mut added: HashSet<(&Name, Option<&Name>)> = HashSet::default();
        let is_known = |added: &HashSet<_>, group, consumer: Option<_>| {
            let stored = draft.and_then(|draft| self.facts().group(draft, Name::as_ref(group)));
            added.contains(&(group, consumer))
                || stored.is_some_and(|stored| {
                    consumer.is_none_or(|name: &Name| {
                        self.facts().consumer(stored.number, name).is_some()
                    })
                })
        };
        for (index, item) in items.iter().enumerate() {
            let fits = match (shape, item) {
                (Shape::List(_), Item::Element(message)) => message.fields().next().is_none(),
                (Shape::SortedSet, Item::Member { score, .. }) => !score.is_nan(),
                (Shape::Stream(stream), Item::Entry(id, _)) => {
                    std::mem::replace(&mut last, *id) < *id && *id <= stream.tally.last_id
                }
                (Shape::Stream(_), Item::Group { name, .. }) => {
                    !is_known(&added, name, None) && added.insert((name, None))
                }
                (Shape::Stream(_), Item::Consumer { group, name, seen_ms, active_ms }) => {
                    *seen_ms.max(&active_ms.unwrap_or(0)) <= MAX_TIME_MS
                        && is_known(&added, group, None)
                        && !is_known(&added, group, Some(name))
                        && added.insert((group, Some(name)))
                }
                (Shape::Stream(_), Item::Pending { group, consumer, delivered_ms, .. }) => {
                    *delivered_ms <= MAX_TIME_MS && is_known(&added, group, consumer.as_ref())
                }
                _ => false,
            };
            if !fits {
                return Err(Reason::InvalidArgument.because(format!(
                    "item {index} does not fit its draft; send items of the key's type, with ids \
                     that rise, and each group and consumer once and before its use"
                )));
            }
        }
        Ok(())
    }

    fn put_item(&mut self, key: Number, item: &Item<impl Content>) {
        let table = |txn: &Self, name| txn.facts().group(key, name).expect("it fits").number;
        let fact = match *item {
            Item::Element(ref message) => {
                let at = self.beyond(key, End::Right);
                return self.put_run(key, at, false, std::slice::from_ref(message));
            }
            Item::Entry(id, ref message) => {
                return self.put_run(key, id, false, std::slice::from_ref(message));
            }
            Item::Member { ref name, score } => {
                Fact::Member(Member { key, name: name.clone(), score })
            }
            Item::Group { ref name, after, entries_read } => {
                let cursor = Cursor { after, entries_read };
                Fact::Group(Group { number: self.draw(1), key, name: name.clone(), cursor })
            }
            Item::Consumer { ref group, ref name, seen_ms, active_ms } => {
                let (number, table, name) = (self.draw(1), table(self, group), name.clone());
                Fact::Consumer(Consumer {
                    number,
                    table,
                    name,
                    seen_ms,
                    active_ms,
                    expires_ms: None,
                })
            }
            Item::Pending { ref group, id, ref consumer, attempts, delivered_ms } => {
                let table = table(self, group);
                let holder = consumer.as_ref().and_then(|name| self.facts().consumer(table, name));
                let consumer = holder.map_or(0, |holder| holder.number);
                let phase = Phase::Leased(None);
                let status = Status { phase, attempts, consumer, delivered_ms, token: 0 };
                let size = self.sequences().get(Messages(key), id).map_or(0, |it| it.payload.len);
                Fact::Row(Row { table, position: id, member: None, size, status })
            }
        };
        self.emit(Effect::Put(fact));
    }

    /// Gives `draft` the name `key` unless that is taken, drops the key's other drafts, and says
    /// whether it was named.
    pub fn finish_import(&mut self, key: &[u8], draft: Option<Number>) -> Result<bool> {
        self.rights.check(Right::Admin, key)?;
        let draft = draft.map(|number| self.draft(key, number).cloned()).transpose()?;
        let named = draft.filter(|_| self.facts().key(key).is_none());
        let dropped = self.draft_owners(key, named.as_ref().map(|draft| draft.number));
        // A policy can be set before its group exists, and then pending entries have leases.
        let streams = named.iter().filter(|draft| draft.kind() == Kind::Stream);
        let leased: Vec<_> = streams
            .flat_map(|stream| self.facts().groups(stream.number))
            .filter(|group| {
                let Source { key, group } = Source::group(key, &group.name);
                self.facts().policy(&key, &group).is_some()
            })
            .flat_map(|group| self.facts().rows(group.number, Position::ALL))
            .filter(|row| row.is_held_without_lease())
            .cloned()
            .collect();
        self.claim(Reserve::Consumer, dropped.len() + leased.len(), key.len())?;

        dropped.into_iter().for_each(|owner| self.delete_all(owner));
        let Some(draft) = named else { return Ok(false) };
        self.emit(Effect::Put(Fact::Key(Key { name: Name::new(key), ..draft })));
        self.touch(Topic::Key(Name::new(key)));
        for row in leased {
            let origin = self.origin_of(row.table).expect("the group exists");
            self.renew(&origin, &row, self.new_lease(origin.policy.lease_ms, None));
        }
        Ok(true)
    }

    pub(super) fn draft(&self, key: &[u8], number: Number) -> Result<&Key> {
        let draft = self.facts().key(&draft_name(key, number));
        draft.filter(|draft| draft.number == number).ok_or_else(|| {
            let key = Quoted(key);
            Reason::KeyNotFound
                .because(format!("the draft of {key} was dropped; run one import at a time"))
        })
    }

    /// What to delete to be rid of the drafts of `key`, but for one `spared`.
    fn draft_owners(&self, key: &[u8], spared: Option<Number>) -> Vec<Number> {
        let (facts, prefix) = (self.facts(), draft_prefix(key));
        facts
            .keys_by_name(Bound::Included(&prefix))
            .take_while(|draft| draft.name.starts_with(&prefix))
            .filter(|draft| *draft.name == draft_name(key, draft.number))
            .filter(|draft| Some(draft.number) != spared)
            .flat_map(|draft| {
                facts.groups(draft.number).map(|group| group.number).chain([draft.number])
            })
            .collect()
    }
}
