//! What users may set on a source or a stream.

use serde::{Deserialize, Serialize};

/// One end of a list. Positions rise from left to right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Left,
    Right,
}

impl End {
    pub fn other(self) -> Self {
        match self {
            Self::Left => Self::Right,
            Self::Right => Self::Left,
        }
    }
}

/// How a source delivers and retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub lease_ms: u64,
    pub max_lease_ms: u64,
    pub backoff_ms: u64,
    pub max_backoff_ms: u64,
    /// 0 is unlimited.
    pub max_attempts: u32,
    /// No first deliveries while this many are leased or waiting.
    pub max_pending: u64,
    pub consumer_expiry_ms: u64,
    /// 0 is unlimited.
    pub max_length: u64,
    pub in_end: Option<End>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            lease_ms: 30_000,
            max_lease_ms: 3_600_000,
            backoff_ms: 1_000,
            max_backoff_ms: 300_000,
            max_attempts: 20,
            max_pending: 1_000_000,
            consumer_expiry_ms: 3_600_000,
            max_length: 0,
            in_end: None,
        }
    }
}

impl Policy {
    pub fn is_last_attempt(&self, attempt: u32) -> bool {
        self.max_attempts != 0 && attempt >= self.max_attempts
    }

    /// The wait after `attempt` failed: doubling up to the maximum, and spread by a fifth either
    /// way (never past the maximum), so that messages which failed together do not return together.
    pub fn backoff_after(&self, attempt: u32, seed: u64) -> u64 {
        let factor = 2u64.saturating_pow(attempt.saturating_sub(1));
        let base = self.backoff_ms.saturating_mul(factor).min(self.max_backoff_ms);
        let highest = (base + base / 5).min(self.max_backoff_ms);
        fastrand::Rng::with_seed(seed).u64(base - base / 5..=highest)
    }
}

/// Which of a stream's oldest entries go: those that any limit asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub max_age_ms: Option<u64>,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    pub until_finished: bool,
    /// Whether the limits reach entries that a group has not finished.
    pub force: bool,
}

impl Retention {
    pub fn keeps_everything(&self) -> bool {
        Self { force: false, ..*self } == Self::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_with_jitter_up_to_its_maximum() {
        let waits =
            |attempt| (0..200).map(move |seed| Policy::default().backoff_after(attempt, seed));
        assert!(waits(1).all(|wait| (800..=1_200).contains(&wait)));
        assert!(waits(3).all(|wait| (3_200..=4_800).contains(&wait)));
        assert!(waits(u32::MAX).all(|wait| (240_000..=300_000).contains(&wait)));
        assert_ne!(waits(1).min(), waits(1).max());
    }
}
