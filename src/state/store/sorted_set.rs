//! The lookups of one sorted set: by name, by id and by rank.

use std::{borrow::Cow, hash::BuildHasher, hint::black_box, ops::Range};

use foldhash::{HashMap, fast::RandomState};
use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_128;

use super::{ranked::Ranked, slab::Slot};
use crate::{
    model::{MAX_NAME_BYTES, Name},
    state::fact::Member,
};

/// The id under which gRPC knows a member: itself, or a digest if it cannot be an id.
pub fn id_of(member: &[u8]) -> Cow<'_, str> {
    match (member.len() <= MAX_NAME_BYTES).then(|| str::from_utf8(member)) {
        Some(Ok(id)) => id.into(),
        _ => format!("digest:{:032x}", xxh3_128(member)).into(),
    }
}

/// Orders as the score does, with the two zeros equal.
fn order(score: f64) -> i64 {
    let bits = (score + 0.0).to_bits() as i64;
    bits ^ ((bits >> 63) & i64::MAX)
}

#[derive(Default)]
pub struct SortedSet {
    ranked: Ranked<(i64, Name, Slot)>,
    /// Each slot beside its name's hash, so that growing the table reads no names.
    by_name: HashTable<(u32, Slot)>,
    hasher: RandomState,
    by_digest_id: HashMap<String, Name>,
}

fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl SortedSet {
    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    fn hash(&self, name: &[u8]) -> u32 {
        self.hasher.hash_one(name) as u32
    }

    pub(super) fn link(&mut self, member: &Member, slot: Slot) {
        let hash = self.hash(&member.name);
        self.by_name.insert_unique(spread(hash), (hash, slot), |(hash, _)| spread(*hash));
        self.ranked.insert((order(member.score), member.name.clone(), slot));
        if let Cow::Owned(id) = id_of(&member.name) {
            self.by_digest_id.insert(id, member.name.clone());
        }
    }

    pub(super) fn unlink(&mut self, member: &Member, slot: Slot) {
        let hash = self.hash(&member.name);
        if let Ok(entry) = self.by_name.find_entry(spread(hash), |(_, other)| *other == slot) {
            entry.remove();
        }
        self.ranked.remove(&(order(member.score), member.name.clone(), slot));
        if !self.by_digest_id.is_empty() {
            self.by_digest_id.remove(&*id_of(&member.name));
        }
    }

    pub(super) fn find(&self, name: &[u8], is_named: impl Fn(Slot) -> bool) -> Option<Slot> {
        let hash = self.hash(name);
        Some(self.by_name.find(spread(hash), |(other, slot)| *other == hash && is_named(*slot))?.1)
    }

    /// The inverse of [`id_of`].
    pub fn member_named<'a>(&'a self, id: &'a str) -> &'a [u8] {
        self.by_digest_id.get(id).map_or(id.as_bytes(), |name| name)
    }

    /// How many members have a lower score, or with `inclusive` no higher a score.
    pub fn rank_of_score(&self, score: f64, inclusive: bool) -> usize {
        let bound = order(score) + i64::from(inclusive);
        self.ranked.partition_point(&|(other, ..)| *other < bound)
    }

    /// How many members come before one with this score and name.
    pub fn rank_of(&self, score: f64, name: &[u8]) -> usize {
        let bound = (order(score), name);
        self.ranked.partition_point(&|(score, name, _)| (*score, &**name) < bound)
    }

    pub(super) fn slots(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = Slot> {
        self.ranked.range(ranks).map(|(.., slot)| *slot)
    }

    /// See [`Facts::prefetch_members`](super::Facts::prefetch_members).
    pub(super) fn prefetch(&self, ranks: Range<usize>) {
        let hashes: Vec<_> = self.ranked.range(ranks).map(|(_, name, _)| self.hash(name)).collect();
        for hash in hashes {
            black_box(self.by_name.find(spread(hash), |(other, _)| *other == hash));
        }
    }

    pub(super) fn into_slots(self) -> impl Iterator<Item = Slot> + Send {
        self.ranked.into_items().map(|(.., slot)| slot)
    }
}
