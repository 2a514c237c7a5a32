//! Random bodies that cost nothing to make, and a way to tell that the same ones came back.

use std::{cell::Cell, ops::RangeInclusive, sync::LazyLock};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

/// How many bodies there are before they repeat. A Redis sorted set needs them all to differ.
pub const DISTINCT: u64 = 1 << 24;
pub const SIZES: RangeInclusive<usize> = 16..=16 << 20;
/// The start of a body may be overwritten with a time, so a tally leaves it out.
pub const STAMP_BYTES: usize = 8;

static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut pool = vec![0; DISTINCT as usize + SIZES.end()];
    fastrand::Rng::with_seed(1).fill(&mut pool);
    pool
});

/// One fixed sequence of windows into a pool of random bytes.
pub struct Bodies {
    pool: &'static [u8],
    size: usize,
    taken: Cell<u64>,
}

impl Bodies {
    pub fn new(size: usize) -> Self {
        Self { pool: &POOL, size, taken: Cell::new(0) }
    }

    pub fn taken(&self) -> u64 {
        self.taken.get()
    }

    pub fn take(&self, count: usize) -> Vec<Bytes> {
        let first = self.taken.replace(self.taken() + count as u64);
        (first..self.taken()).map(|index| Bytes::from_static(self.nth(index))).collect()
    }

    /// What a receiver of the first `count` bodies should have.
    pub fn tally(&self, count: u64) -> Tally {
        let mut tally = Tally::default();
        (0..count).for_each(|index| tally.add(self.nth(index)));
        tally
    }

    fn nth(&self, index: u64) -> &'static [u8] {
        // An odd stride visits every offset once, and neighbours share no bytes.
        let offset = index.wrapping_mul(self.size as u64 | 1) % DISTINCT;
        &self.pool[offset as usize..][..self.size]
    }
}

/// A summary of bodies that does not depend on their order.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct Tally {
    pub count: u64,
    digest: u64,
}

impl Tally {
    pub fn add(&mut self, body: &[u8]) {
        self.count += 1;
        self.digest = self.digest.wrapping_add(xxh3_64(body.get(STAMP_BYTES..).unwrap_or(&[])));
    }

    pub fn times(self, copies: u64) -> Self {
        Self { count: self.count * copies, digest: self.digest.wrapping_mul(copies) }
    }
}

#[test]
fn a_tally_ignores_order_but_notices_a_body_that_came_in_place_of_another() {
    let bodies = Bodies::new(16);
    let sent = bodies.take(3);
    let tally = |order: [usize; 3]| {
        let mut tally = Tally::default();
        order.into_iter().for_each(|index| tally.add(&sent[index]));
        tally
    };
    assert_eq!(tally([2, 0, 1]), bodies.tally(3));
    assert_ne!(tally([0, 1, 1]), bodies.tally(3));
}
