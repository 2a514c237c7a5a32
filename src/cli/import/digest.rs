//! How a key in Redis is compared with one in stowq.

use prost::Message;
use xxhash_rust::xxh3::Xxh3;

use crate::proto::{KeyHead, KeyItem, key_head, key_item::Kind};

/// Sums up a key, however it is paged. It leaves out a list's in end, which Redis does not have,
/// and the times of consumers and pending entries, which move whenever an idle client polls.
pub struct Digest(Xxh3);

impl Digest {
    pub fn new(mut head: KeyHead) -> Self {
        if let Some(key_head::Kind::List(list)) = &mut head.kind {
            list.in_end = 0;
        }
        let mut digest = Self(Xxh3::new());
        digest.0.update(&head.encode_length_delimited_to_vec());
        digest
    }

    pub fn add(&mut self, items: Vec<KeyItem>) {
        for mut item in items {
            match &mut item.kind {
                Some(Kind::Consumer(consumer)) => {
                    (consumer.seen_ms, consumer.active_ms) = (0, None)
                }
                Some(Kind::Pending(pending)) => pending.delivered_ms = 0,
                _ => {}
            }
            self.0.update(&item.encode_length_delimited_to_vec());
        }
    }

    pub fn finish(self) -> u128 {
        self.0.digest128()
    }
}
