//! Work that time brings: leases and waits that end, names and replies that expire, retentions.

use super::{
    Effect, State, Txn,
    fact::{Fact, FactId},
};
use crate::{model::Result, storage::Reserve};

/// Timed work is done this many facts at a time, so that requests are not kept waiting.
const SLICE: usize = 1_000;

impl State {
    /// When [`Txn::run_timers`] next has something to do.
    pub fn next_deadline_ms(&self) -> Option<u64> {
        let facts = &self.store.facts;
        let fact = facts.by_deadline().next().map(|(at_ms, _)| at_ms);
        let sweep = self.sweeps.iter().next().map(|(at_ms, _)| at_ms);
        [fact, sweep, facts.has_orphans().then_some(0)].into_iter().flatten().min()
    }
}

impl Txn<'_> {
    /// Does one slice of the work that is due. It fails only for lack of disk.
    pub fn run_timers(&mut self) -> Result<()> {
        if !self.state.store.sweep(8 * SLICE) {
            return Ok(());
        }
        let now_ms = self.now_ms;
        let sweeps = self.state.sweeps.iter().take_while(|(at_ms, _)| *at_ms <= now_ms);
        self.retained.extend(sweeps.take(SLICE).map(|(_, stream)| stream));

        let due = self.facts().by_deadline().take_while(|(at_ms, _)| *at_ms <= now_ms);
        let due: Vec<_> = due.take(SLICE).map(|(_, fact)| fact.clone()).collect();
        self.claim(Reserve::Consumer, 2 * due.len(), 0)?;
        let mut rows = Vec::new();
        for fact in due {
            match fact {
                Fact::Row(row) => rows.push(row),
                Fact::Consumer(consumer) => self.expire_consumer(consumer),
                Fact::Reply(reply) => self.emit(Effect::Delete(FactId::Reply(reply.id))),
                other => unreachable!("{other:?} has no deadline"),
            }
        }
        self.expire_rows(rows);
        Ok(())
    }
}
