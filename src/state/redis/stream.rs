//! Redis's ways to add to a stream, trim it, delete from it and set its counters.

use xxhash_rust::xxh3::xxh3_128;

use crate::{
    model::{Content, End, Position, Reason, Result, Right, Span},
    state::{Idempotent, Kind, NewId, Number, Store, Txn, effect::SequenceId::Messages},
    storage::Reserve,
};

/// What removing an entry does about groups that have not finished it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum References {
    /// The entry goes, and what is held with no lease stays pending.
    #[default]
    Keep,
    /// The entry goes, and is no longer pending anywhere.
    Delete,
    /// The entry stays.
    Respect,
}

#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    MaxLength(u64),
    MinId(Position),
}

/// A trim, which removes up to `limit` of the oldest entries.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub threshold: Threshold,
    pub limit: u64,
    pub references: References,
}

/// What became of an entry that was to be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    NotFound,
    Deleted,
    StillReferenced,
}

impl Txn<'_> {
    /// Appends one entry and then makes the `cut`. If `once` was given for an earlier entry that is
    /// still remembered, it does nothing and returns that entry's id.
    pub fn add_entry(
        &mut self,
        key: &[u8],
        id: NewId,
        entry: impl Content,
        once: Option<&[u8]>,
        cut: Option<Cut>,
    ) -> Result<Position> {
        if cut.is_some() {
            self.rights.check(Right::Produce, key)?;
            self.rights.check(Right::Consume, key)?;
        }
        if let Some(token) = once
            && let Some(reply) = self.recall(&self.entry_once(key, token)?)?
        {
            return Ok(postcard::from_bytes(&reply).expect("an id was remembered"));
        }
        if let Some(cut) = cut {
            let rows = self.facts().key(key).map_or(0, |key| self.rows_at_risk(key.number, cut, 1));
            self.claim(Reserve::Producer, rows + 1, entry.size())?;
        }
        let id = self.append(key, id, &[entry])?;
        if let Some(token) = once {
            let reply = postcard::to_stdvec(&id).expect("a Vec takes any value");
            self.remember(&self.entry_once(key, token)?, &reply);
        }
        if let Some(cut) = cut {
            self.cut(self.facts().key(key).expect("it was appended to").number, cut);
        }
        Ok(id)
    }

    /// The token holds the stream's number, so a stream that is made again remembers nothing, and
    /// is not UTF-8, so it is none of gRPC's. As in Redis, a repeat may have other content.
    fn entry_once(&self, key: &[u8], token: &[u8]) -> Result<Idempotent> {
        let stream = self.key_number(key, Right::Produce, Kind::Stream)?.unwrap_or(0);
        let token = [&[0xff][..], &stream.to_le_bytes(), &xxh3_128(token).to_le_bytes()].concat();
        Idempotent::new(Some(key), &token, &[])
    }

    /// Returns how many entries were removed.
    pub fn cut_entries(&mut self, key: &[u8], cut: Cut) -> Result<u64> {
        let Some(stream) = self.key_number(key, Right::Consume, Kind::Stream)? else {
            return Ok(0);
        };
        self.claim(Reserve::Consumer, self.rows_at_risk(stream, cut, 0), 0)?;
        Ok(self.cut(stream, cut))
    }

    /// No fewer than the rows that `cut` would end or pass over, after `added` more entries.
    fn rows_at_risk(&self, stream: Number, cut: Cut, added: u64) -> usize {
        let (facts, len) = (self.facts(), self.state.store.sequences.len(Messages(stream)) + added);
        let rows = |group| match cut.threshold {
            Threshold::MaxLength(max) => {
                facts.table(group).rows().min(len.saturating_sub(max) as usize)
            }
            Threshold::MinId(min) => facts.rows(group, min.below()).count(),
        };
        facts.groups(stream).map(|group| rows(group.number)).sum()
    }

    fn cut(&mut self, stream: Number, Cut { threshold, limit, references }: Cut) -> u64 {
        let (id, sequences) = (Messages(stream), self.sequences());
        let (span, excess) = match threshold {
            Threshold::MaxLength(max) => (Position::ALL, sequences.len(id).saturating_sub(max)),
            Threshold::MinId(min) => (min.below(), sequences.count(id, min.below())),
        };
        let count @ 1.. = excess.min(limit) else { return 0 };
        if references == References::Respect {
            return self.cut_finished(stream, span, count);
        }
        let through = sequences.nth(id, End::Left, count - 1).expect("they were counted");
        if references == References::Delete {
            self.forget_pending(stream, Position::MIN..=through, true);
        }
        self.trim_through(stream, through).removed
    }

    /// Removes up to `count` entries in `span` that every group has finished.
    fn cut_finished(&mut self, stream: Number, span: Span, count: u64) -> u64 {
        let Store { facts, sequences } = &mut self.state.store;
        let first = sequences.end(Messages(stream), End::Left);
        let through =
            facts.groups(stream).map(|group| group.cursor.after).fold(*span.end(), Ord::min);
        let (mut runs, mut in_run, mut removed) = (Vec::<Span>::new(), false, 0);
        sequences.scan(Messages(stream), Position::MIN..=through, End::Left, |entry| {
            let id = entry.position;
            let goes = facts.groups(stream).all(|group| facts.row(group.number, id).is_none());
            match runs.last_mut() {
                Some(run) if goes && in_run => *run = *run.start()..=id,
                _ => runs.extend(goes.then(|| id.only())),
            }
            (in_run, removed) = (goes, removed + u64::from(goes));
            removed < count
        });
        for run in runs {
            match Some(*run.start()) == first {
                true => drop(self.trim_through(stream, *run.end())),
                false => self.cut_stream(stream, run),
            }
        }
        removed
    }

    /// Ends every group's rows in `span`, or only those whose entry `must_exist`.
    fn forget_pending(&mut self, stream: Number, span: Span, must_exist: bool) {
        let facts = self.facts();
        let rows = facts.groups(stream).flat_map(|group| facts.rows(group.number, span.clone()));
        for (group, id) in rows.map(|row| (row.table, row.position)).collect::<Vec<_>>() {
            if !must_exist || self.sequences().get(Messages(stream), id).is_some() {
                self.delete_row(group, id);
            }
        }
    }

    /// Deletes entries by id. With a `group`, only those pending in it, which it first acks.
    pub fn delete_referenced(
        &mut self,
        key: &[u8],
        group: Option<&[u8]>,
        ids: &[Position],
        references: References,
    ) -> Result<Vec<Deletion>> {
        let acker = group.map(|group| self.group(key, group, Right::Consume)).transpose()?;
        let acker = acker.map(|group| group.number);
        let Some(stream) = self.key_number(key, Right::Consume, Kind::Stream)? else {
            return Ok(vec![Deletion::NotFound; ids.len()]);
        };
        self.claim(Reserve::Consumer, ids.len() * (2 + self.facts().groups(stream).count()), 0)?;
        let delete = |&id: &Position| {
            if let Some(group) = acker {
                if self.facts().row(group, id).is_none() {
                    return Deletion::NotFound;
                }
                self.delete_row(group, id);
                self.state.traffic.acked += 1;
            }
            match references {
                References::Respect if self.is_referenced(stream, id) => {
                    return Deletion::StillReferenced;
                }
                References::Delete => self.forget_pending(stream, id.only(), false),
                _ => {}
            }
            match self.delete_entry(stream, id) || acker.is_some() {
                true => Deletion::Deleted,
                false => Deletion::NotFound,
            }
        };
        Ok(ids.iter().map(delete).collect())
    }

    fn is_referenced(&self, stream: Number, id: Position) -> bool {
        let facts = self.facts();
        facts
            .groups(stream)
            .any(|group| group.cursor.after < id || facts.row(group.number, id).is_some())
    }

    /// Sets what a stream remembers of entries that are gone.
    pub fn set_tally(
        &mut self,
        key: &[u8],
        last_id: Position,
        entries_added: Option<u64>,
        max_deleted: Option<Position>,
    ) -> Result<()> {
        let (Some(stream), old) = self.stream(key, Right::Admin)? else {
            return Err(Reason::KeyNotFound.because("no such key"));
        };
        let refuse = |what: &str, than: &str| {
            Err(Reason::InvalidArgument
                .because(format!("The {what} specified in XSETID is smaller than {than}")))
        };
        if last_id < old.tally.max_deleted {
            return refuse("ID", "current max_deleted_entry_id");
        }
        if Some(last_id) < self.sequences().end(Messages(stream), End::Right) {
            return refuse("ID", "the target stream top item");
        }
        if entries_added.is_some_and(|added| added < self.sequences().len(Messages(stream))) {
            return refuse("entries_added", "the target stream length");
        }
        self.claim(Reserve::Consumer, 0, 0)?;
        self.change_tally(stream, |tally| {
            tally.last_id = last_id;
            tally.entries_added = entries_added.unwrap_or(tally.entries_added);
            tally.max_deleted = max_deleted.unwrap_or(tally.max_deleted);
            tally.max_trimmed = tally.max_trimmed.min(last_id);
        });
        Ok(())
    }
}
