//! What a simulation must see and do that no caller can.

use super::{Receipt, Txn, trim::Sweeps};
use crate::{
    model::{Location, Position, Result},
    storage::Payload,
};

impl Txn<'_> {
    /// Reads payloads, whether or not they are durable.
    pub fn read_unwritten(&self, locations: &[Location]) -> Result<Vec<Payload>> {
        locations.iter().map(|at| self.journal.read(*at)).collect()
    }

    /// Every fact, in an order that does not depend on how it came about.
    pub fn facts_as_text(&mut self) -> Vec<String> {
        let (journal, mut lines) = (&*self.journal, Vec::new());
        self.state.store.each_fact(|holder, payload| {
            let read = payload.map(|at| match journal.read(at) {
                Ok(Payload::Sound(_)) => format!(" => {} bytes {:08x}", at.len, at.checksum),
                Ok(Payload::Damaged(..)) => " unreadable".into(),
                Err(error) => format!(" unreadable: {error}"),
            });
            lines.push(format!("{holder:?}{}", read.unwrap_or_default()));
        });
        lines.sort();
        lines
    }

    /// Drops what a restart would, without recovering anything.
    pub fn forget_the_process(&mut self) {
        self.state.started_ms = self.now_ms;
        self.state.sessions = Default::default();
        self.state.sweeps = Sweeps::of_all(&self.state.store);
    }
}

impl Receipt {
    pub fn position(self) -> Position {
        self.position
    }
}
