//! The figures that an operator watches: what has flowed, and what is waiting.

use std::ops::AddAssign;

use super::{Counts, Entry, Kind, Number, Txn, effect::SequenceId::Messages};
use crate::model::{Budget, End, Position, Right, Source};

/// Messages since the process began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub produced: u64,
    /// Popped or leased.
    pub delivered: u64,
    pub acked: u64,
    pub nacked: u64,
    pub expired: u64,
    pub died: u64,
}

impl Counts {
    pub fn by_state(&self) -> [(&'static str, u64); 5] {
        let Self { scheduled, ready, leased, waiting, dead } = *self;
        [
            ("scheduled", scheduled),
            ("ready", ready),
            ("leased", leased),
            ("waiting", waiting),
            ("dead", dead),
        ]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.scheduled += other.scheduled;
        self.ready += other.ready;
        self.leased += other.leased;
        self.waiting += other.waiting;
        self.dead += other.dead;
    }
}

/// What is known of when a source's next message came.
#[derive(Clone, Debug)]
pub enum Arrival {
    AtMs(u64),
    /// A list keeps no times, but the log knows when it wrote each payload.
    Written(Entry),
}

impl Txn<'_> {
    /// Calls `each` with the counts and the lag of the sources of a slice of the keys numbered
    /// `from` and up. Returns how many entries their streams have, and the number to go on from.
    pub fn survey(
        &mut self,
        from: Number,
        mut each: impl FnMut(Source, Counts, u64),
    ) -> (u64, Option<Number>) {
        const SLICE: usize = 1_000;
        let keys = self.facts().keys_by_number(from).take(SLICE);
        let keys: Vec<_> = keys.map(|key| (key.number, key.name.clone(), key.kind())).collect();
        let (next, mut entries) = (keys.get(SLICE - 1).map(|(last, ..)| last + 1), 0);
        for (number, key, kind) in keys {
            let mut tables = vec![number];
            if kind == Kind::Stream {
                entries += self.sequences().len(Messages(number));
                tables = self.facts().groups(number).map(|group| group.number).collect();
            }
            for table in tables {
                let details = self.describe_source(table, &mut 0);
                let lag = details.progress.map_or(0, |(_, lag)| lag);
                each(Source { key: key.clone(), group: details.group }, details.counts, lag);
            }
        }
        (entries, next)
    }

    /// Of the ready message that has waited longest, if there is one.
    pub fn oldest_ready(&mut self, source: &Source) -> Option<Arrival> {
        let origin = self.origin(source, Right::Read).ok()??;
        let returned = self.facts().ready_rows(origin.table, Position::ALL).next();
        let times_ms = match origin.kind {
            Kind::List => {
                let (out, mut one) = (self.in_end(origin.key).other(), Budget::count(1));
                let list = Messages(origin.key);
                let mut next =
                    self.sequences().take_while(list, Position::ALL, out, |_| one.admit(0));
                return next.pop().map(Arrival::Written);
            }
            Kind::SortedSet => {
                let due = self.facts().members(origin.key, 0..self.due_count(origin.key)).next();
                [returned.map(|row| row.status.delivered_ms), due.map(|(due, _)| due.score as u64)]
            }
            Kind::Stream => {
                let (returned_ms, mut unread_ms) = (returned.map(|row| row.position.ms), None);
                let unread = self.cursor(origin.table).after.above();
                self.sequences().scan(Messages(origin.key), unread, End::Left, |entry| {
                    unread_ms = Some(entry.position.ms);
                    false
                });
                [returned_ms, unread_ms]
            }
        };
        times_ms.into_iter().flatten().min().map(Arrival::AtMs)
    }
}
