//! What becomes of a lease: an ack, a nack, an extension, or its running out.

use super::{Origin, Receipt, rows::newest_first};
use crate::{
    model::{Reason, Result, Right},
    state::{
        Due, Txn,
        fact::{Lease, Phase, Row, Status},
    },
    storage::Reserve,
};

/// A longer reason is cut, not refused: a long stack trace must not keep a worker from nacking.
const MAX_REASON_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nack {
    Backoff,
    DelayMs(u64),
    /// Ready at once, with no attempt charged.
    Release,
    Dead,
    /// The payload failed its checksum.
    Damaged,
}

/// Each of these returns which of its receipts were stale. In a transaction, a stale one is an error.
impl Txn<'_> {
    pub fn ack(&mut self, receipts: &[Receipt]) -> Result<Vec<usize>> {
        self.settle(receipts, true, 0, |txn, origin, row| {
            txn.state.traffic.acked += 1;
            txn.finish(origin, row)
        })
    }

    pub fn nack(&mut self, receipts: &[Receipt], nack: Nack, reason: &str) -> Result<Vec<usize>> {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        self.settle(receipts, true, reason.len(), |txn, origin, row| {
            txn.state.traffic.nacked += 1;
            txn.give_back(origin, row, nack, reason)
        })
    }

    /// Renews leases for `length_ms`, or for the length that each had.
    pub fn extend(&mut self, receipts: &[Receipt], length_ms: Option<u64>) -> Result<Vec<usize>> {
        self.settle(receipts, false, 0, |txn, origin, row| {
            let old = if let Phase::Leased(lease) = row.status.phase { lease } else { None };
            let length_ms =
                length_ms.or(old.map(|old| old.length_ms)).unwrap_or(origin.policy.lease_ms);
            txn.renew(origin, row, txn.new_lease(length_ms, old.map(|old| old.session)));
        })
    }

    /// Calls `step` for each receipt that works. `uses_up` says whether it then stops working.
    fn settle(
        &mut self,
        receipts: &[Receipt],
        uses_up: bool,
        bytes_each: usize,
        step: impl Fn(&mut Self, &Origin, &Row),
    ) -> Result<Vec<usize>> {
        let runs = || receipts.chunk_by(|a, b| a.table == b.table);
        for key in runs().filter_map(|run| self.facts().key_of(run[0].table)) {
            self.rights.check(Right::Consume, &key.name).map_err(|_| {
                Reason::PermissionDenied.because(
                    "this token has no consume right on a receipt's source; use one that has",
                )
            })?;
        }
        self.claim(Reserve::Consumer, receipts.len(), receipts.len() * bytes_each)?;
        if self.is_rehearsal() {
            return self.rehearse_settling(receipts, uses_up).map(|()| Vec::new());
        }

        // Backwards, so that messages given back together return to a list in their order.
        let (mut stale, mut which) = (Vec::new(), receipts.len());
        for run in runs().rev() {
            let origin = self.origin_of(run[0].table);
            for receipt in run.iter().rev() {
                which -= 1;
                if uses_up {
                    self.forget_overrun(receipt);
                }
                match (&origin, self.row_of(receipt).cloned()) {
                    (Some(origin), Some(row)) => step(self, origin, &row),
                    _ => stale.push(which),
                }
            }
            self.delete_key_if_empty(run[0].table);
        }
        stale.reverse();
        Ok(stale)
    }

    fn rehearse_settling(&mut self, receipts: &[Receipt], uses_up: bool) -> Result<()> {
        for receipt in receipts {
            if self.row_of(receipt).is_none() || self.mode.has_used_up(receipt) {
                // The consumer has been told, so what it overran no longer fills its window.
                self.forget_overrun(receipt);
                return Err(Reason::StaleReceipt.because(format!(
                    "the receipt {} is stale, so nothing was done; drop that message and go on",
                    receipt.to_text()
                )));
            }
            if uses_up {
                self.mode.use_up(*receipt);
            }
        }
        Ok(())
    }

    fn row_of(&self, receipt: &Receipt) -> Option<&Row> {
        let row = self.facts().row(receipt.table, receipt.position)?;
        (receipt.token != 0 && row.status.token == receipt.token).then_some(row)
    }

    pub(in crate::state) fn give_back(
        &mut self,
        origin: &Origin,
        row: &Row,
        nack: Nack,
        reason: &str,
    ) {
        let Status { attempts, token, .. } = row.status;
        let status = Status { token: 0, ..row.status };
        let delay_ms = match nack {
            Nack::Release => {
                return self.make_ready(
                    origin,
                    row,
                    Status { attempts: attempts.saturating_sub(1), ..status },
                );
            }
            Nack::Dead | Nack::Damaged => {
                return self.bury(origin, row, reason, nack == Nack::Damaged);
            }
            _ if origin.policy.is_last_attempt(attempts) => {
                return self.bury(origin, row, reason, false);
            }
            Nack::Backoff => origin.policy.backoff_after(attempts, token),
            Nack::DelayMs(delay_ms) => delay_ms,
        };
        match delay_ms {
            0 => self.make_ready(origin, row, status),
            _ => {
                let phase = Phase::Waiting { until_ms: self.due_ms(Due::AfterMs(delay_ms)) };
                self.set_status(origin, row, Status { phase, ..status });
            }
        }
    }

    pub(in crate::state) fn renew(&mut self, origin: &Origin, row: &Row, lease: Lease) {
        self.set_status(origin, row, Status { phase: Phase::Leased(Some(lease)), ..row.status });
    }

    /// When a lease really ends. A restart gives it its full length again, and an open session
    /// keeps it alive up to the policy's maximum; both are written down only as it would run out.
    pub(super) fn lease_end_ms(&self, origin: &Origin, row: &Row, lease: Lease) -> u64 {
        let kept_alive_ms = match self.state.sessions.is_open(lease.session) {
            true => (self.now_ms + lease.length_ms)
                .min(row.status.delivered_ms + origin.policy.max_lease_ms),
            false => 0,
        };
        lease.until_ms.max(self.state.started_ms + lease.length_ms).max(kept_alive_ms)
    }

    /// Deals with rows whose lease or wait has reached its end. A lease that runs out leaves its
    /// receipt working until the message is delivered again.
    pub(in crate::state) fn expire_rows(&mut self, mut rows: Vec<Row>) {
        newest_first(&mut rows);
        for run in rows.chunk_by(|a, b| a.table == b.table) {
            let origin = self.origin_of(run[0].table).expect("orphans have been swept");
            for row in run {
                if let Phase::Leased(Some(lease)) = row.status.phase {
                    let until_ms = self.lease_end_ms(&origin, row, lease);
                    if until_ms > self.now_ms {
                        self.renew(&origin, row, Lease { until_ms, ..lease });
                        continue;
                    }
                    self.state.traffic.expired += 1;
                    self.note_overrun(lease.session, row);
                    if origin.policy.is_last_attempt(row.status.attempts) {
                        self.bury(&origin, row, "the lease ran out", false);
                        continue;
                    }
                }
                self.make_ready(&origin, row, row.status);
            }
        }
    }
}
