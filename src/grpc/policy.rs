//! Policies and retentions, in both directions.

use super::convert::{self, duration, duration_ms};
use crate::{
    model::{End, Policy, Result, Retention},
    proto,
};

/// `base`, with the fields that are present in `changes`.
pub fn merge(base: Policy, changes: &proto::Policy) -> Result<Policy> {
    Ok(Policy {
        lease_ms: duration_ms("lease", changes.lease)?.unwrap_or(base.lease_ms),
        max_lease_ms: duration_ms("max_lease", changes.max_lease)?.unwrap_or(base.max_lease_ms),
        backoff_ms: duration_ms("backoff", changes.backoff)?.unwrap_or(base.backoff_ms),
        max_backoff_ms: duration_ms("max_backoff", changes.max_backoff)?
            .unwrap_or(base.max_backoff_ms),
        max_attempts: changes.max_attempts.unwrap_or(base.max_attempts),
        max_pending: changes.max_pending.unwrap_or(base.max_pending),
        consumer_expiry_ms: duration_ms("consumer_expiry", changes.consumer_expiry)?
            .unwrap_or(base.consumer_expiry_ms),
        max_length: changes.max_length.unwrap_or(base.max_length),
        in_end: changes.in_end.map_or(Ok(base.in_end), convert::end)?,
    })
}

impl From<Policy> for proto::Policy {
    fn from(policy: Policy) -> Self {
        Self {
            lease: duration(policy.lease_ms),
            max_lease: duration(policy.max_lease_ms),
            backoff: duration(policy.backoff_ms),
            max_backoff: duration(policy.max_backoff_ms),
            max_attempts: Some(policy.max_attempts),
            max_pending: Some(policy.max_pending),
            consumer_expiry: duration(policy.consumer_expiry_ms),
            max_length: Some(policy.max_length),
            in_end: policy.in_end.map(|end| match end {
                End::Left => proto::End::Left.into(),
                End::Right => proto::End::Right.into(),
            }),
        }
    }
}

pub fn retention(retention: proto::Retention) -> Result<Retention> {
    let proto::Retention { max_age, max_length, max_bytes, until_finished, force } = retention;
    Ok(Retention {
        max_age_ms: duration_ms("max_age", max_age)?,
        max_length,
        max_bytes,
        until_finished,
        force,
    })
}

impl From<Retention> for proto::Retention {
    fn from(
        Retention { max_age_ms, max_length, max_bytes, until_finished, force }: Retention,
    ) -> Self {
        Self {
            max_age: max_age_ms.and_then(duration),
            max_length,
            max_bytes,
            until_finished,
            force,
        }
    }
}
