//! The steps that a row can take. Every operation on deliveries is made of these.

use super::Origin;
use crate::{
    model::{Location, Position, Span},
    state::{
        Effect, Kind, Number, Txn,
        effect::{
            Address, Holder, Patch,
            SequenceId::{Dead, Messages},
        },
        fact::{FactId, Note, Phase, Row, Status},
        store::id_of,
    },
};

impl Txn<'_> {
    /// Where the row's message is: with the row, or in its stream. `None` if the entry is gone.
    pub(in crate::state) fn message_of(
        &mut self,
        origin: &Origin,
        row: &Row,
    ) -> Option<(Address, Location)> {
        match self.facts().row_payload(row) {
            Some(payload) => Some((Address::Fact(FactId::Row(row.table, row.position)), payload)),
            None => {
                let entry = self.sequences().get(Messages(origin.key), row.position)?;
                Some((Address::Entry(Messages(origin.key), row.position), entry.payload))
            }
        }
    }

    /// The rows in `span`, but of a sorted set's only those of the member `id`.
    pub(in crate::state) fn rows_with_id(&self, table: Number, span: Span, id: &str) -> Vec<Row> {
        let rows = self.facts().rows(table, span);
        rows.filter(|row| row.member.as_ref().is_none_or(|member| id_of(member) == id))
            .cloned()
            .collect()
    }

    /// Takes a row that is about to stop being ready off its list.
    fn leave_list(&mut self, origin: &Origin, row: &Row) {
        if let (Kind::List, Phase::Ready { at }) = (origin.kind, row.status.phase) {
            self.delete_span(Messages(origin.key), at.only());
        }
    }

    /// Leases the row or makes it wait.
    pub(in crate::state) fn set_status(&mut self, origin: &Origin, row: &Row, status: Status) {
        self.leave_list(origin, row);
        self.open_window(row);
        self.emit(Effect::Patch(Patch::Status(row.table, row.position, status)));
    }

    /// Makes the row ready. In a list it goes before all others, so return the newest first.
    pub(in crate::state) fn make_ready(&mut self, origin: &Origin, row: &Row, status: Status) {
        let at = match origin.kind {
            // A Redis client may have held it while its entry was deleted.
            Kind::Stream if self.message_of(origin, row).is_none() => {
                return self.finish(origin, row);
            }
            Kind::List => self.beyond(origin.key, self.in_end(origin.key).other()),
            Kind::SortedSet => Position::new(0, row.position.seq),
            Kind::Stream => row.position,
        };
        self.set_status(origin, row, Status { phase: Phase::Ready { at }, ..status });
        if origin.kind == Kind::List {
            self.share_into_list(
                Address::Fact(FactId::Row(row.table, row.position)),
                origin.key,
                at,
            );
        }
    }

    /// Turns the row into a dead letter.
    pub(in crate::state) fn bury(
        &mut self,
        origin: &Origin,
        row: &Row,
        reason: &str,
        damaged: bool,
    ) {
        if let Some((from, _)) = self.message_of(origin, row) {
            self.state.traffic.died += 1;
            // After a seek, an entry can die a second time.
            if origin.kind == Kind::Stream {
                self.delete_span(Dead(row.table), row.position.only());
            }
            let (member, attempts) = (row.member.clone(), row.status.attempts);
            let note =
                Note { member, attempts, reason: reason.into(), died_ms: self.now_ms, damaged };
            self.emit(Effect::Move {
                from,
                to: Holder::Entry(Dead(row.table), row.position, Some(note)),
                keep: true,
            });
        }
        self.finish(origin, row);
    }

    /// Ends the row's life. The caller deletes the key if that was its last message.
    pub(in crate::state) fn finish(&mut self, origin: &Origin, row: &Row) {
        self.leave_list(origin, row);
        self.open_window(row);
        self.emit(Effect::Delete(FactId::Row(row.table, row.position)));
    }

    /// Deletes a row whose message is being removed by other means.
    pub(in crate::state) fn delete_row(&mut self, table: Number, position: Position) {
        if let Some(row) = self.facts().row(table, position).cloned() {
            self.open_window(&row);
            self.emit(Effect::Delete(FactId::Row(table, position)));
        }
    }
}

/// Sorts rows so that, made ready in this order, each list has its oldest message first.
pub(super) fn newest_first(rows: &mut [Row]) {
    rows.sort_unstable_by_key(|row| std::cmp::Reverse((row.table, row.position)));
}
