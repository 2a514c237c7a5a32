//! `BatchService`.

use std::sync::Arc;

use futures_util::StreamExt;
use tokio::sync::{Semaphore, mpsc};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Reply,
    call::{Call, Replies, received},
    convert::invalid,
    operation::{self, Write},
};
use crate::{
    broker::{Pending, Visit},
    model::{Error, Result},
    proto::{
        self, Operation, OperationResult, batch_service_server::BatchService,
        operation::Request as Op, operation_result::Response as Outcome,
    },
    state::Txn,
};

/// A reply must stay under 4 MiB, so its errors past this much text have only a code and a reason.
const MAX_SENTENCE_BYTES: usize = 128 << 10;

/// Evaluates `$write` with `$request` bound to the operation's [`Write`] and `$wrap` to the variant
/// for its response, or `$publish` for a publish.
macro_rules! dispatch {
    ($op:expr, |$request:ident, $wrap:ident| $write:expr, $publish:expr) => {
        dispatch!(@arms $op, $request, $wrap, $write, $publish, Push Append Schedule Cancel Ack Nack Extend)
    };
    (@arms $op:expr, $request:ident, $wrap:ident, $write:expr, $publish:expr, $($variant:ident)*) => {
        match $op {
            $(Op::$variant($request) => {
                let $wrap = Outcome::$variant;
                $write
            })*
            Op::Publish($request) => $publish,
        }
    };
}

fn requests(operations: &[Operation]) -> impl Iterator<Item = &Op> {
    operations.iter().filter_map(|operation| operation.request.as_ref())
}

/// Refuses a batch that is too large, and returns how many items it has.
fn check(call: &Call, operations: &[Operation]) -> Result<usize> {
    let (mut count, mut id_bytes) = (0, 0);
    for op in requests(operations) {
        let own = dispatch!(
            op,
            |request, _wrap| (request.count(), request.id_bytes()),
            (request.messages.len(), 0)
        );
        (count, id_bytes) = (count + own.0.max(1), id_bytes + own.1);
    }
    let count = count.max(operations.len());
    call.check_count(count)?;
    operation::check_id_bytes(id_bytes).map(|()| count)
}

fn apply(operation: &Operation, visit: &mut Visit) -> Result<Outcome> {
    let Some(op) = &operation.request else {
        return invalid("an operation is empty; set one of its fields");
    };
    dispatch!(op, |request, wrap| request.apply_once(visit).map(wrap), {
        let receivers = visit.publish(operation::publication(request)?)?;
        Ok(Outcome::Publish(proto::PublishResponse { receivers }))
    })
}

fn transact(
    request: &proto::TransactRequest,
    visit: &mut Visit,
) -> Result<proto::TransactResponse> {
    let results = Txn::atomically(visit, |visit| {
        let results = request.operations.iter().enumerate().map(|(n, operation)| {
            match apply(operation, visit) {
                Ok(outcome) => Ok(OperationResult { response: Some(outcome) }),
                Err(error) => Err(Error { message: format!("operation {n}: {error}"), ..error }),
            }
        });
        results.collect()
    });
    Ok(proto::TransactResponse { results: results? })
}

/// Runs each operation as a transaction of its own. Also returns how many items there were.
async fn submit(
    call: &Call,
    request: proto::PipelineRequest,
) -> Result<(Pending<proto::PipelineResponse>, usize)> {
    let count = check(call, &request.operations)?;
    let run = |visit: &mut Visit| {
        let mut sentence_bytes = 0;
        let results = request.operations.iter().map(|operation| {
            let outcome = apply(operation, visit).unwrap_or_else(|mut error| {
                sentence_bytes += error.message.len();
                if sentence_bytes > MAX_SENTENCE_BYTES {
                    error.message.clear();
                }
                Outcome::Error(error.into())
            });
            visit.commit();
            OperationResult { response: Some(outcome) }
        });
        proto::PipelineResponse { results: results.collect() }
    };
    Ok((call.broker.submit(&call.rights, run).await?.without_payloads(), count))
}

#[tonic::async_trait]
impl BatchService for Api {
    async fn transact(
        &self,
        request: Request<proto::TransactRequest>,
    ) -> Reply<proto::TransactResponse> {
        let (call, request) = self.begin(request)?;
        check(&call, &request.operations)?;
        let is_keyed =
            |op: &Op| dispatch!(op, |_write, _wrap| !_write.idempotency().1.is_empty(), false);
        if requests(&request.operations).any(is_keyed) {
            invalid(
                "an operation has an idempotency key; give one to the whole transaction instead",
            )?;
        }
        let once = |visit: &mut Visit| {
            operation::once(visit, None, &request.idempotency_key, &request, |visit| {
                transact(&request, visit)
            })
        };
        Ok(Response::new(call.run(once).await?))
    }

    type PipelineStream = Replies<proto::PipelineResponse>;

    async fn pipeline(
        &self,
        request: Request<Streaming<proto::PipelineRequest>>,
    ) -> Reply<Self::PipelineStream> {
        let (call, mut requests) = self.begin(request)?;
        let broker = call.broker.clone();
        // Requests are read ahead of their replies, up to this many items.
        let ahead = Arc::new(Semaphore::new(2 * broker.limits.call_messages));
        let (sender, submitted) = mpsc::channel(broker.limits.call_messages);
        tokio::spawn(async move {
            let mut next = async || -> Result<Option<_>, Status> {
                let request = tokio::select! {
                    biased;
                    stopped = call.broker.stopping() => Err(stopped)?,
                    request = requests.message() => request?,
                };
                let Some(request) = request else { return Ok(None) };
                let (pending, count) = submit(&call, request).await?;
                Ok(Some((pending, ahead.clone().acquire_many_owned(count as u32).await)))
            };
            while let Some(item) = next().await.transpose() {
                let failed = item.is_err();
                if sender.send(item).await.is_err() || failed {
                    return;
                }
            }
        });
        let replies = received(submitted).then(move |item| {
            let broker = broker.clone();
            async move {
                let (pending, _room) = item?;
                Ok(broker.durable(pending).await?.0)
            }
        });
        Ok(Response::new(replies.boxed()))
    }
}
