//! The budget for requests and replies in flight.
//!
//! It is split into pools, so that a flood of one kind cannot starve another: requests and replies,
//! each of ordinary and of large size. Whoever finds a pool full waits their turn, and meanwhile
//! cuts off the clients that have been sitting on it. Small messages never touch a pool.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

use super::{Config, Peer};
use crate::model::Result;

/// A request or a reply of up to this size is part of the fixed cost of its connection or call.
pub const SMALL_BYTES: usize = 16 << 10;
/// Whoever needs more than this draws on the pools for large ones.
pub const LARGE_BYTES: usize = 1 << 20;
/// Calls on connections that have shown no token. They have their own limit, so they crowd out nobody.
const MAX_PROBES: usize = 256;
/// How often the first in line looks for clients to cut off.
const LOOK: Duration = Duration::from_millis(100);

pub(super) struct Memory {
    /// Ordinary, then large.
    requests: [Arc<Pool>; 2],
    replies: [Arc<Pool>; 2],
    /// What has already arrived of the requests that wait for room.
    queued: Arc<Pool>,
    /// Counted in calls, not bytes.
    calls: Arc<Pool>,
    probes: Arc<Pool>,
}

impl Memory {
    /// The last quarter of the budget is for what subscribers have yet to be sent.
    pub fn new(config: &Config) -> Self {
        let sixteenths = |count| Pool::new(config.memory_bytes / 16 * count, config.stall);
        Self {
            requests: [sixteenths(1), sixteenths(4)],
            replies: [sixteenths(2), sixteenths(3)],
            queued: sixteenths(2),
            calls: Pool::new(config.max_calls, config.stall),
            probes: Pool::new(MAX_PROBES, config.stall),
        }
    }

    pub fn held_bytes(&self) -> usize {
        let pools = self.requests.iter().chain(&self.replies).chain([&self.queued]);
        pools.map(|pool| pool.used.load(SeqCst)).sum()
    }
}

fn by_size(pools: &[Arc<Pool>; 2], bytes: usize) -> &Arc<Pool> {
    &pools[usize::from(bytes > LARGE_BYTES)]
}

struct Pool {
    limit: usize,
    stall: Duration,
    used: AtomicUsize,
    /// Held by the first in line. The others queue for it in order.
    turn: tokio::sync::Mutex<()>,
    freed: Notify,
    /// The holds that only their clients can end, longest waiting first.
    watched: Mutex<BTreeMap<u64, (Instant, Arc<Peer>)>>,
    next_watch: AtomicU64,
}

impl Pool {
    fn new(limit: usize, stall: Duration) -> Arc<Self> {
        Arc::new(Self {
            limit,
            stall,
            used: AtomicUsize::new(0),
            turn: Default::default(),
            freed: Notify::new(),
            watched: Mutex::default(),
            next_watch: AtomicU64::new(0),
        })
    }

    /// One that is larger than the whole pool has it to itself.
    fn try_hold(self: &Arc<Self>, bytes: usize) -> Option<Hold> {
        let add = |used| (used == 0 || used + bytes <= self.limit).then_some(used + bytes);
        self.used.fetch_update(SeqCst, SeqCst, add).ok()?;
        Some(Hold { pool: self.clone(), bytes, watch: None })
    }

    fn try_hold_in_turn(self: &Arc<Self>, bytes: usize) -> Option<Hold> {
        self.turn.try_lock().ok().and_then(|_turn| self.try_hold(bytes))
    }

    async fn hold(self: &Arc<Self>, bytes: usize) -> Hold {
        let (since, _turn) = (Instant::now(), self.turn.lock().await);
        loop {
            let freed = self.freed.notified();
            if let Some(hold) = self.try_hold(bytes) {
                return hold;
            }
            // A long line may be full of clients that will stall in their turn, so it gets shorter
            // patience.
            self.shed(if since.elapsed() > self.stall { self.stall / 5 } else { self.stall });
            let _ = timeout(LOOK, freed).await;
        }
    }

    fn shed(&self, patience: Duration) {
        let mut watched = self.watched.lock();
        while let Some(oldest) =
            watched.first_entry().filter(|oldest| oldest.get().0.elapsed() >= patience)
        {
            oldest.remove().1.cut("that has stalled while others wait for memory");
        }
    }
}

/// Room in the budget, given back when this is dropped.
pub struct Hold {
    pool: Arc<Pool>,
    bytes: usize,
    watch: Option<u64>,
}

impl Hold {
    /// Sets the size without waiting, for memory that is already in use.
    pub fn resize(&mut self, bytes: usize) {
        let Self { pool, bytes: held, .. } = self;
        if bytes < *held {
            pool.used.fetch_sub(*held - bytes, SeqCst);
            pool.freed.notify_waiters();
        } else if pool.used.fetch_add(bytes - *held, SeqCst) > pool.limit {
            pool.shed(pool.stall);
        }
        *held = bytes;
    }

    /// Says that from now it is up to `peer` to go on, by sending or by reading.
    pub fn watch(&mut self, peer: &Arc<Peer>) {
        self.unwatch();
        let mut watched = self.pool.watched.lock();
        let watch = self.watch.insert(self.pool.next_watch.fetch_add(1, SeqCst));
        watched.insert(*watch, (Instant::now(), peer.clone()));
    }

    pub fn unwatch(&mut self) {
        if let Some(watch) = self.watch.take() {
            self.pool.watched.lock().remove(&watch);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.unwatch();
        self.resize(0);
    }
}

impl Peer {
    /// Counts a call as open.
    pub fn open_call(&self) -> Result<Hold> {
        if !self.has_authenticated() {
            let probe = self.gate.memory.probes.try_hold(1);
            return probe.ok_or_else(|| self.gate.overloaded("too many health checks are open"));
        }
        self.gate.memory.calls.try_hold(1).ok_or_else(|| {
            let max = self.gate.config.max_calls;
            self.gate
                .overloaded(&format!("{max} calls are open; retry later, or raise --max-calls"))
        })
    }

    /// Waits for `bytes` of room for a request, of which `arrived_bytes` are in memory meanwhile.
    /// The caller must hold no other room for requests. The hold is being watched.
    pub async fn hold_request(
        self: &Arc<Self>,
        bytes: usize,
        arrived_bytes: usize,
    ) -> Result<Hold> {
        let Memory { requests, queued, .. } = &self.gate.memory;
        let pool = by_size(requests, bytes);
        let mut hold = match pool.try_hold_in_turn(bytes) {
            Some(hold) => hold,
            None => {
                // Large ones leave an eighth of the queue to the others.
                let is_crowded = bytes > LARGE_BYTES
                    && queued.used.load(SeqCst) + arrived_bytes > queued.limit / 8 * 7;
                let place = queued.try_hold(arrived_bytes).filter(|_| !is_crowded);
                let _place = place.ok_or_else(|| {
                    self.gate.overloaded(
                        "the memory for requests is used up; retry later, or raise --max-memory",
                    )
                })?;
                pool.hold(bytes).await
            }
        };
        hold.watch(self);
        Ok(hold)
    }
}

/// The room taken for a reply while it is being put together.
pub struct Tab {
    pub peer: Arc<Peer>,
    hold: Mutex<Option<Hold>>,
}

impl Tab {
    pub fn new(peer: Arc<Peer>) -> Arc<Self> {
        Arc::new(Self { peer, hold: Mutex::new(None) })
    }

    /// Waits for room to fetch `bytes` of messages and to encode them. A reply waits only once, so
    /// no two can wait for each other.
    pub async fn reserve(&self, bytes: usize) {
        if bytes <= SMALL_BYTES {
            return;
        }
        if let Some(hold) = &mut *self.hold.lock() {
            return hold.resize(hold.bytes + 2 * bytes);
        }
        let hold = by_size(&self.peer.gate.memory.replies, 2 * bytes).hold(2 * bytes).await;
        *self.hold.lock() = Some(hold);
    }

    /// Ends the reply, which now takes `bytes` until the client has read it.
    pub fn settle(&self, bytes: usize) -> Option<Hold> {
        let reserved = self.hold.lock().take();
        (bytes > SMALL_BYTES).then(|| {
            let pool = by_size(&self.peer.gate.memory.replies, 2 * bytes);
            let mut hold =
                reserved.unwrap_or_else(|| Hold { pool: pool.clone(), bytes: 0, watch: None });
            hold.resize(bytes);
            hold.watch(&self.peer);
            hold
        })
    }

    /// Like `settle`, with the room given back, and the receiver closed, once the last of the
    /// returned bytes is dropped.
    pub fn send(&self, reply: Bytes) -> (Bytes, Option<oneshot::Receiver<()>>) {
        struct Held(
            Bytes,
            #[expect(dead_code, reason = "only dropped")] (Hold, oneshot::Sender<()>),
        );

        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        let Some(hold) = self.settle(reply.len()) else { return (reply, None) };
        let (sender, written) = oneshot::channel();
        (Bytes::from_owner(Held(reply, (hold, sender))), Some(written))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::{broker::gate::Gate, model::Reason};

    const MIB: usize = 1 << 20;

    /// Large requests get 4 MiB, and their queue 1.75 MiB.
    fn peers(stall: Duration) -> [Arc<Peer>; 2] {
        let config = Config { requires_tokens: false, memory_bytes: 16 * MIB, max_calls: 1, stall };
        let gate = Arc::new(Gate::new(config));
        [(); 2].map(|()| Peer::new(gate.clone(), None))
    }

    #[tokio::test]
    async fn a_full_pool_makes_requests_wait_and_a_full_queue_refuses_them() {
        let [peer, _] = peers(Duration::MAX);
        let first = peer.hold_request(4 * MIB, MIB).await.unwrap();
        let mut second = Box::pin(peer.hold_request(2 * MIB, MIB));
        assert!((&mut second).now_or_never().is_none());
        let third = peer.hold_request(2 * MIB, MIB).await;
        assert_eq!(third.err().unwrap().reason, Reason::Overloaded);
        assert!(peer.hold_request(MIB, MIB).await.is_ok(), "an ordinary one has its own pool");
        drop(first);
        drop(second.await.unwrap());
        assert_eq!(peer.gate.held_bytes(), 0);
    }

    #[tokio::test]
    async fn only_a_client_that_others_wait_for_is_cut_off() {
        let [stalled, other] = peers(Duration::ZERO);
        let mut hold = stalled.hold_request(4 * MIB, 0).await.unwrap();
        hold.unwatch();
        assert!(other.hold_request(2 * MIB, 0).now_or_never().is_none());
        hold.watch(&stalled);
        assert!(stalled.was_cut().now_or_never().is_none());
        assert!(other.hold_request(2 * MIB, 0).now_or_never().is_none());
        assert!(stalled.was_cut().now_or_never().is_some());
    }
}
