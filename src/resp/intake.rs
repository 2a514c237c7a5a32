//! Reads a connection's requests into a buffer that is as large as the memory budget allows.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{
    args::{Outcome, refuse},
    request::{Malformed, Parser, Requests},
};
use crate::broker::gate::{Hold, LARGE_BYTES, Peer, SMALL_BYTES};

/// The buffer of a connection that is idle, or sends little at a time.
const IDLE_BYTES: usize = SMALL_BYTES / 2;
/// The buffer of one that has filled that.
const BUSY_BYTES: usize = 256 << 10;

pub struct Intake<R> {
    reader: R,
    peer: Arc<Peer>,
    parser: Parser,
    /// The first whole request that has not been run.
    next: usize,
    /// Room in the budget, and how much.
    hold: Option<(Hold, usize)>,
    /// Whether the client will send no more.
    pub has_ended: bool,
}

impl<R: AsyncRead + Unpin> Intake<R> {
    pub fn new(reader: R, peer: Arc<Peer>) -> Self {
        Self { reader, peer, parser: Parser::default(), next: 0, hold: None, has_ended: false }
    }

    /// Says whether any request is ready to run. Malformed input is reported once none is before it.
    pub fn parse(&mut self, max_bytes: usize) -> Result<bool, Malformed> {
        if self.discard_if_all_run() {
            let parsed = self.parser.parse(max_bytes);
            if self.parser.requests.len() == 0 {
                return parsed.map(|()| false);
            }
        }
        Ok(true)
    }

    fn discard_if_all_run(&mut self) -> bool {
        let all_run = self.next == self.parser.requests.len();
        if all_run {
            self.parser.discard();
            self.next = 0;
        }
        all_run
    }

    pub fn requests(&mut self) -> (&Requests, &mut usize) {
        (&self.parser.requests, &mut self.next)
    }

    /// Gives up a large buffer that is empty, and its room unless `queued_bytes` still need some.
    pub fn rest(&mut self, queued_bytes: usize) {
        self.discard_if_all_run();
        if self.parser.requests.bytes.is_empty()
            && self.parser.requests.bytes.capacity() > IDLE_BYTES
        {
            self.parser = Parser::default();
        }
        if self.parser.requests.bytes.capacity() + queued_bytes <= SMALL_BYTES {
            self.hold = None;
        }
    }

    /// Waits until there is room for a buffer of `capacity` with its words, and for `queued_bytes`.
    async fn reserve(&mut self, capacity: usize, queued_bytes: usize) -> Outcome {
        let bytes = 2 * capacity + queued_bytes;
        if capacity + queued_bytes > SMALL_BYTES
            && self.hold.as_ref().is_none_or(|(_, held)| *held < bytes)
        {
            let (bytes, arrived) =
                (bytes + queued_bytes, self.parser.requests.bytes.len() + queued_bytes);
            self.hold = None;
            self.hold = Some((Box::pin(self.peer.hold_request(bytes, arrived)).await?, bytes));
        }
        let bytes = &mut self.parser.requests.bytes;
        bytes.reserve_exact(capacity - bytes.len());
        Ok(())
    }

    /// Reads what has come, and says whether that filled the buffer. A failure ends the input.
    async fn read_once(&mut self) -> bool {
        let bytes = &mut self.parser.requests.bytes;
        let before = bytes.len();
        self.has_ended = !self.reader.read_buf(bytes).await.is_ok_and(|read| read > 0);
        // A client has not stalled if it has begun a request, or sent a further mebibyte of one.
        if let Some((hold, _)) = &mut self.hold
            && (before < BUSY_BYTES || before / LARGE_BYTES != bytes.len() / LARGE_BYTES)
        {
            hold.watch(&self.peer);
        }
        bytes.len() == bytes.capacity()
    }

    /// Waits for more input. It is safe to cancel.
    pub async fn read(&mut self, max_bytes: usize, queued_bytes: usize) -> Outcome {
        let bytes = &self.parser.requests.bytes;
        let most = max_bytes + BUSY_BYTES;
        let capacity = match bytes.capacity() {
            _ if bytes.len() >= most => {
                return refuse("ERR Protocol error: too much was sent behind a blocked command");
            }
            0 => IDLE_BYTES,
            full if full == bytes.len() => (2 * full).clamp(BUSY_BYTES, most),
            capacity => capacity,
        };
        self.reserve(capacity, queued_bytes).await?;
        // The rest of a pipeline is taken now if there is room, so that it shares a sync.
        if self.read_once().await && capacity < BUSY_BYTES && max_bytes > IDLE_BYTES {
            let more = async {
                self.reserve(BUSY_BYTES, queued_bytes).await.is_ok() && self.read_once().await
            };
            more.now_or_never();
        }
        Ok(())
    }

    /// Reads to the end. Closing with input unread could make the client lose its last replies.
    pub async fn drain(&mut self) {
        (self.parser, self.hold) = Default::default();
        let _ = tokio::io::copy(&mut self.reader, &mut tokio::io::sink()).await;
    }
}
