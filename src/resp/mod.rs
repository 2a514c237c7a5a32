//! The Redis front end, for RESP2 and RESP3. It translates; the rules are in `state`.
//!
//! ```text
//! intake ──▶ request ──▶ session ──▶ table ──▶ commands ──▶ reply ──▶ fill ──▶ outlet
//! reads      parses      runs a batch in one visit                    once durable
//! ```
//!
//! `connection` keeps all of those going at once.

mod args;
mod call;
mod clients;
mod commands;
mod connection;
mod fill;
mod intake;
mod outlet;
mod reply;
mod request;
mod session;
mod table;

use std::{net::SocketAddr, sync::Arc, time::Instant};

use self::clients::Clients;
#[cfg(any(test, fuzzing))]
pub use self::request::parse_all;
use crate::broker::Broker;

/// The version whose replies these are. Clients choose their commands by it.
const REDIS_VERSION: &str = "8.8.0";

/// What the connections of one listener share.
pub struct Front {
    broker: Arc<Broker>,
    address: SocketAddr,
    started: Instant,
    clients: Clients,
}

impl Front {
    pub fn new(broker: Arc<Broker>, address: SocketAddr) -> Arc<Self> {
        Arc::new(Self { broker, address, started: Instant::now(), clients: Clients::default() })
    }
}
