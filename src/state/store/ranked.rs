//! An ordered map that also finds items by rank: a B-tree whose nodes count their items.

use std::{ops::Range, slice};

const MAX_ITEMS: usize = 64;
const MAX_CHILDREN: usize = 32;

/// Emptied nodes are dropped, and sparse ones left as they are: a queue drains in order.
pub enum Ranked<K, V> {
    Leaf(Vec<(K, V)>),
    Inner(Vec<Child<K, V>>),
}

pub struct Child<K, V> {
    /// Above every key of the children before it, and not above any of its own.
    /// The first child's means nothing.
    low: K,
    len: usize,
    node: Ranked<K, V>,
}

impl<K, V> Default for Ranked<K, V> {
    fn default() -> Self {
        Self::Leaf(Vec::new())
    }
}

/// The child in which `is_before` stops holding.
fn child_at<K, V>(children: &[Child<K, V>], is_before: impl Fn(&K) -> bool) -> usize {
    children[1..].partition_point(|child| is_before(&child.low))
}

impl<K: Ord + Clone + Send + 'static, V: Send + 'static> Ranked<K, V> {
    pub fn len(&self) -> usize {
        match self {
            Self::Leaf(items) => items.len(),
            Self::Inner(children) => children.iter().map(|child| child.len).sum(),
        }
    }

    /// `key` must not be there yet.
    pub fn insert(&mut self, key: K, value: V) {
        if let Some(right) = self.insert_or_split((key, value)) {
            let left = std::mem::take(self).into_child();
            *self = Self::Inner(vec![left, right]);
        }
    }

    fn into_child(self) -> Child<K, V> {
        let low = match &self {
            Self::Leaf(items) => items[0].0.clone(),
            Self::Inner(children) => children[0].low.clone(),
        };
        Child { low, len: self.len(), node: self }
    }

    /// It scans rather than bisects: a node that is out of the cache then costs one wait for memory
    /// instead of five, and an item that belongs last costs one comparison.
    fn insert_or_split(&mut self, item: (K, V)) -> Option<Child<K, V>> {
        let right = match self {
            Self::Leaf(items) => {
                let before = items.iter().rposition(|(other, _)| *other < item.0);
                items.insert(before.map_or(0, |at| at + 1), item);
                (items.len() == MAX_ITEMS).then(|| Self::Leaf(items.split_off(MAX_ITEMS / 2)))
            }
            Self::Inner(children) => {
                let at = children.iter().rposition(|child| child.low <= item.0).unwrap_or(0);
                children[at].len += 1;
                let right = children[at].node.insert_or_split(item)?;
                children[at].len -= right.len;
                children.insert(at + 1, right);
                (children.len() == MAX_CHILDREN)
                    .then(|| Self::Inner(children.split_off(MAX_CHILDREN / 2)))
            }
        };
        right.map(Self::into_child)
    }

    /// `key` must be there.
    pub fn remove(&mut self, key: &K) -> V {
        match self {
            Self::Leaf(items) => items.remove(items.partition_point(|(other, _)| other < key)).1,
            Self::Inner(children) => {
                let at = child_at(children, |low| low <= key);
                let value = children[at].node.remove(key);
                children[at].len -= 1;
                if children[at].len == 0 {
                    children.remove(at);
                }
                if let [only] = &mut children[..] {
                    *self = std::mem::take(&mut only.node);
                }
                value
            }
        }
    }

    /// How many items `is_before` holds for. It must hold for none after the first that it fails.
    pub fn partition_point(&self, is_before: &impl Fn(&K) -> bool) -> usize {
        match self {
            Self::Leaf(items) => items.partition_point(|(key, _)| is_before(key)),
            Self::Inner(children) => {
                let at = child_at(children, is_before);
                let before: usize = children[..at].iter().map(|child| child.len).sum();
                before + children[at].node.partition_point(is_before)
            }
        }
    }

    /// The items whose ranks are in `ranks`.
    pub fn range(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = &(K, V)> {
        Items {
            root: self,
            front: [].iter(),
            between: ranks.start..ranks.end.min(self.len()),
            back: [].iter(),
        }
    }

    /// The leaf that holds the item of `rank`, and where it is in that leaf.
    fn leaf(&self, mut rank: usize) -> (&[(K, V)], usize) {
        let children = match self {
            Self::Leaf(items) => return (items, rank),
            Self::Inner(children) => children,
        };
        for child in children {
            match rank.checked_sub(child.len) {
                Some(rest) => rank = rest,
                None => return child.node.leaf(rank),
            }
        }
        unreachable!("the rank is below the length")
    }

    /// Frees its nodes as it goes, so that a huge set can be dropped a little at a time.
    pub fn into_items(self) -> Box<dyn Iterator<Item = (K, V)> + Send> {
        match self {
            Self::Leaf(items) => Box::new(items.into_iter()),
            Self::Inner(children) => {
                Box::new(children.into_iter().flat_map(|child| child.node.into_items()))
            }
        }
    }
}

/// Walks a range from either end, descending once for each leaf.
struct Items<'a, K, V> {
    root: &'a Ranked<K, V>,
    front: slice::Iter<'a, (K, V)>,
    /// The ranks that are in neither `front` nor `back`.
    between: Range<usize>,
    back: slice::Iter<'a, (K, V)>,
}

impl<'a, K: Ord + Clone + Send + 'static, V: Send + 'static> Iterator for Items<'a, K, V> {
    type Item = &'a (K, V);

    fn next(&mut self) -> Option<&'a (K, V)> {
        if self.front.len() == 0 && !self.between.is_empty() {
            let (leaf, at) = self.root.leaf(self.between.start);
            self.front = leaf[at..leaf.len().min(at + self.between.len())].iter();
            self.between.start += self.front.len();
        }
        self.front.next().or_else(|| self.back.next())
    }
}

impl<K: Ord + Clone + Send + 'static, V: Send + 'static> DoubleEndedIterator for Items<'_, K, V> {
    fn next_back(&mut self) -> Option<Self::Item> {
        if self.back.len() == 0 && !self.between.is_empty() {
            let (leaf, at) = self.root.leaf(self.between.end - 1);
            self.back = leaf[(at + 1).saturating_sub(self.between.len())..=at].iter();
            self.between.end -= self.back.len();
        }
        self.back.next_back().or_else(|| self.front.next_back())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_vec_as_it_grows_and_drains() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut ranked, mut sorted) = (Ranked::default(), Vec::new());
        for step in 0..40_000 {
            let growing = step % 20_000 < 10_000;
            let item = rng.u32(..100_000);
            let at = sorted.partition_point(|(other, _)| *other < item);
            assert_eq!(ranked.partition_point(&|other| *other < item), at);
            let expected = sorted[at..].iter().take(step % 80);
            assert!(ranked.range(at..at + step % 80).eq(expected.clone()));
            assert!(ranked.range(at..at + step % 80).rev().eq(expected.rev()));
            if growing && sorted.get(at).is_none_or(|(other, _)| *other != item) {
                sorted.insert(at, (item, step));
                ranked.insert(item, step);
            } else if !sorted.is_empty() {
                let (item, value) = sorted.remove(at % sorted.len());
                assert_eq!(ranked.remove(&item), value);
            }
        }
        assert!(ranked.into_items().eq(sorted));
    }
}
