//! What can be made of a store that was replayed from a damaged log.
//!
//! Effects are missing from it, so it may hold a key that was deleted beside its successor, messages
//! whose key it never heard of, and rows that disagree with their list.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{
    Effect, MessageId, Store,
    effect::{Holder, SequenceId},
    fact::{Fact, Key, Kind, List, Number, Phase, Row, Shape, Status},
    list::ORIGIN,
};
use crate::{
    model::{End, Location, Name, Position, Result},
    storage::Frame,
};

/// More numbers than lost frames can have given out.
const NUMBERS_SKIPPED: u64 = 1 << 40;

/// The name given to messages whose key was created in a lost frame.
fn foundling(owner: Number) -> Name {
    Name::new(format!("salvaged-{owner}"))
}

/// The key or the group that a message belongs to, and the position and member that give its id.
fn message(holder: &Holder) -> Option<(Number, Position, Option<&Name>)> {
    match holder {
        Holder::Entry(sequence, position, note) => {
            Some((sequence.owner(), *position, note.as_ref().and_then(|note| note.member.as_ref())))
        }
        Holder::Fact(Fact::Member(member)) => Some((member.key, Position::MIN, Some(&member.name))),
        Holder::Fact(Fact::Row(row)) => Some((row.table, row.position, row.member.as_ref())),
        Holder::Fact(_) => None,
    }
}

/// What a first pass over the facts finds.
#[derive(Default)]
struct Census {
    /// The latest of each name.
    keys: BTreeMap<Name, Key>,
    groups: BTreeMap<(Number, Name), Number>,
    /// Keys and groups, superseded or not.
    known: HashSet<Number>,
    /// Whatever has messages, with the shape that those suggest.
    owners: BTreeMap<Number, Shape>,
    last_positions: BTreeMap<Number, Position>,
    /// The list entries that only show a row, with its checksum.
    shown_rows: HashSet<(Number, Position, u32)>,
    last_number: Number,
}

impl Census {
    fn count(&mut self, holder: Holder, payload: Option<Location>) {
        if let Some((owner, _, member)) = message(&holder)
            && (payload.is_some() || member.is_some())
        {
            let list = Shape::List(List { in_end: End::Left, has_fields: true });
            self.owners.entry(owner).or_insert(member.map_or(list, |_| Shape::SortedSet));
        }
        match holder {
            Holder::Fact(Fact::Counter(last)) => self.last_number = last,
            Holder::Fact(Fact::Key(key)) => {
                self.known.insert(key.number);
                if self.keys.get(&key.name).is_none_or(|other| other.number < key.number) {
                    self.keys.insert(key.name.clone(), key);
                }
            }
            Holder::Fact(Fact::Group(group)) => {
                self.known.insert(group.number);
                self.owners.insert(group.key, Shape::Stream(Box::default()));
                let latest = self.groups.entry((group.key, group.name)).or_default();
                *latest = group.number.max(*latest);
            }
            Holder::Fact(Fact::Row(Row { table, status, .. })) => {
                if let (Phase::Ready { at }, Some(payload)) = (status.phase, payload) {
                    self.shown_rows.insert((table, at, payload.checksum));
                }
            }
            Holder::Entry(SequenceId::Messages(owner), position, _) => {
                self.last_positions.insert(owner, position);
            }
            _ => {}
        }
    }

    /// The keys to keep, with the names of those that had to be made up.
    fn settle_keys(&mut self) -> (Vec<Key>, Vec<Name>) {
        let mut foundlings = Vec::new();
        for (&number, shape) in self.owners.iter().filter(|(it, _)| !self.known.contains(it)) {
            let shape = match (shape, self.last_positions.get(&number)) {
                (Shape::List(_), Some(last)) if last.ms > ORIGIN.ms => {
                    Shape::Stream(Box::default())
                }
                (Shape::List(list), Some(last)) if *last > ORIGIN => {
                    Shape::List(List { in_end: End::Right, ..*list })
                }
                (shape, _) => shape.clone(),
            };
            let mut name = foundling(number);
            while self.keys.contains_key(&name) {
                name = Name::new([&name[..], b"+"].concat());
            }
            foundlings.push(name.clone());
            self.keys.insert(name.clone(), Key { number, name, shape });
        }
        let mut keys: Vec<_> = std::mem::take(&mut self.keys).into_values().collect();
        keys.retain(|key| key.kind() == Kind::Stream || self.owners.contains_key(&key.number));
        for key in &mut keys {
            if let (Shape::Stream(stream), Some(last)) =
                (&mut key.shape, self.last_positions.get(&key.number))
            {
                stream.tally.last_id = stream.tally.last_id.max(*last);
            }
        }
        (keys, foundlings)
    }
}

impl Store {
    /// The keys that `frame` changes, as far as they are known before it is replayed.
    pub fn keys_changed_by(&self, frame: &Frame) -> BTreeSet<Name> {
        let name = |effect| match effect {
            Effect::Put(Fact::Key(key)) => Some(key.name),
            other => Some(self.facts.key_of(other.owner()?)?.name.clone()),
        };
        Effect::decode(&frame.effects).flatten().filter_map(name).collect()
    }

    /// The messages whose payloads are `wanted`, each with its key, and its id if it has one.
    pub fn messages_at(
        &mut self,
        wanted: impl Fn(&Location) -> bool,
    ) -> Vec<(Location, Name, Option<String>)> {
        let mut found = Vec::new();
        self.each_fact(|holder, payload| found.extend(payload.filter(&wanted).zip(Some(holder))));
        let describe = |(at, holder): (Location, Holder)| {
            let (owner, position, member) = message(&holder)?;
            let Some(key) = self.facts.key_of(owner) else {
                return Some((at, foundling(owner), None));
            };
            let has_id = key.kind() != Kind::List
                || !matches!(holder, Holder::Entry(SequenceId::Messages(_), ..));
            let id = has_id.then(|| MessageId::new(key.kind(), position, member).to_text());
            Some((at, key.name.clone(), id))
        };
        found.into_iter().filter_map(describe).collect()
    }

    /// Gives `put` the effects of a sound state, each with its payload: every message that
    /// `is_sound`, none of them leased. Returns the names of the keys that it had to make up.
    pub fn salvage(
        &mut self,
        is_sound: impl Fn(&Location) -> bool,
        mut put: impl FnMut(Effect, Option<Location>) -> Result<()>,
    ) -> Result<Vec<Name>> {
        let mut census = Census::default();
        self.each_fact(|holder, payload| {
            if payload.as_ref().is_none_or(&is_sound) {
                census.count(holder, payload);
            }
        });
        let (keys, foundlings) = census.settle_keys();
        let mut kept: HashSet<_> = keys.iter().map(|key| key.number).collect();
        let lists = keys.iter().filter(|key| key.kind() == Kind::List);
        let lists: HashSet<_> = lists.map(|key| key.number).collect();
        let groups = census.groups.iter().filter(|((key, _), _)| kept.contains(key));
        kept.extend(groups.map(|(_, group)| *group).collect::<Vec<_>>());

        let last_number = kept.iter().fold(census.last_number, |last, number| last.max(*number));
        put(Effect::Put(Fact::Counter(last_number.saturating_add(NUMBERS_SKIPPED))), None)?;
        keys.into_iter().try_for_each(|key| put(Effect::Put(Fact::Key(key)), None))?;
        let mut result = Ok(());
        self.each_fact(|mut holder, payload| {
            let keep = match (&holder, payload) {
                (_, Some(at)) if !is_sound(&at) => false,
                (Holder::Fact(Fact::Policy(..)), _) => true,
                (Holder::Fact(Fact::Group(group)), _) => kept.contains(&group.number),
                // A lost group's row, whose message is still in its stream.
                (Holder::Fact(Fact::Row(row)), None) if lists.contains(&row.table) => false,
                (&Holder::Entry(SequenceId::Messages(list), position, _), Some(at))
                    if lists.contains(&list) =>
                {
                    !census.shown_rows.contains(&(list, position, at.checksum))
                }
                _ => message(&holder).is_some_and(|(owner, ..)| kept.contains(&owner)),
            };
            // The first timer then makes it ready, wherever there is room for it.
            if let Holder::Fact(Fact::Row(Row { status, .. })) = &mut holder {
                let phase = match status.phase {
                    Phase::Waiting { .. } => status.phase,
                    _ => Phase::Waiting { until_ms: 0 },
                };
                *status = Status { phase, consumer: 0, token: 0, ..*status };
            }
            if keep && result.is_ok() {
                result = match holder {
                    Holder::Fact(fact) if payload.is_none() => put(Effect::Put(fact), None),
                    holder => put(Effect::PutWithPayload(holder), payload),
                };
            }
        });
        result.map(|()| foundlings)
    }
}
