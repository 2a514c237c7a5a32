//! `AdminService`.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tonic::{Request, Response};

use super::{
    Api, Reply,
    call::{Call, Replies, ReplySource},
    convert,
};
use crate::{
    broker::{
        Backup,
        gate::Gate,
        metrics::{Backlog, Status, Survey},
    },
    model::{Error, Name, Position, Reason, Result},
    proto::{self, admin_service_server::AdminService},
    state::{Counts, KeySummary, Kind, SourceDetails},
};

const BACKUP_PIECE_BYTES: u32 = 256 << 10;
/// A backup's client may pause for this many times the stall timeout, as it must to sync a file.
const BACKUP_PATIENCE: u32 = 12;

impl From<Counts> for proto::Counts {
    fn from(Counts { scheduled, ready, leased, waiting, dead }: Counts) -> Self {
        Self { scheduled, ready, leased, waiting, dead }
    }
}

impl From<KeySummary> for proto::KeySummary {
    fn from(summary: KeySummary) -> Self {
        let key_type = match summary.kind {
            Kind::List => proto::KeyType::List,
            Kind::SortedSet => proto::KeyType::DelayedSet,
            Kind::Stream => proto::KeyType::Stream,
        };
        Self { key: summary.name.to_text(), r#type: key_type.into(), length: summary.length }
    }
}

impl From<SourceDetails> for proto::SourceDetails {
    fn from(source: SourceDetails) -> Self {
        let consumers = source.consumers.iter().map(|consumer| proto::ConsumerDetails {
            name: consumer.name.to_text(),
            leased: consumer.leased as u64,
            seen_at: convert::timestamp(consumer.seen_ms),
        });
        Self {
            group: source.group.as_ref().map(Name::to_text).unwrap_or_default(),
            counts: Some(source.counts.into()),
            policy: Some(source.policy.into()),
            consumers: consumers.collect(),
            consumer_count: source.consumer_count as u64,
            cursor: source.progress.map(|(cursor, _)| cursor.to_text()).unwrap_or_default(),
            lag: source.progress.map_or(0, |(_, lag)| lag),
        }
    }
}

#[tonic::async_trait]
impl AdminService for Api {
    async fn list_keys(
        &self,
        request: Request<proto::ListKeysRequest>,
    ) -> Reply<proto::ListKeysResponse> {
        let (call, request) = self.begin(request)?;
        let (pattern, after) =
            (convert::pattern(&request.pattern)?, convert::name_page(&request.page_token)?);
        let max = convert::names_per_page(request.max);
        let (keys, last) =
            call.run(|txn| Ok(txn.list_keys(pattern, after.as_deref(), max))).await?;
        let keys = keys.into_iter().map(Into::into).collect();
        Ok(Response::new(proto::ListKeysResponse {
            keys,
            next_page_token: convert::next_name_token(last.as_ref()),
        }))
    }

    async fn describe_key(
        &self,
        request: Request<proto::DescribeKeyRequest>,
    ) -> Reply<proto::DescribeKeyResponse> {
        let (call, request) = self.begin(request)?;
        let key = convert::key(&request.key)?;
        let details = call.run(|txn| txn.describe_key(key)).await?;
        Ok(Response::new(proto::DescribeKeyResponse {
            summary: Some(details.summary.into()),
            bytes: details.bytes,
            sources: details.sources.into_iter().map(Into::into).collect(),
            stream: details.stream.map(|(stream, first_id)| proto::StreamDetails {
                first_id: first_id.map(Position::to_text).unwrap_or_default(),
                last_id: stream.tally.last_id.to_text(),
                entries_added: stream.tally.entries_added,
                retention: stream.retention.map(Into::into),
                unfinished_removed: stream.tally.unfinished_removed,
                group_count: details.group_count as u64,
            }),
        }))
    }

    async fn delete_key(
        &self,
        request: Request<proto::DeleteKeyRequest>,
    ) -> Reply<proto::DeleteKeyResponse> {
        let (call, request) = self.begin(request)?;
        let key = convert::key(&request.key)?;
        Ok(Response::new(proto::DeleteKeyResponse {
            deleted: call.run(|txn| txn.delete_key(key)).await?,
        }))
    }

    async fn status(&self, request: Request<proto::StatusRequest>) -> Reply<proto::StatusResponse> {
        let (call, _) = self.begin(request)?;
        let (status, survey) = call.broker.report(&call.rights).await?;
        Ok(Response::new(status_reply(&status, &survey, &call.tab().peer.gate)))
    }

    type BackupStream = Replies<proto::BackupResponse>;

    async fn backup(&self, request: Request<proto::BackupRequest>) -> Reply<Self::BackupStream> {
        let (call, _) = self.begin(request)?;
        let backup = call.broker.backup(&call.rights).await?;
        let first =
            proto::BackupResponse { total_bytes: backup.total_bytes(), ..Default::default() };
        let patience = call.tab().peer.gate.config.stall.saturating_mul(BACKUP_PATIENCE);
        Ok(call.stream(first, BackupSource { backup, patience }))
    }
}

struct BackupSource {
    backup: Backup,
    patience: Duration,
}

impl ReplySource for BackupSource {
    type Reply = proto::BackupResponse;

    async fn next(&mut self, call: &Call) -> Result<Option<Self::Reply>> {
        call.tab().reserve(BACKUP_PIECE_BYTES as usize).await;
        let piece = self.backup.read(&call.broker, BACKUP_PIECE_BYTES).await?;
        Ok(piece.map(|piece| proto::BackupResponse {
            total_bytes: self.backup.total_bytes(),
            file: piece.file,
            file_bytes: piece.file_size.into(),
            data: piece.bytes.into(),
        }))
    }

    fn stalled(&self) -> impl Future<Output = Error> + Send {
        let patience = self.patience;
        async move {
            tokio::time::sleep(patience).await;
            Reason::LimitExceeded.because(format!(
                "the backup was not read for {patience:?} and was given up, since it keeps space from \
                 being reclaimed; retry, or raise --stall-timeout"
            ))
        }
    }
}

fn status_reply(status: &Status, survey: &Survey, gate: &Gate) -> proto::StatusResponse {
    let Status { traffic, meters, pubsub, .. } = status;
    let (counters, micros) = (&gate.counters, |us| Duration::from_micros(us).try_into().ok());
    let sources = survey.sources.iter().map(|Backlog { source, counts, lag, oldest_ms }| {
        proto::SourceStatus {
            key: source.key.to_text(),
            group: source.group.as_ref().map(Name::to_text).unwrap_or_default(),
            scheduled: counts.scheduled,
            ready: counts.ready,
            leased: counts.leased,
            waiting: counts.waiting,
            dead: counts.dead,
            lag: *lag,
            oldest: convert::duration(*oldest_ms / 1000 * 1000),
        }
    });
    proto::StatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime: convert::duration(status.uptime_ms / 1000 * 1000),
        keys: status.keys as u64,
        log_bytes: status.log_bytes,
        live_bytes: status.live_bytes,
        disk_full: status.disk_full,
        index_bytes: status.index_bytes,
        free_bytes: status.free_bytes,
        stream_entries: survey.stream_entries,
        counts: Some(survey.counts.into()),
        traffic: Some(proto::TrafficStatus {
            produced: traffic.produced,
            delivered: traffic.delivered,
            acked: traffic.acked,
            nacked: traffic.nacked,
            expired: traffic.expired,
            died: traffic.died,
            published: pubsub.published,
        }),
        log: Some(proto::LogStatus {
            syncs: meters.sync_us.count(),
            mean_sync: micros(meters.sync_us.mean()),
            p99_sync: micros(meters.sync_us.p99()),
            mean_batch_bytes: meters.frame_bytes.mean(),
            reclaimed_bytes: meters.reclaimed_bytes,
            restated_bytes: meters.restated_bytes,
        }),
        clients: Some(proto::ClientStatus {
            connections: counters.connections.load(Relaxed),
            subscribers: pubsub.subscribers as u64,
            held_bytes: (gate.held_bytes() + pubsub.held_bytes) as u64,
            budget_bytes: gate.config.memory_bytes as u64,
            connections_refused: counters.connections_refused.load(Relaxed),
            connections_cut: counters.connections_cut.load(Relaxed),
            calls_refused: counters.calls_refused.load(Relaxed),
            subscribers_dropped: pubsub.cut_off,
            authentication_failures: counters.authentication_failures.load(Relaxed),
        }),
        sources: sources.collect(),
    }
}
