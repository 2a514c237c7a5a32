//! `AdminService`.

use tonic::{Request, Response};

use super::{Api, Reply, convert};
use crate::{
    model::{Name, Position},
    proto::{self, admin_service_server::AdminService},
    state::{Counts, KeySummary, Kind, SourceDetails},
};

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
        let Counts { scheduled, ready, leased, waiting, dead } = source.counts;
        let consumers = source.consumers.iter().map(|consumer| proto::ConsumerDetails {
            name: consumer.name.to_text(),
            leased: consumer.leased as u64,
            seen_at: convert::timestamp(consumer.seen_ms),
        });
        Self {
            group: source.group.as_ref().map(Name::to_text).unwrap_or_default(),
            counts: Some(proto::Counts { scheduled, ready, leased, waiting, dead }),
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
        let status = call.broker.status();
        // What it saw must be durable like any other read.
        call.run(|_| Ok(())).await?;
        Ok(Response::new(proto::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime: convert::duration(status.uptime_ms),
            keys: status.keys as u64,
            log_bytes: status.log_bytes,
            live_bytes: status.live_bytes,
            disk_full: status.disk_full,
        }))
    }
}
