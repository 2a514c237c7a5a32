//! What a workload needs from a protocol.

use std::{fmt::Write, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::try_join_all;

use super::{Options, grpc::Grpc, resp::Resp};

/// The group that streams are consumed in.
pub const GROUP: &str = "bench";
/// How long a consumer's call waits before it asks again.
pub const WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Stream,
    List,
    Delayed,
    Channel,
}

/// Where messages go: one key or channel, or many keys named `KEY:000000000000` and up.
#[derive(Clone)]
pub struct Place {
    pub kind: Kind,
    pub key: String,
    pub keys: u32,
}

impl Place {
    pub fn new(kind: Kind, key: impl Into<String>) -> Self {
        Self { kind, key: key.into(), keys: 1 }
    }

    /// Sets `name` to that of a key, spelled as redis-benchmark spells it.
    pub fn name(&self, index: u32, name: &mut String) {
        name.clone_from(&self.key);
        if self.keys > 1 {
            let _ = write!(name, ":{index:012}");
        }
    }
}

/// A random time long past, in Unix milliseconds, so that what is scheduled can be taken at once.
pub fn random_due_ms() -> u64 {
    fastrand::u64(1..1_000_000_000_000)
}

/// Is shown each body that a consumer receives.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]);

/// One connection. Each method returns once the server has answered all that it sent.
#[tonic::async_trait(?Send)]
pub trait Driver {
    /// Writes each body as a message, to a key picked at random if there are several.
    async fn send(&mut self, to: &Place, bodies: &[Bytes]) -> Result<()>;
    async fn create_group(&mut self, at: &Place) -> Result<()>;
    async fn subscribe(&mut self, to: &Place) -> Result<()>;
    /// Pops up to `max` messages, or receives and acks them, or reads what a channel has sent.
    /// Only a stream's consumer can be told to `wait`; a subscriber always does.
    async fn take(&mut self, from: &Place, max: usize, wait: bool, sink: Sink<'_>) -> Result<()>;
    /// How many messages the keys hold in all.
    async fn length(&mut self, of: &Place) -> Result<u64>;
    async fn trim(&mut self, stream: &Place, max_length: u64) -> Result<()>;
    async fn delete(&mut self, key: &Place) -> Result<()>;
}

/// A server, and the way to talk to it.
#[derive(Clone)]
pub enum Target {
    /// A batch is one call.
    Unary(Options),
    /// A batch of writes or acks is one request on a `Pipeline` stream.
    Pipeline(Options),
    /// A batch is pipelined commands, one for each message.
    Resp(String),
}

impl Target {
    pub async fn connect(&self) -> Result<Box<dyn Driver>> {
        Ok(match self {
            Self::Unary(options) => Box::new(Grpc::unary(options.connect().await?)),
            Self::Pipeline(options) => Box::new(Grpc::pipeline(options.connect().await?).await?),
            Self::Resp(address) => Box::new(Resp::connect(address).await?),
        })
    }

    pub async fn connect_many(&self, count: usize) -> Result<Vec<Box<dyn Driver>>> {
        try_join_all((0..count).map(|_| self.connect())).await
    }
}
