//! What one subscriber has yet to be sent.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Publication, Totals};
use crate::model::{Name, Reason, Result, Rights};

/// A subscriber is cut off when it passes its limit, or a quarter of it for this long.
const SOFT_LIMIT_MS: u64 = 60_000;

/// A publication on its way to one subscription.
#[derive(Clone, Debug)]
pub struct Copy {
    pub publication: Arc<Publication>,
    pub pattern: Option<Name>,
}

pub struct Mailbox {
    pub(super) rights: Arc<Rights>,
    /// `None` once the subscriber is cut off.
    backlog: Mutex<Option<Backlog>>,
    filled: Notify,
    limit_bytes: usize,
    totals: Arc<Totals>,
}

#[derive(Default)]
struct Backlog {
    copies: VecDeque<Copy>,
    bytes: usize,
    behind_since_ms: Option<u64>,
}

impl Backlog {
    fn is_too_slow(&mut self, limit_bytes: usize, now_ms: u64) -> bool {
        self.behind_since_ms =
            (self.bytes > limit_bytes / 4).then(|| self.behind_since_ms.unwrap_or(now_ms));
        self.bytes > limit_bytes
            || self.behind_since_ms.is_some_and(|since_ms| now_ms >= since_ms + SOFT_LIMIT_MS)
    }
}

impl Mailbox {
    pub(super) fn new(rights: Arc<Rights>, limit_bytes: usize, totals: Arc<Totals>) -> Self {
        let backlog = Mutex::new(Some(Backlog::default()));
        Self { rights, backlog, filled: Notify::new(), limit_bytes, totals }
    }

    fn cut_off_if_too_slow(&self, backlog: &mut Option<Backlog>, now_ms: u64) {
        if backlog.take_if(|backlog| backlog.is_too_slow(self.limit_bytes, now_ms)).is_some() {
            self.totals.cut_off.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn cut_off(&self) {
        if self.backlog.lock().take().is_some() {
            self.totals.cut_off.fetch_add(1, Relaxed);
            self.filled.notify_one();
        }
    }

    /// How far behind it is, and the memory that it shares with no other, unless it is cut off.
    pub(super) fn weigh(&self, now_ms: u64) -> Option<(usize, usize)> {
        let mut guard = self.backlog.lock();
        self.cut_off_if_too_slow(&mut guard, now_ms);
        let Backlog { copies, bytes, .. } = guard.as_mut()?;
        copies.shrink_to((4 * copies.len()).max(256));
        Some((*bytes, copies.capacity() * size_of::<Copy>()))
    }

    /// Returns whether the subscriber is still there to get it.
    pub(super) fn put(&self, copy: Copy, now_ms: u64) -> bool {
        let mut guard = self.backlog.lock();
        let Some(backlog) = &mut *guard else { return false };
        if backlog.copies.is_empty() {
            self.filled.notify_one();
        }
        backlog.bytes += copy.publication.bytes;
        backlog.copies.push_back(copy);
        self.cut_off_if_too_slow(&mut guard, now_ms);
        guard.is_some()
    }

    /// Completes once `take` has copies or an error to give. It is safe to cancel.
    pub async fn filled(&self) {
        while self.backlog.lock().as_ref().is_some_and(|backlog| backlog.copies.is_empty()) {
            self.filled.notified().await;
        }
    }

    /// About how much `take` would give now.
    pub fn next_bytes(&self, max_bytes: usize) -> usize {
        match &*self.backlog.lock() {
            Some(Backlog { copies, bytes, .. }) if *bytes > max_bytes => {
                let mut totals = copies.iter().scan(0, |total, copy| {
                    *total += copy.publication.bytes;
                    Some(*total)
                });
                totals.find(|total| *total >= max_bytes).unwrap_or(*bytes)
            }
            backlog => backlog.as_ref().map_or(0, |backlog| backlog.bytes),
        }
    }

    /// The oldest copies, until they reach `max_bytes`.
    pub fn take(&self, max_bytes: usize, now_ms: u64) -> Result<Vec<Copy>> {
        let mut guard = self.backlog.lock();
        self.cut_off_if_too_slow(&mut guard, now_ms);
        let Some(backlog) = &mut *guard else {
            let [limit, quarter] = [1, 4].map(|part| ByteSize(self.limit_bytes as u64 / part));
            return Err(Reason::SlowSubscriber.because(format!(
                "this subscriber fell {limit} behind, {quarter} for 60 s, or furthest behind when \
                 memory was short, and was cut off; read faster, or use a stream, which keeps what \
                 is not yet read",
            )));
        };
        let (mut taken, keep_bytes) = (Vec::new(), backlog.bytes.saturating_sub(max_bytes));
        while backlog.bytes > keep_bytes
            && let Some(copy) = backlog.copies.pop_front()
        {
            backlog.bytes -= copy.publication.bytes;
            taken.push(copy);
        }
        backlog.is_too_slow(self.limit_bytes, now_ms);
        Ok(taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put_mib(mailbox: &Mailbox, count: usize, now_ms: u64) -> bool {
        let publication = Publication::new(b"c", false, &[&vec![0; 1 << 20][..]]);
        (0..count)
            .all(|_| mailbox.put(Copy { publication: publication.clone(), pattern: None }, now_ms))
    }

    #[test]
    fn a_subscriber_is_cut_off_at_32_mib() {
        let mailbox = Mailbox::new(Arc::new(Rights::All), 32 << 20, Arc::default());
        assert!(put_mib(&mailbox, 31, 0));
        assert!(!put_mib(&mailbox, 1, 0));
        assert_eq!(mailbox.take(1, 0).unwrap_err().reason, Reason::SlowSubscriber);
    }

    #[test]
    fn a_subscriber_is_cut_off_after_a_whole_minute_over_8_mib() {
        let mailbox = Mailbox::new(Arc::new(Rights::All), 32 << 20, Arc::default());
        assert!(put_mib(&mailbox, 9, 0));
        assert_eq!(mailbox.take(3 << 20, 59_999).unwrap().len(), 3);
        assert!(put_mib(&mailbox, 3, 60_000), "catching up starts the minute again");
        assert!(put_mib(&mailbox, 1, 119_999));
        assert!(!put_mib(&mailbox, 1, 120_000));
    }
}
