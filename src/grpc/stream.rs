//! `StreamService`.

use std::time::Duration;

use tonic::{Request, Response};

use super::{
    Api, Reply,
    call::{Call, HEARTBEAT, Replies, ReplySource},
    convert, policy,
};
use crate::{
    broker::Payloads,
    model::{Budget, End, Name, Position, Reason, Result},
    proto::{self, stream_service_server::StreamService},
    state::{After, Batch, Entry, Trimmed},
};

/// Each stream's key comes back in the reply, and all of them must leave room for the entries.
const MAX_READ_KEY_BYTES: usize = 128 << 10;

async fn entries(
    entries: Vec<Entry>,
    payloads: Payloads,
    as_text: bool,
) -> Result<Vec<proto::Entry>> {
    let entries = convert::with_payloads(entries, payloads, |entry| entry.payload).await?;
    entries
        .map(|(entry, payload)| {
            let id = entry.position.to_text();
            Ok(proto::Entry {
                message: Some(convert::message(payload.message(|| id.clone())?, as_text)),
                id,
            })
        })
        .collect()
}

async fn stream_batch(
    key: String,
    batch: Batch,
    payloads: Payloads,
    as_text: bool,
) -> Result<proto::StreamBatch> {
    let cursor = Some(proto::Cursor { key, after: batch.cursor.to_text() });
    Ok(proto::StreamBatch {
        cursor,
        entries: entries(batch.entries, payloads, as_text).await?,
        trimmed: batch.trimmed,
    })
}

struct Tail {
    key: String,
    after: After,
    as_text: bool,
}

impl Tail {
    async fn read(
        &mut self,
        call: &Call,
        wait: Duration,
        budget: Budget,
    ) -> Result<proto::TailResponse> {
        let mut cursor = [(Name::new(&self.key), self.after)];
        let (mut batches, payloads) =
            call.wait_for(wait, move |txn| txn.read(&mut cursor, budget)).await?;
        let batch = batches.remove(0);
        self.after = After::Id(batch.cursor);
        Ok(proto::TailResponse {
            batch: Some(stream_batch(self.key.clone(), batch, payloads, self.as_text).await?),
        })
    }
}

impl ReplySource for Tail {
    type Reply = proto::TailResponse;

    async fn next(&mut self, call: &Call) -> Result<Option<Self::Reply>> {
        self.read(call, HEARTBEAT, call.budget(0, 1_000)).await.map(Some)
    }
}

#[tonic::async_trait]
impl StreamService for Api {
    async fn append(&self, request: Request<proto::AppendRequest>) -> Reply<proto::AppendResponse> {
        self.write(request).await
    }

    async fn range(
        &self,
        request: Request<proto::StreamServiceRangeRequest>,
    ) -> Reply<proto::StreamServiceRangeResponse> {
        let (call, request) = self.begin(request)?;
        let (key, budget) = (convert::key(&request.key)?, call.budget(request.max, 100));
        let from = if request.reverse { End::Right } else { End::Left };
        let bound = |id: &str, none: Position| {
            convert::optional(id).map_or(Ok(none), |id| convert::id(id, none.seq))
        };
        let (start, end) = convert::page(&request.page_token, from)?.into_inner();
        let span = start.max(bound(&request.start, Position::MIN)?)
            ..=end.min(bound(&request.end, Position::MAX)?);

        let (((page, more), length), payloads) = call
            .read(|txn| Ok((txn.stream_range(key, span, from, budget)?, txn.stream_len(key)?)))
            .await?;
        let next_page_token =
            convert::next_page_token(page.last().map(|entry| entry.position), more);
        let entries = entries(page, payloads, request.as_text).await?;
        Ok(Response::new(proto::StreamServiceRangeResponse { entries, length, next_page_token }))
    }

    async fn read(&self, request: Request<proto::ReadRequest>) -> Reply<proto::ReadResponse> {
        let (call, request) = self.begin(request)?;
        convert::key(request.streams.first().map_or("", |cursor| &cursor.key))?;
        if request.streams.iter().map(|cursor| cursor.key.len() + 64).sum::<usize>()
            > MAX_READ_KEY_BYTES
        {
            Err(Reason::LimitExceeded
                .because("the cursors take more than 128 KiB; read fewer streams at once"))?;
        }
        let cursors = request.streams.iter().map(|cursor| {
            Ok((Name::new(convert::key(&cursor.key)?), convert::after(&cursor.after)?))
        });
        let (mut cursors, budget) =
            (cursors.collect::<Result<Vec<_>>>()?, call.budget(request.max, 100));

        let (batches, payloads) =
            call.wait(request.wait, move |txn| txn.read(&mut cursors, budget)).await?;
        let mut streams = Vec::with_capacity(batches.len());
        for (cursor, batch) in request.streams.into_iter().zip(batches) {
            streams.push(stream_batch(cursor.key, batch, payloads.clone(), request.as_text).await?);
        }
        Ok(Response::new(proto::ReadResponse { streams }))
    }

    type TailStream = Replies<proto::TailResponse>;

    async fn tail(&self, request: Request<proto::TailRequest>) -> Reply<Self::TailStream> {
        let (call, request) = self.begin(request)?;
        convert::key(&request.key)?;
        let mut tail = Tail {
            after: convert::after(&request.after)?,
            key: request.key,
            as_text: request.as_text,
        };
        let confirmation = tail.read(&call, Duration::ZERO, Budget::count(0)).await?;
        Ok(call.stream(confirmation, tail))
    }

    async fn delete(&self, request: Request<proto::DeleteRequest>) -> Reply<proto::DeleteResponse> {
        let (call, request) = self.begin(request)?;
        call.check_count(request.ids.len())?;
        let (key, ids) =
            (convert::key(&request.key)?, request.ids.iter().map(|id| convert::id(id, 0)));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        Ok(Response::new(proto::DeleteResponse {
            deleted: call.run(|txn| txn.delete_entries(key, &ids)).await?,
        }))
    }

    async fn trim(&self, request: Request<proto::TrimRequest>) -> Reply<proto::TrimResponse> {
        let (call, request) = self.begin(request)?;
        let (key, keep) =
            (convert::key(&request.key)?, policy::retention(request.keep.unwrap_or_default())?);
        let min_id = convert::optional(&request.min_id).map(|id| convert::id(id, 0)).transpose()?;
        if keep.keeps_everything() && min_id.is_none() {
            convert::invalid("the request does not say what to keep; give a limit or min_id")?;
        }
        let min_id = min_id.unwrap_or_default();
        let Trimmed { removed, unfinished } = call.run(|txn| txn.trim(key, keep, min_id)).await?;
        Ok(Response::new(proto::TrimResponse { removed, unfinished }))
    }

    async fn set_retention(
        &self,
        request: Request<proto::SetRetentionRequest>,
    ) -> Reply<proto::SetRetentionResponse> {
        let (call, request) = self.begin(request)?;
        let (key, retention) = (
            convert::key(&request.key)?,
            policy::retention(request.retention.unwrap_or_default())?,
        );
        let retention = Some(retention).filter(|retention| !retention.keeps_everything());
        let Trimmed { removed, unfinished } =
            call.run(|txn| txn.set_retention(key, retention)).await?;
        Ok(Response::new(proto::SetRetentionResponse { removed, unfinished }))
    }

    async fn create_group(
        &self,
        request: Request<proto::CreateGroupRequest>,
    ) -> Reply<proto::CreateGroupResponse> {
        let (call, request) = self.begin(request)?;
        let (key, group) =
            (convert::key(&request.key)?, convert::required("group", &request.group)?);
        let after = convert::after(&request.after)?;
        call.run(|txn| txn.create_group(key, group, after, None)).await?;
        Ok(Response::new(proto::CreateGroupResponse {}))
    }

    async fn seek(&self, request: Request<proto::SeekRequest>) -> Reply<proto::SeekResponse> {
        let (call, request) = self.begin(request)?;
        let (key, group) =
            (convert::key(&request.key)?, convert::required("group", &request.group)?);
        let after = convert::after(&request.after)?;
        call.run(|txn| txn.seek(key, group, after, None)).await?;
        Ok(Response::new(proto::SeekResponse {}))
    }

    async fn delete_group(
        &self,
        request: Request<proto::DeleteGroupRequest>,
    ) -> Reply<proto::DeleteGroupResponse> {
        let (call, request) = self.begin(request)?;
        let (key, group) =
            (convert::key(&request.key)?, convert::required("group", &request.group)?);
        Ok(Response::new(proto::DeleteGroupResponse {
            deleted: call.run(|txn| txn.delete_group(key, group)).await?,
        }))
    }
}
