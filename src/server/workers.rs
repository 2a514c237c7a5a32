//! The threads that serve connections.
//!
//! Each has a runtime of its own, and a connection stays on the thread that it was given. Tasks here
//! are short, and a runtime that moves them between threads spends more on wake-ups than it gains.

use std::{
    io,
    num::NonZeroU8,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

/// More would only queue for the state's lock.
const MAX_WORKERS: usize = 16;
/// What a runtime keeps open.
const FILES_EACH: usize = 4;

pub struct Workers {
    runtimes: Vec<Handle>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    turn: AtomicUsize,
    stopping: CancellationToken,
}

impl Workers {
    /// Starts `count`, or one for each core but one, which is left to the commit thread.
    pub fn start(count: Option<NonZeroU8>) -> io::Result<Self> {
        let fitting = (thread::available_parallelism()?.get() - 1).clamp(1, MAX_WORKERS);
        let (runtimes, threads, turn, stopping) = Default::default();
        let mut workers = Self { runtimes, threads, turn, stopping };
        for _ in 0..count.map_or(fitting, |count| count.get().into()) {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            workers.runtimes.push(runtime.handle().clone());
            let stopped = workers.stopping.clone().cancelled_owned();
            let thread = thread::Builder::new().name("worker".into());
            workers.threads.get_mut().push(thread.spawn(move || runtime.block_on(stopped))?);
        }
        Ok(workers)
    }

    /// Each in turn.
    pub fn next(&self) -> Handle {
        self.runtimes[self.turn.fetch_add(1, Relaxed) % self.runtimes.len()].clone()
    }

    pub fn files(&self) -> usize {
        FILES_EACH * self.runtimes.len()
    }

    /// Blocks until every task is dropped.
    pub fn stop(&self) {
        self.stopping.cancel();
        self.threads.lock().drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stopping.cancel();
    }
}
