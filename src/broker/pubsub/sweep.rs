//! Keeps the backlogs of all subscribers together within their share of the memory budget.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use super::{PubSub, Publication};

/// A subscriber that is no further behind than this is not cut off to make room.
const SPARED_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct Totals {
    /// Of the publications that some subscriber has yet to be sent, each counted once.
    held_bytes: AtomicUsize,
    /// How much the backlogs may have grown since the last sweep.
    unswept_bytes: AtomicUsize,
    pub published: AtomicU64,
    pub cut_off: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub subscribers: usize,
    pub held_bytes: usize,
    pub published: u64,
    pub cut_off: u64,
}

impl Drop for Publication {
    fn drop(&mut self) {
        if let Some(totals) = self.counted_in.get() {
            totals.held_bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}

impl PubSub {
    /// Notes a publication that has just been put in `mailboxes` mailboxes.
    pub(super) fn count(&self, publication: &Arc<Publication>, mailboxes: usize, now_ms: u64) {
        let totals = &self.totals;
        totals.published.fetch_add(publication.messages.len() as u64, Relaxed);
        if mailboxes == 0 || publication.counted_in.set(totals.clone()).is_err() {
            return;
        }
        totals.held_bytes.fetch_add(publication.bytes, Relaxed);
        let bytes = publication.bytes + mailboxes * size_of::<super::Copy>();
        if totals.unswept_bytes.fetch_add(bytes, Relaxed) > self.limits.all_backlogs_bytes / 8 {
            self.sweep(now_ms);
        }
    }

    /// Cuts off the subscribers that have been behind for too long, and then, while the backlogs
    /// take too much, those that are furthest behind.
    pub fn sweep(&self, now_ms: u64) {
        self.totals.unswept_bytes.store(0, Relaxed);
        if self.totals.held_bytes.load(Relaxed) == 0 {
            return;
        }
        let registry = self.registry.read();
        let mailboxes = registry.subscribers.values().map(|subscriptions| &subscriptions.mailbox);
        let mut behind: Vec<_> =
            mailboxes.filter_map(|mailbox| Some((mailbox.weigh(now_ms)?, mailbox))).collect();
        behind.sort_unstable_by_key(|(weight, _)| *weight);
        let mut own_bytes = registry.bytes + behind.iter().map(|((_, own), _)| own).sum::<usize>();
        while self.totals.held_bytes.load(Relaxed) + own_bytes
            > self.limits.all_backlogs_bytes / 8 * 7
            && let Some((weight, mailbox)) = behind.pop_if(|((bytes, _), _)| *bytes > SPARED_BYTES)
        {
            mailbox.cut_off();
            own_bytes -= weight.1;
        }
    }

    pub fn status(&self) -> Status {
        let registry = self.registry.read();
        Status {
            subscribers: registry.subscribers.len(),
            held_bytes: self.totals.held_bytes.load(Relaxed) + registry.bytes,
            published: self.totals.published.load(Relaxed),
            cut_off: self.totals.cut_off.load(Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        broker::pubsub::{Scope, Subscriber},
        model::{Limits, Reason, Rights},
    };

    fn subscribe(pubsub: &PubSub, channel: u8) -> Subscriber {
        let subscriber = pubsub.subscriber(Arc::new(Rights::All));
        pubsub.update(&Rights::All, subscriber.id, &[(Scope::Channel, &[channel])], &[]).unwrap();
        subscriber
    }

    fn publish_mib(pubsub: &PubSub, channel: u8, count: usize) {
        for _ in 0..count {
            let publication = Publication::new(&[channel], false, &[&vec![0; 1 << 20][..]]);
            pubsub.publish(&Rights::All, &publication, 0).unwrap();
        }
    }

    #[test]
    fn those_furthest_behind_make_room_and_what_many_share_counts_once() {
        let pubsub = PubSub::new(Limits { all_backlogs_bytes: 16 << 20, ..Limits::default() }, 0);
        let sharing: Vec<_> = (0..100).map(|_| subscribe(&pubsub, 0)).collect();
        publish_mib(&pubsub, 0, 2);
        let stalled: Vec<_> = (1..=10).map(|channel| subscribe(&pubsub, channel)).collect();
        for channel in 1..=10 {
            publish_mib(&pubsub, channel, 6);
            assert!(pubsub.status().held_bytes <= 17 << 20);
        }
        assert!(sharing.iter().all(|subscriber| subscriber.mailbox.take(1, 0).is_ok()));
        let cut_off = stalled.iter().filter(|stalled| stalled.mailbox.take(1, 0).is_err()).count();
        assert!(cut_off >= 8 && pubsub.status().cut_off == cut_off as u64);
        drop((sharing, stalled));
        assert_eq!(pubsub.status().held_bytes, 0);
    }

    #[test]
    fn a_stalled_subscriber_is_cut_off_though_nothing_more_is_published() {
        let pubsub = PubSub::new(Limits::default(), 0);
        let _stalled = subscribe(&pubsub, 0);
        publish_mib(&pubsub, 0, 9);
        pubsub.sweep(59_999);
        assert_eq!(pubsub.status().cut_off, 0);
        pubsub.sweep(60_000);
        assert!(pubsub.status().cut_off == 1 && pubsub.status().held_bytes < 1 << 10);
    }

    #[test]
    fn all_subscriptions_together_get_half_of_the_share() {
        let all_backlogs_bytes = 2 * 10 * super::super::subscription_bytes(&[0]);
        let pubsub = PubSub::new(Limits { all_backlogs_bytes, ..Limits::default() }, 0);
        let mut subscribers: Vec<_> = (0..10).map(|channel| subscribe(&pubsub, channel)).collect();
        let first = subscribers[0].id;
        let one_more = || pubsub.update(&Rights::All, first, &[(Scope::Pattern, b"*")], &[]);
        assert_eq!(one_more().unwrap_err().reason, Reason::Overloaded);
        subscribers.pop();
        one_more().unwrap();
    }
}
