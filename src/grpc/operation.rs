//! The writes that are the same alone, in `Transact` and in `Pipeline`.

use tonic::{Request, Response};

use super::{Api, Reply, convert};
use crate::{
    broker::pubsub::Publication,
    model::{Reason, Result},
    proto::{self, nack_request::Action, schedule_item},
    state::{Due, Idempotent, Nack, NewId, Receipt, Schedule, Txn},
};

/// A reply repeats its request's ids, and must stay under 4 MiB.
const MAX_ID_BYTES: usize = 3 << 20;

pub trait Write: prost::Message + Sized {
    type Response: prost::Message + Default;

    /// How many messages, ids or receipts it has.
    fn count(&self) -> usize;

    /// The size of the ids that its reply may repeat.
    fn id_bytes(&self) -> usize {
        0
    }

    /// The key that it writes to and its idempotency key, which may be empty.
    fn idempotency(&self) -> (&str, &str) {
        ("", "")
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response>;

    /// Like `apply`, but a repeat under the same idempotency key gets the first response.
    fn apply_once(&self, txn: &mut Txn) -> Result<Self::Response> {
        let (key, token) = self.idempotency();
        once(txn, Some(key), token, self, |txn| self.apply(txn))
    }
}

/// Runs `write` unless `request` has been seen under `token`.
pub fn once<'a, C: AsMut<Txn<'a>>, R: prost::Message + Default>(
    context: &mut C,
    key: Option<&str>,
    token: &str,
    request: &impl prost::Message,
    write: impl FnOnce(&mut C) -> Result<R>,
) -> Result<R> {
    if token.is_empty() {
        return write(context);
    }
    let keyed =
        Idempotent::new(key.map(str::as_bytes), token.as_bytes(), &request.encode_to_vec())?;
    if let Some(first) = context.as_mut().recall(&keyed)? {
        return R::decode(&*first).map_err(|error| Reason::Corrupt.because(error.to_string()));
    }
    write(context).inspect(|response| context.as_mut().remember(&keyed, &response.encode_to_vec()))
}

pub fn check_id_bytes(bytes: usize) -> Result<()> {
    if bytes <= MAX_ID_BYTES {
        return Ok(());
    }
    Err(Reason::LimitExceeded.because(format!(
        "the reply could have {bytes} bytes of ids and the limit is 3 MiB; split the call"
    )))
}

impl Api {
    /// Serves a write that is a call by itself.
    pub(super) async fn write<W: Write>(&self, request: Request<W>) -> Reply<W::Response> {
        let (call, request) = self.begin(request)?;
        call.check_count(request.count())?;
        check_id_bytes(request.id_bytes())?;
        Ok(Response::new(call.run(move |visit| request.apply_once(visit)).await?))
    }
}

impl Write for proto::PushRequest {
    type Response = proto::PushResponse;

    fn count(&self) -> usize {
        self.messages.len()
    }

    fn idempotency(&self) -> (&str, &str) {
        (&self.key, &self.idempotency_key)
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        Ok(proto::PushResponse {
            length: txn.push(convert::key(&self.key)?, convert::end(self.end)?, &self.messages)?,
        })
    }
}

impl Write for proto::AppendRequest {
    type Response = proto::AppendResponse;

    fn count(&self) -> usize {
        self.messages.len()
    }

    fn idempotency(&self) -> (&str, &str) {
        (&self.key, &self.idempotency_key)
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        let id = convert::optional(&self.first_id).map(|id| convert::id(id, 0)).transpose()?;
        let first = txn.append(
            convert::key(&self.key)?,
            id.map_or(NewId::FromClock, NewId::Exactly),
            &self.messages,
        )?;
        let ids =
            (0..self.messages.len()).map(|n| first.step(n as i64).unwrap_or_default().to_text());
        Ok(proto::AppendResponse { ids: ids.collect() })
    }
}

impl Write for proto::ScheduleRequest {
    type Response = proto::ScheduleResponse;

    fn count(&self) -> usize {
        self.items.len()
    }

    fn id_bytes(&self) -> usize {
        self.items.iter().map(|item| item.id.len()).sum()
    }

    fn idempotency(&self) -> (&str, &str) {
        (&self.key, &self.idempotency_key)
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        let items = self.items.iter().map(|item| {
            let due = match item.due {
                None => Due::AfterMs(0),
                Some(schedule_item::Due::Delay(delay)) => {
                    Due::AfterMs(convert::duration_ms("delay", Some(delay))?.unwrap_or(0))
                }
                Some(schedule_item::Due::DeliverAt(at)) => {
                    Due::AtMs(convert::time_ms("deliver_at", at)?)
                }
            };
            Ok(Schedule { id: convert::optional(&item.id), due, message: item.message.as_ref() })
        });
        let items = items.collect::<Result<Vec<_>>>()?;
        Ok(proto::ScheduleResponse {
            ids: txn.schedule(convert::key(&self.key)?, &items, self.keep_existing)?,
        })
    }
}

impl Write for proto::CancelRequest {
    type Response = proto::CancelResponse;

    fn count(&self) -> usize {
        self.ids.len()
    }

    /// An id comes back once for each of the five states that it is found in.
    fn id_bytes(&self) -> usize {
        5 * self.ids.iter().map(String::len).sum::<usize>()
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        let mut found = txn.cancel(convert::key(&self.key)?, &self.ids)?;
        found.sort_unstable_by_key(|(which, state)| (*which, *state as u8));
        found.dedup();
        let cancelled = found.into_iter().map(|(which, state)| proto::Cancelled {
            id: self.ids[which].clone(),
            state: convert::state(state),
        });
        Ok(proto::CancelResponse { cancelled: cancelled.collect() })
    }
}

/// Parses `receipts`, lets `settle` act on them, and returns those that it found stale.
fn stale(
    receipts: &[String],
    settle: impl FnOnce(&[Receipt]) -> Result<Vec<usize>>,
) -> Result<Vec<String>> {
    let parsed =
        receipts.iter().map(|receipt| Receipt::parse(receipt)).collect::<Result<Vec<_>>>()?;
    Ok(settle(&parsed)?.into_iter().map(|which| receipts[which].clone()).collect())
}

impl Write for proto::AckRequest {
    type Response = proto::AckResponse;

    fn count(&self) -> usize {
        self.receipts.len()
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        Ok(proto::AckResponse { stale: stale(&self.receipts, |receipts| txn.ack(receipts))? })
    }
}

impl Write for proto::NackRequest {
    type Response = proto::NackResponse;

    fn count(&self) -> usize {
        self.receipts.len()
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        let nack = match self.action {
            Some(Action::Delay(delay)) => {
                Nack::DelayMs(convert::duration_ms("delay", Some(delay))?.unwrap_or(0))
            }
            Some(Action::Release(true)) => Nack::Release,
            Some(Action::Dead(true)) => Nack::Dead,
            _ => Nack::Backoff,
        };
        Ok(proto::NackResponse {
            stale: stale(&self.receipts, |receipts| txn.nack(receipts, nack, &self.reason))?,
        })
    }
}

impl Write for proto::ExtendRequest {
    type Response = proto::ExtendResponse;

    fn count(&self) -> usize {
        self.receipts.len()
    }

    fn apply(&self, txn: &mut Txn) -> Result<Self::Response> {
        let lease_ms = convert::lease_ms(self.lease)?;
        Ok(proto::ExtendResponse {
            stale: stale(&self.receipts, |receipts| txn.extend(receipts, lease_ms))?,
        })
    }
}

pub fn publication(request: &proto::PublishRequest) -> Result<std::sync::Arc<Publication>> {
    Ok(Publication::new(convert::required("channel", &request.channel)?, false, &request.messages))
}
