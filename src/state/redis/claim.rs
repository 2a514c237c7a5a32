//! Taking pending entries over, and giving them up, by id.

use super::group::{Handed, Holder};
use crate::{
    model::{Budget, Limits, Position, Result},
    state::{
        Effect, Nack, Txn,
        delivery::Origin,
        effect::{Patch, SequenceId::Messages},
        fact::Cursor,
    },
    storage::Reserve,
};

/// A sweep looks at this many rows for each that it may return.
const LOOKS_PER_ENTRY: usize = 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Claim<'a> {
    pub key: &'a [u8],
    pub group: &'a [u8],
    pub consumer: &'a [u8],
    pub min_idle_ms: u64,
    /// Whether the entries are not sent, so that no attempt is charged.
    pub ids_only: bool,
    /// Whether an entry that is not pending becomes so.
    pub force: bool,
    pub attempts: Option<u32>,
    pub delivered_ms: Option<u64>,
    /// The group's cursor is moved up to this.
    pub last_id: Position,
}

/// What a sweep for idle entries did.
#[derive(Debug, Default)]
pub struct Swept {
    pub claimed: Vec<Handed>,
    /// No longer pending, since their entries are gone.
    pub deleted: Vec<Position>,
    pub next: Option<Position>,
}

/// Why a consumer gives an entry up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It did not try, so no attempt is charged.
    None,
    Passing,
    Fatal,
}

#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub failure: Failure,
    pub attempts: Option<u32>,
    /// Whether an entry that is not pending becomes so.
    pub force: bool,
}

/// What claiming one id comes to.
enum Outcome {
    Claimed(Handed),
    Deleted,
    Passed,
}

impl Txn<'_> {
    pub fn claim_ids(
        &mut self,
        claim: Claim,
        ids: &[Position],
        budget: Budget,
    ) -> Result<Vec<Handed>> {
        let origin = self.consumed_group(claim.key, claim.group)?;
        Limits::check_name("consumer", claim.consumer)?;
        self.claim(Reserve::Consumer, ids.len(), 0)?;
        let cursor = self.cursor(origin.table);
        if claim.last_id > cursor.after {
            let cursor = Cursor { after: claim.last_id, ..cursor };
            self.emit(Effect::Patch(Patch::Cursor(origin.table, cursor)));
        }
        Ok(self.claim_each(&origin, claim, ids, budget).claimed)
    }

    /// Claims idle entries, from the id `start` on.
    pub fn sweep_idle(&mut self, claim: Claim, start: Position, budget: Budget) -> Result<Swept> {
        let origin = self.consumed_group(claim.key, claim.group)?;
        Limits::check_name("consumer", claim.consumer)?;
        let looks = budget.messages.saturating_mul(LOOKS_PER_ENTRY);
        let rows = self.facts().rows(origin.table, start..=Position::MAX);
        let mut ids: Vec<_> = rows.map(|row| row.position).take(looks.saturating_add(1)).collect();
        let beyond = if ids.len() > looks { ids.pop() } else { None };
        self.claim(Reserve::Consumer, ids.len().min(budget.messages), 0)?;
        let swept = self.claim_each(&origin, claim, &ids, budget);
        Ok(Swept { next: swept.next.or(beyond), ..swept })
    }

    fn claim_each(
        &mut self,
        origin: &Origin,
        claim: Claim,
        ids: &[Position],
        mut budget: Budget,
    ) -> Swept {
        let (mut swept, mut holder) = (Swept::default(), None);
        for (done, &id) in ids.iter().enumerate() {
            let outcome = self.try_claim(origin, claim, id);
            let admitted = match &outcome {
                Outcome::Claimed(Handed { payload: Some(payload), .. }) if !claim.ids_only => {
                    budget.admit(payload.len as usize)
                }
                Outcome::Passed => budget.messages > 0,
                _ => budget.admit(0),
            };
            if !admitted {
                swept.next = Some(id);
                break;
            }
            match outcome {
                Outcome::Claimed(entry) => {
                    let holder = holder.get_or_insert_with(|| Holder {
                        delivered_ms: claim.delivered_ms.unwrap_or(self.now_ms),
                        ..self.holder(origin, claim.consumer, ids.len() - done)
                    });
                    let charged = entry.attempts.saturating_add((!claim.ids_only).into());
                    let size = entry.payload.map_or(0, |payload| payload.len);
                    self.hold(origin, holder, (id, size), claim.attempts.unwrap_or(charged));
                    swept.claimed.push(entry);
                }
                Outcome::Deleted => {
                    self.delete_row(origin.table, id);
                    swept.deleted.push(id);
                }
                Outcome::Passed => {}
            }
        }
        self.holder(origin, claim.consumer, 0);
        self.state.traffic.delivered += swept.claimed.len() as u64;
        swept
    }

    fn try_claim(&mut self, origin: &Origin, claim: Claim, id: Position) -> Outcome {
        let Some(row) = self.facts().row(origin.table, id).cloned() else {
            let entry = self.sequences().get(Messages(origin.key), id).filter(|_| claim.force);
            return entry.map_or(Outcome::Passed, |entry| {
                Outcome::Claimed(Handed { attempts: 1, ..Handed::new(id, entry.payload) })
            });
        };
        match self.message_of(origin, &row) {
            None => Outcome::Deleted,
            Some(_) if !row.is_idle(claim.min_idle_ms, self.now_ms) => Outcome::Passed,
            Some((_, payload)) => Outcome::Claimed(self.handed(&row, Some(payload))),
        }
    }

    /// Gives up pending entries, and returns how many. With a policy that is a nack. With none they
    /// stay pending, held by nobody, for whoever claims next.
    pub fn release_ids(
        &mut self,
        key: &[u8],
        group: &[u8],
        ids: &[Position],
        release: Release,
    ) -> Result<usize> {
        let origin = self.consumed_group(key, group)?;
        self.claim(Reserve::Consumer, 3 * ids.len(), 0)?;
        let (mut nobody, mut released) = (None, 0);
        for &id in ids {
            let (size, old) = match self.facts().row(origin.table, id) {
                Some(row) => (row.size, row.status.attempts),
                None => match self.sequences().get(Messages(origin.key), id) {
                    Some(entry) if release.force => (entry.payload.len, 0),
                    _ => continue,
                },
            };
            let has_policy = self.has_policy(&origin);
            let attempts = release.attempts.unwrap_or(match release.failure {
                Failure::None => old.saturating_sub(1),
                Failure::Fatal if !has_policy => u32::MAX,
                _ => old,
            });
            let nobody = nobody.get_or_insert_with(|| Holder::nobody(self.draw(ids.len())));
            self.hold(&origin, nobody, (id, size), attempts);
            if has_policy {
                let row = self.facts().row(origin.table, id).cloned().expect("it is pending");
                match release.failure {
                    Failure::None => self.make_ready(&origin, &row, row.status),
                    Failure::Passing => self.give_back(&origin, &row, Nack::Backoff, "XNACK FAIL"),
                    Failure::Fatal => self.give_back(&origin, &row, Nack::Dead, "XNACK FATAL"),
                }
            }
            released += 1;
        }
        self.state.traffic.nacked += released as u64;
        Ok(released)
    }
}
