//! The lookups of one sorted set: by name, by id and by rank.

use std::{borrow::Cow, hash::BuildHasher, hint::black_box, ops::Range};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_128;

use super::{ranked::Ranked, slab::Slot};
use crate::{
    model::{MAX_NAME_BYTES, Name},
    state::fact::Member,
};

const DIGEST_PREFIX: &str = "digest:";

/// The member as text, or its digest if it cannot be an id.
fn text_or_digest(member: &[u8]) -> Result<&str, u128> {
    let text = (member.len() <= MAX_NAME_BYTES).then(|| str::from_utf8(member).ok());
    text.flatten().ok_or_else(|| xxh3_128(member))
}

/// The id under which gRPC knows a member.
pub fn id_of(member: &[u8]) -> Cow<'_, str> {
    text_or_digest(member)
        .map_or_else(|digest| format!("{DIGEST_PREFIX}{digest:032x}").into(), Cow::from)
}

/// Orders as the score does, with the two zeros equal.
fn order(score: f64) -> i64 {
    let bits = (score + 0.0).to_bits() as i64;
    bits ^ ((bits >> 63) & i64::MAX)
}

/// Of a member's text or digest, so that one table finds it by name and by id.
type Hash = u32;

#[derive(Default)]
pub struct SortedSet {
    ranked: Ranked<(i64, Name), (Slot, Hash)>,
    /// Each slot beside its hash, so that growing the table reads no names.
    by_name: HashTable<(Hash, Slot)>,
    hasher: RandomState,
}

fn spread(hash: Hash) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl SortedSet {
    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    fn hash(&self, text_or_digest: Result<&str, u128>) -> Hash {
        self.hasher.hash_one(text_or_digest) as Hash
    }

    pub(super) fn link(&mut self, member: &Member, slot: Slot) {
        let hash = self.hash(text_or_digest(&member.name));
        self.by_name.insert_unique(spread(hash), (hash, slot), |(hash, _)| spread(*hash));
        self.ranked.insert((order(member.score), member.name.clone()), (slot, hash));
    }

    pub(super) fn unlink(&mut self, member: &Member, slot: Slot) {
        let (_, hash) = self.ranked.remove(&(order(member.score), member.name.clone()));
        if let Ok(entry) = self.by_name.find_entry(spread(hash), |(_, other)| *other == slot) {
            entry.remove();
        }
    }

    fn find_hashed(&self, hash: Hash, is_it: impl Fn(Slot) -> bool) -> Option<Slot> {
        Some(self.by_name.find(spread(hash), |(other, slot)| *other == hash && is_it(*slot))?.1)
    }

    pub(super) fn find(&self, name: &[u8], is_named: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.find_hashed(self.hash(text_or_digest(name)), is_named)
    }

    /// Finds a member by an `id` that is a digest.
    pub(super) fn find_digest(&self, id: &str, has_id: impl Fn(Slot) -> bool) -> Option<Slot> {
        let digest = u128::from_str_radix(id.strip_prefix(DIGEST_PREFIX)?, 16).ok()?;
        self.find_hashed(self.hash(Err(digest)), has_id)
    }

    /// How many members have a lower score, or with `inclusive` no higher a score.
    pub fn rank_of_score(&self, score: f64, inclusive: bool) -> usize {
        let bound = order(score) + i64::from(inclusive);
        self.ranked.partition_point(&|(other, _)| *other < bound)
    }

    /// How many members come before one with this score and name.
    pub fn rank_of(&self, score: f64, name: &[u8]) -> usize {
        let bound = (order(score), name);
        self.ranked.partition_point(&|(score, name)| (*score, &**name) < bound)
    }

    pub(super) fn slots(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = Slot> {
        self.ranked.range(ranks).map(|(_, (slot, _))| *slot)
    }

    /// See [`Facts::prefetch_members`](super::Facts::prefetch_members).
    pub(super) fn prefetch(&self, ranks: Range<usize>) {
        for ((_, name), (_, hash)) in self.ranked.range(ranks) {
            black_box(
                [0, name.len() / 2, name.len().wrapping_sub(1)].map(|at| name.get(at).copied()),
            );
            black_box(self.find_hashed(*hash, |_| true));
        }
    }

    pub(super) fn into_slots(self) -> impl Iterator<Item = Slot> + Send {
        self.ranked.into_items().map(|(_, (slot, _))| slot)
    }
}
