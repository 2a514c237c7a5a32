//! Reading a whole key as the items that an import would make it from.

use super::{
    Head, Item, Txn,
    effect::SequenceId::Messages,
    fact::{Group, Kind, Number, Shape, StreamTally},
    keys::no_key,
    redis::PendingEntry,
};
use crate::model::{Budget, End, Location, Position, Result, Right, Span};

/// How far the reading of a key has come.
#[derive(Clone, Debug)]
pub struct Export {
    key: Number,
    kind: Kind,
    place: Option<Place>,
}

/// What is left to read. Groups are counted in the order of their names.
#[derive(Clone, Debug)]
enum Place {
    Members { rank: usize },
    Messages(Span),
    Group { nth: usize },
    Consumers { nth: usize, skip: usize },
    Pending { nth: usize, span: Span },
}

impl Txn<'_> {
    /// Begins to read `key`, or that draft of it.
    pub fn open_export(&self, key: &[u8], draft: Option<Number>) -> Result<(Head, Export)> {
        self.rights.check(Right::Admin, key)?;
        let key = match draft {
            Some(number) => self.draft(key, number)?,
            None => self.facts().key(key).ok_or_else(|| no_key(key))?,
        };
        let (head, place) = match &key.shape {
            Shape::SortedSet => (Head::SortedSet, Place::Members { rank: 0 }),
            Shape::List(_) => {
                (Head::List { in_end: self.in_end(key.number) }, Place::Messages(Position::ALL))
            }
            Shape::Stream(stream) => {
                let StreamTally { last_id, entries_added, max_deleted, .. } = stream.tally;
                let head = Head::Stream { last_id, entries_added, max_deleted };
                (head, Place::Messages(Position::ALL))
            }
        };
        Ok((head, Export { key: key.number, kind: key.kind(), place: Some(place) }))
    }

    /// The next items, or none at the end.
    pub fn export(&mut self, export: &mut Export, mut budget: Budget) -> Vec<Item<Location>> {
        let mut items = Vec::new();
        while budget.messages > 0
            && let Some(place) = export.place.take()
        {
            export.place = self.export_from(export, place, &mut budget, &mut items);
        }
        items
    }

    /// Adds the items at `place` that fit, and returns where to go on.
    fn export_from(
        &mut self,
        &Export { key, kind, .. }: &Export,
        place: Place,
        budget: &mut Budget,
        items: &mut Vec<Item<Location>>,
    ) -> Option<Place> {
        let before = items.len();
        match place {
            Place::Members { rank } => {
                let members = self.facts().members(key, rank..self.facts().set(key)?.len());
                let members = members.take_while(|(member, _)| budget.admit(member.name.len()));
                items.extend(
                    members.map(|(it, _)| Item::Member { name: it.name.clone(), score: it.score }),
                );
                (budget.messages == 0).then(|| Place::Members { rank: rank + items.len() - before })
            }
            Place::Messages(span) => {
                let admit = |entry: &super::Entry| budget.admit(entry.payload.len as usize);
                let entries =
                    self.sequences().take_while(Messages(key), span.clone(), End::Left, admit);
                items.extend(entries.iter().map(|entry| match kind {
                    Kind::List => Item::Element(entry.payload),
                    _ => Item::Entry(entry.position, entry.payload),
                }));
                Some(match budget.messages {
                    0 => Place::Messages(entries.last().map_or(span, |it| it.position.above())),
                    _ => Place::Group { nth: 0 },
                })
            }
            Place::Group { nth } => {
                let Group { name, cursor, .. } = self.facts().groups(key).nth(nth)?;
                if !budget.admit(name.len()) {
                    return Some(place);
                }
                let (after, entries_read) = (cursor.after, cursor.entries_read);
                items.push(Item::Group { name: name.clone(), after, entries_read });
                Some(Place::Consumers { nth, skip: 0 })
            }
            Place::Consumers { nth, skip } => {
                let group = self.facts().groups(key).nth(nth)?;
                let consumers = self.facts().consumers(group.number).skip(skip);
                let consumers =
                    consumers.take_while(|it| budget.admit(group.name.len() + it.name.len()));
                items.extend(consumers.map(|consumer| Item::Consumer {
                    group: group.name.clone(),
                    name: consumer.name.clone(),
                    seen_ms: consumer.seen_ms,
                    active_ms: consumer.active_ms,
                }));
                Some(match budget.messages {
                    0 => Place::Consumers { nth, skip: skip + items.len() - before },
                    _ => Place::Pending { nth, span: Position::ALL },
                })
            }
            Place::Pending { nth, span } => {
                let group = self.facts().groups(key).nth(nth)?;
                for entry in self.stream_view_of(key).group(&group.name)?.pending(None, span) {
                    let PendingEntry { id, consumer, attempts, delivered_ms } = entry;
                    if !budget.admit(group.name.len() + consumer.map_or(0, |name| name.len())) {
                        return Some(Place::Pending { nth, span: id..=Position::MAX });
                    }
                    items.push(Item::Pending {
                        group: group.name.clone(),
                        id,
                        consumer: consumer.cloned(),
                        attempts,
                        delivered_ms,
                    });
                }
                Some(Place::Group { nth: nth + 1 })
            }
        }
    }
}
