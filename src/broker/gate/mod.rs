//! What every front end asks before it serves a client: who is this, and is there room?

mod memory;
mod tokens;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use self::memory::Memory;
pub use self::{
    memory::{Hold, LARGE_BYTES, SMALL_BYTES, Tab},
    tokens::{Grant, TokenFile, Tokens},
};
use crate::model::{Error, Reason, Result};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub requires_tokens: bool,
    pub memory_bytes: usize,
    pub max_calls: usize,
    /// How long a client may sit on memory that others are waiting for.
    pub stall: Duration,
}

pub struct Gate {
    pub tokens: Tokens,
    pub counters: Counters,
    pub config: Config,
    memory: Memory,
}

#[derive(Default)]
pub struct Counters {
    pub connections: AtomicU64,
    pub connections_refused: AtomicU64,
    pub connections_cut: AtomicU64,
    pub calls_refused: AtomicU64,
    pub authentication_failures: AtomicU64,
}

impl Gate {
    pub fn new(config: Config) -> Self {
        let (tokens, memory) = (Tokens::new(config.requires_tokens), Memory::new(&config));
        Self { tokens, counters: Counters::default(), config, memory }
    }

    /// How much of the budget requests and replies hold now.
    pub fn held_bytes(&self) -> usize {
        self.memory.held_bytes()
    }

    fn overloaded(&self, what: &str) -> Error {
        self.counters.calls_refused.fetch_add(1, Relaxed);
        Reason::Overloaded.because(what)
    }
}

/// One connection.
pub struct Peer {
    pub gate: Arc<Gate>,
    /// Set if there is no room for it, and it is open only to be told so.
    pub refusal: Option<Error>,
    authenticated: AtomicBool,
    cut: CancellationToken,
}

impl Peer {
    pub fn new(gate: Arc<Gate>, refusal: Option<Error>) -> Arc<Self> {
        let authenticated = AtomicBool::new(!gate.config.requires_tokens && refusal.is_none());
        Arc::new(Self { gate, refusal, authenticated, cut: CancellationToken::new() })
    }

    pub fn authenticate(&self, token: Option<&[u8]>) -> Result<Arc<Grant>> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let grant = self.gate.tokens.find(token);
        match grant {
            Ok(_) => self.authenticated.store(true, Relaxed),
            Err(_) => drop(self.gate.counters.authentication_failures.fetch_add(1, Relaxed)),
        }
        grant
    }

    /// Like `authenticate`, given the value of an `authorization` header.
    pub fn authenticate_bearer(&self, header: Option<&[u8]>) -> Result<Arc<Grant>> {
        let bearer = header
            .and_then(|header| header.split_at_checked("Bearer ".len()))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
        self.authenticate(bearer.map(|(_, token)| token.trim_ascii()))
    }

    pub fn has_authenticated(&self) -> bool {
        self.authenticated.load(Relaxed)
    }

    /// Has the connection closed, whatever it is doing.
    pub fn cut(&self, why: &str) {
        if !self.cut.is_cancelled() {
            self.gate.counters.connections_cut.fetch_add(1, Relaxed);
            tracing::warn!("closing a connection {why}");
            self.cut.cancel();
        }
    }

    pub async fn was_cut(&self) {
        self.cut.cancelled().await;
    }
}
