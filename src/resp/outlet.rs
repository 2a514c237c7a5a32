//! Replies that are ready to send, for as long as the client takes to read them.

use std::{io, sync::Arc, time::Duration};

use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::broker::gate::{Hold, LARGE_BYTES, SMALL_BYTES, Tab};

pub struct Outlet<W> {
    pub writer: W,
    tab: Arc<Tab>,
    bytes: Vec<u8>,
    sent: usize,
    is_flushed: bool,
    hold: Option<Hold>,
}

impl<W: AsyncWrite + Unpin> Outlet<W> {
    pub fn new(writer: W, tab: Arc<Tab>) -> Self {
        Self { writer, tab, bytes: Vec::new(), sent: 0, is_flushed: true, hold: None }
    }

    pub fn is_idle(&self) -> bool {
        self.is_flushed
    }

    pub fn unsent_bytes(&self) -> usize {
        self.bytes.len() - self.sent
    }

    pub fn add(&mut self, replies: Vec<u8>) {
        self.is_flushed &= replies.is_empty();
        if self.bytes.is_empty() {
            self.bytes = replies;
        } else {
            if self.sent > self.unsent_bytes() {
                self.bytes.drain(..std::mem::take(&mut self.sent));
            }
            self.bytes.extend(replies);
        }
        self.hold = None;
        self.hold = self.tab.settle(self.bytes.len());
    }

    /// Sends as much as the socket takes. It is safe to cancel.
    pub async fn send(&mut self) -> io::Result<()> {
        if self.unsent_bytes() > 0 {
            let before = self.sent;
            self.sent += self.writer.write(&self.bytes[self.sent..]).await?;
            // Each further mebibyte shows that the client has not stalled.
            if let Some(hold) =
                self.hold.as_mut().filter(|_| before / LARGE_BYTES != self.sent / LARGE_BYTES)
            {
                hold.watch(&self.tab.peer);
            }
        }
        if self.unsent_bytes() == 0 {
            (self.bytes, self.sent, self.hold) = Default::default();
            self.writer.flush().await?;
            self.is_flushed = true;
        }
        Ok(())
    }
}

/// Completes if more commands may run though `unsent_bytes` of replies are unread. Many clients
/// write a whole pipeline before they read, so that may be up to `max_bytes` while memory is ample.
pub async fn has_room(tab: &Tab, unsent_bytes: usize, max_bytes: usize) {
    let gate = &tab.peer.gate;
    if unsent_bytes > max_bytes {
        std::future::pending().await
    }
    while unsent_bytes > SMALL_BYTES && gate.held_bytes() > gate.config.memory_bytes / 8 {
        Box::pin(tokio::time::sleep(Duration::from_millis(100))).await;
    }
}
