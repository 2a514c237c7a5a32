//! What the three programs share: a channel to the broker, and retries while it is away.

use std::{env, error::Error, time::Duration};

use tokio::time::{Instant, sleep};
use tonic::{Code, Status, transport::Channel};

const PAUSE: Duration = Duration::from_millis(200);
/// The broker remembers an idempotency key for 5 minutes, so retries of a write end before that.
const PATIENCE: Duration = Duration::from_secs(240);

pub fn connect() -> anyhow::Result<Channel> {
    let address = env::var("STOWQ_SERVER").unwrap_or("127.0.0.1:7470".into());
    let endpoint = Channel::from_shared(format!("http://{address}"))?;
    let limit = Duration::from_secs(10);
    Ok(endpoint
        .timeout(limit)
        .connect_timeout(limit)
        .http2_keep_alive_interval(3 * limit)
        .connect_lazy())
}

/// After an outage a write may or may not have happened. Any other error is a refusal.
fn is_outage(status: &Status) -> bool {
    // A status with a source comes from the connection, not from the broker.
    matches!(status.code(), Code::Unavailable | Code::Unknown) || status.source().is_some()
}

/// Repeats a call through an outage. It must be safe to repeat.
#[allow(dead_code, reason = "a subscriber makes no such call")]
pub async fn persist<T>(mut call: impl AsyncFnMut() -> Result<T, Status>) -> Result<T, Status> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        match call().await {
            Err(status) if is_outage(&status) && Instant::now() < give_up => sleep(PAUSE).await,
            result => return result,
        }
    }
}

/// Runs `follow`, which reads a stream of replies, again after each outage. Returns a refusal.
#[allow(dead_code, reason = "a producer reads no stream")]
pub async fn forever(mut follow: impl AsyncFnMut() -> Result<(), Status>) -> Status {
    loop {
        match follow().await {
            Err(status) if !is_outage(&status) => return status,
            _ => sleep(PAUSE).await,
        }
    }
}
