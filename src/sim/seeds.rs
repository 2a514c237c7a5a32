//! Running a test once for each of many seeds.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

/// The number in the environment variable `name`.
pub fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Runs `test` on every core, with `count` seeds from `STOWQ_SEED` or 0. A failure names its seed.
pub fn seeds(count: u64, test: impl Fn(u64) + Sync) {
    let first = setting("STOWQ_SEED").unwrap_or(0);
    let (next, failed) = (AtomicU64::new(first), AtomicU64::new(u64::MAX));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for seed in seeds.take_while(|seed| *seed < failed.load(Relaxed).min(first + count)) {
            if catch_unwind(AssertUnwindSafe(|| test(seed))).is_err() {
                failed.fetch_min(seed, Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        (1..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)));
        work();
    });
    let seed = failed.into_inner();
    assert!(seed == u64::MAX, "seed {seed} failed; STOWQ_SEED={seed} begins with it");
}
