//! The calls of the Redis protocol and of imports. A model of them would be a second
//! implementation, so the histories that make them are judged by the twin and the rebuild alone.

use std::sync::Arc;

use super::{Generator, LISTS, MEMBERS, Maker, SETS, STREAMS};
use crate::{
    model::{Budget, End, Name, Position, Source},
    sim::history::op::{Answer, Body, Op, Unmodelled},
    state::{
        Claim, Cut, Draft, Failure, GroupRead, Handed, Head, Item, NewId, Ranks, References,
        Release, ScoreRule, Threshold,
    },
};

/// Draws the arguments once, so that the call is the same each time that it is run.
macro_rules! call {
    (|$g:ident| $($name:ident = $value:expr),+; |$txn:ident, $out:ident| $body:expr) => {
        |$g| {
            $(let $name = $value;)+
            Op::Unmodelled(Unmodelled {
                label: format!("{} with {:?}", stringify!($body), ($(&$name,)+)),
                run: Arc::new(move |$txn, $out| {
                    $body;
                    Ok(())
                }),
            })
        }
    };
}

pub const MAKERS: &[(usize, Maker)] = &[
    (
        1,
        call!(|g| key = g.key(LISTS), index = g.index(), body = g.word();
        |txn, out| out.say(txn.set_in_list(&key, index, body.as_bytes()).map(|()| index)?)),
    ),
    (
        1,
        call!(|g| key = g.key(LISTS), start = g.index(), stop = g.index();
        |txn, out| out.say(txn.trim_list(&key, start, stop).map(|()| start)?)),
    ),
    (
        2,
        call!(|g| key = g.key(LISTS), end = g.side(), bodies = g.several(9, Generator::word);
        |txn, out| out.say(txn.push(&key, Some(end), &bytes(&bodies))?)),
    ),
    (
        2,
        call!(|g| key = g.key(LISTS), body = g.word(), from = g.side(), count = g.rng.u64(1..9);
        |txn, out| out.say(txn.remove_from_list(&key, body.as_bytes(), from, count)?)),
    ),
    (
        5,
        call!(|g| from = (g.key(LISTS), g.side()), to = (g.key(LISTS), g.side());
        |txn, out| {
            let moved = txn.move_between_lists((&from.0, from.1), (&to.0, to.1))?;
            out.show(String::new(), moved.map(|moved| moved.payload))
        }),
    ),
    (
        4,
        call!(|g| key = g.key(SETS), name = g.word(), score = g.score(), rule = g.score_rule();
        |txn, out| out.say(txn.add_members(&key, &[(score, name.as_bytes())], rule)?)),
    ),
    (
        1,
        call!(|g| key = g.key(SETS), names = g.several(2, Generator::word);
        |txn, out| out.say(txn.remove_members(&key, &bytes(&names))?)),
    ),
    (
        1,
        call!(|g| key = g.key(SETS), ranks = Ranks::Indexes(g.side(), g.index(), g.index());
        |txn, out| out.say(txn.remove_ranks(&key, ranks)?)),
    ),
    (
        1,
        call!(|g| key = g.key(SETS), from = g.side(), count = g.rng.usize(1..4);
        |txn, out| out.say(txn.pop_members(&[&key], from, Budget::count(count))?)),
    ),
    (
        3,
        call!(|g| key = g.key(STREAMS), body = g.body(), once = g.maybe(Generator::word),
            cut = g.maybe(Generator::cut);
        |txn, out| {
            let once = once.map(str::as_bytes);
            out.say(txn.add_entry(&key, NewId::FromClock, body.clone(), once, cut)?)
        }),
    ),
    (
        1,
        call!(|g| key = g.key(STREAMS), cut = g.cut();
        |txn, out| out.say(txn.cut_entries(&key, cut)?)),
    ),
    (
        2,
        call!(|g| key = g.key(STREAMS), group = g.maybe(Generator::group), ids = g.entry_ids(),
        references = g.references();
        |txn, out| out.say(txn.delete_referenced(&key, group.as_deref(), &ids, references)?)),
    ),
    (
        1,
        call!(|g| key = g.key(STREAMS), id = Position::new(g.now_ms + 1, 0);
        |txn, out| out.say(txn.set_tally(&key, id, None, None).map(|()| id)?)),
    ),
    (
        6,
        call!(|g| read = g.group_read();
        |txn, out| hand(out, txn.read_group(&read)?.concat())),
    ),
    (
        2,
        call!(|g| key = g.key(STREAMS), group = g.group(), ids = g.entry_ids();
        |txn, out| out.say(txn.ack_ids(&key, &group, &ids)?)),
    ),
    (
        3,
        call!(|g| key = g.key(STREAMS), group = g.group(), consumer = g.consumer(),
            ids = g.maybe(Generator::entry_ids), force = g.rng.bool(), min_idle_ms = g.duration_ms();
        |txn, out| {
            let (key, group, consumer) = (&key[..], &group[..], &consumer[..]);
            let claim = Claim { key, group, consumer, force, min_idle_ms, ..Claim::default() };
            hand(out, match &ids {
                Some(ids) => txn.claim_ids(claim, ids, Budget::count(9))?,
                None => txn.sweep_idle(claim, Position::MIN, Budget::count(3))?.claimed,
            })
        }),
    ),
    (
        2,
        call!(|g| key = g.key(STREAMS), group = g.group(), ids = g.entry_ids(), how = g.release();
        |txn, out| out.say(txn.release_ids(&key, &group, &ids, how)?)),
    ),
    (
        1,
        call!(|g| key = g.key(STREAMS), group = g.group(), name = g.consumer();
        |txn, out| out.say(txn.create_consumer(&key, &group, &name)?)),
    ),
    (
        1,
        call!(|g| key = g.key(STREAMS), group = g.group(), name = g.consumer();
        |txn, out| out.say(txn.drop_consumer(&key, &group, &name)?)),
    ),
    (
        1,
        call!(|g| source = Source::group(g.key(STREAMS), g.group()), id = g.entry_id();
        |txn, out| out.say(txn.bury_handed(&source, id).map(|()| id)?)),
    ),
    (
        1,
        call!(|g| keys = g.several(2, |g| g.source().key);
        |txn, out| out.say(txn.delete_keys(&keys)?)),
    ),
    (
        2,
        call!(|g| draft = g.draft();
        |txn, out| out.say(txn.stage(&draft.0, Draft::New(draft.1), &draft.2)?)),
    ),
    (
        3,
        call!(|g| key = g.key(&["list2", "set2", "stream2"]), frees_name = g.rng.bool();
        |txn, out| {
            let prefix = [&key[..], b".stowq-draft-"].concat();
            let draft = txn.keys_from(0).find(|(_, name, _)| name.starts_with(&prefix));
            match draft.map(|(number, ..)| number) {
                Some(_) if frees_name => out.say(txn.delete_key(&key)?),
                draft => out.say(txn.finish_import(&key, draft)?),
            }
        }),
    ),
];

fn bytes<'a>(words: &[&'a str]) -> Vec<&'a [u8]> {
    words.iter().map(|word| word.as_bytes()).collect()
}

fn hand(out: &mut Answer, entries: Vec<Handed>) {
    for Handed { id, payload, idle_ms, attempts } in entries {
        out.show(format!("{id:?} {idle_ms} #{attempts}"), payload);
    }
}

impl Generator {
    fn word(&mut self) -> &'static str {
        self.pick(MEMBERS)
    }

    fn side(&mut self) -> End {
        self.pick(&[End::Left, End::Right])
    }

    fn index(&mut self) -> i64 {
        self.rng.i64(-9..9)
    }

    fn score(&mut self) -> f64 {
        let soon = (self.now_ms + self.duration_ms()) as f64;
        self.pick(&[-1.5, 0.0, soon, soon, f64::INFINITY])
    }

    fn score_rule(&mut self) -> ScoreRule {
        let [only_new, only_higher, increment] = [(); 3].map(|()| self.rng.u32(..5) == 0);
        ScoreRule { only_new, only_higher, increment, only_existing: false, only_lower: false }
    }

    fn entry_ids(&mut self) -> Vec<Position> {
        self.several(4, Self::entry_id)
    }

    fn references(&mut self) -> References {
        self.pick(&[References::Keep, References::Delete, References::Respect])
    }

    fn cut(&mut self) -> Cut {
        let thresholds =
            [Threshold::MaxLength(self.rng.u64(..20)), Threshold::MinId(self.entry_id())];
        let (threshold, limit) = (self.pick(&thresholds), self.pick(&[2, u64::MAX]));
        Cut { threshold, limit, references: self.references() }
    }

    fn group_read(&mut self) -> GroupRead {
        let mut streams = self.several(2, |g| (g.key(STREAMS), g.maybe(|_| Position::MIN)));
        streams.dedup_by(|a, b| a.0 == b.0);
        GroupRead {
            group: self.group(),
            consumer: self.consumer(),
            streams,
            budget: Budget::count(self.rng.usize(1..6)),
            no_ack: self.rng.u32(..6) == 0,
            claim_idle_ms: self.maybe(Self::duration_ms),
        }
    }

    fn release(&mut self) -> Release {
        let failure = self.pick(&[Failure::None, Failure::Passing, Failure::Fatal]);
        Release { failure, attempts: self.maybe(|g| g.rng.u32(..3)), force: self.rng.bool() }
    }

    fn draft(&mut self) -> (Name, Head, Vec<Item<Body>>) {
        let (group, name, now_ms) = (self.group(), self.consumer(), self.now_ms);
        let id = |seq| Position::new(now_ms, seq);
        let (key, head, items) = match self.rng.u32(..3) {
            0 => {
                let items = self.several(20, |g| Item::Element(Body::of(g.word().as_bytes())));
                ("list2", Head::List { in_end: self.side() }, items)
            }
            1 => {
                let member =
                    |g: &mut Self| Item::Member { name: Name::new(g.word()), score: g.score() };
                ("set2", Head::SortedSet, self.several(4, member))
            }
            _ => {
                let mut items = vec![
                    Item::Entry(id(1), self.body()),
                    Item::Entry(id(3), self.body()),
                    Item::Group { name: group.clone(), after: id(2), entries_read: Some(2) },
                    Item::Consumer {
                        group: group.clone(),
                        name: name.clone(),
                        seen_ms: now_ms,
                        active_ms: None,
                    },
                ];
                items.extend([(1, Some(name)), (2, None)].map(|(seq, consumer)| {
                    let (group, id) = (group.clone(), id(seq));
                    Item::Pending { group, id, consumer, attempts: 1, delivered_ms: now_ms }
                }));
                (
                    "stream2",
                    Head::Stream { last_id: id(3), entries_added: 3, max_deleted: id(2) },
                    items,
                )
            }
        };
        (Name::new(key), head, items)
    }
}
