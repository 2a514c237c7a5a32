//! Looking at a source without changing it.

use super::MessageId;
use crate::{
    model::{Budget, Name, Policy, Position, Result, Right, Source, Span},
    state::{
        Kind, Number, Txn,
        effect::SequenceId::{Dead, Messages},
        fact::{Phase, Row},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageState {
    Scheduled,
    Ready,
    Leased,
    Waiting,
    Dead,
}

impl From<Phase> for MessageState {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Leased(_) => Self::Leased,
            Phase::Waiting { .. } => Self::Waiting,
            Phase::Ready { .. } => Self::Ready,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Counts {
    pub scheduled: u64,
    pub ready: u64,
    pub leased: u64,
    pub waiting: u64,
    pub dead: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceDetails {
    pub group: Option<Name>,
    pub counts: Counts,
    pub policy: Policy,
    pub consumers: Vec<ConsumerDetails>,
    pub consumer_count: usize,
    /// A group's cursor, and how many entries follow it.
    pub progress: Option<(Position, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConsumerDetails {
    pub name: Name,
    pub leased: usize,
    pub seen_ms: u64,
}

/// A message that was delivered and is not finished.
#[derive(Clone, Debug, PartialEq)]
pub struct Pending {
    pub position: Position,
    pub id: MessageId,
    pub state: MessageState,
    /// Set while leased.
    pub consumer: Option<Name>,
    pub attempts: u32,
    pub delivered_ms: u64,
    pub until_ms: Option<u64>,
}

impl Txn<'_> {
    /// Names as many consumers as `consumers_left` allows.
    pub(in crate::state) fn describe_source(
        &mut self,
        number: Number,
        consumers_left: &mut usize,
    ) -> SourceDetails {
        let origin = self.origin_of(number).expect("the source exists");
        let progress = (origin.kind == Kind::Stream).then(|| {
            let after = self.cursor(number).after;
            (after, self.sequences().count(Messages(origin.key), after.above()))
        });
        let (listed, dead) =
            (self.sequences().len(Messages(number)), self.sequences().len(Dead(number)));
        let (table, due) = (self.facts().table(number), self.due_count(number));
        let counts = Counts {
            scheduled: self.facts().set(number).map_or(0, |set| set.len() - due) as u64,
            ready: match origin.kind {
                Kind::List => listed,
                _ => (table.ready() + due) as u64 + progress.map_or(0, |(_, lag)| lag),
            },
            leased: table.leased() as u64,
            waiting: table.waiting() as u64,
            dead,
        };
        let consumers =
            self.facts().consumers(number).take(*consumers_left).map(|consumer| ConsumerDetails {
                name: consumer.name.clone(),
                leased: table.held(consumer.number).positions.len(),
                seen_ms: consumer.seen_ms,
            });
        let consumers: Vec<_> = consumers.collect();
        *consumers_left -= consumers.len();
        SourceDetails {
            group: origin.source.group,
            counts,
            policy: origin.policy,
            consumers,
            consumer_count: table.consumers(),
            progress,
        }
    }

    /// The pending messages in `span`, or those of them that `consumer` holds. Also says whether
    /// more follow.
    pub fn pending(
        &mut self,
        source: &Source,
        consumer: Option<&[u8]>,
        span: Span,
        mut budget: Budget,
    ) -> Result<(Vec<Pending>, bool)> {
        let Some(origin) = self.origin(source, Right::Read)? else { return Ok(Default::default()) };
        let facts = self.facts();
        let rows: Box<dyn Iterator<Item = &Row>> = match consumer
            .map(|name| facts.consumer(origin.table, name))
        {
            None => Box::new(facts.rows(origin.table, span)),
            Some(Some(consumer)) => Box::new(facts.held_rows(origin.table, consumer.number, span)),
            Some(None) => return Ok(Default::default()),
        };
        let mut page = Vec::new();
        for row in rows {
            let (consumer, until_ms) = match row.status.phase {
                Phase::Leased(lease) => (
                    facts.consumer_name(row.status.consumer).cloned(),
                    lease.map(|lease| self.lease_end_ms(&origin, row, lease)),
                ),
                Phase::Waiting { until_ms } => (None, Some(until_ms)),
                Phase::Ready { .. } => (None, None),
            };
            if !budget
                .admit([&consumer, &row.member].into_iter().flatten().map(|name| name.len()).sum())
            {
                return Ok((page, true));
            }
            page.push(Pending {
                position: row.position,
                id: MessageId::new(origin.kind, row.position, row.member.as_ref()),
                state: row.status.phase.into(),
                consumer,
                attempts: row.status.attempts,
                delivered_ms: row.status.delivered_ms,
                until_ms,
            });
        }
        Ok((page, false))
    }
}
