//! An ordered set that also finds items by rank: a B-tree whose nodes count their items.

use std::{ops::Range, slice};

const MAX_ITEMS: usize = 64;
const MAX_CHILDREN: usize = 32;

/// Emptied nodes are dropped, and sparse ones left as they are: a queue drains in order.
pub enum Ranked<T> {
    Leaf(Vec<T>),
    Inner(Vec<Child<T>>),
}

pub struct Child<T> {
    /// Above every item of the children before it, and not above any of its own.
    /// The first child's means nothing.
    low: T,
    len: usize,
    node: Ranked<T>,
}

impl<T> Default for Ranked<T> {
    fn default() -> Self {
        Self::Leaf(Vec::new())
    }
}

/// The child in which `is_before` stops holding.
fn child_at<T>(children: &[Child<T>], is_before: impl Fn(&T) -> bool) -> usize {
    children[1..].partition_point(|child| is_before(&child.low))
}

impl<T: Ord + Clone + Send + 'static> Ranked<T> {
    pub fn len(&self) -> usize {
        match self {
            Self::Leaf(items) => items.len(),
            Self::Inner(children) => children.iter().map(|child| child.len).sum(),
        }
    }

    /// `item` must not be there yet.
    pub fn insert(&mut self, item: T) {
        if let Some(right) = self.insert_or_split(item) {
            let left = std::mem::take(self).into_child();
            *self = Self::Inner(vec![left, right]);
        }
    }

    fn into_child(self) -> Child<T> {
        let low = match &self {
            Self::Leaf(items) => items[0].clone(),
            Self::Inner(children) => children[0].low.clone(),
        };
        Child { low, len: self.len(), node: self }
    }

    /// It scans rather than bisects: a node that is out of the cache then costs one wait for memory
    /// instead of five, and an item that belongs last costs one comparison.
    fn insert_or_split(&mut self, item: T) -> Option<Child<T>> {
        let right = match self {
            Self::Leaf(items) => {
                let before = items.iter().rposition(|other| *other < item);
                items.insert(before.map_or(0, |at| at + 1), item);
                (items.len() == MAX_ITEMS).then(|| Self::Leaf(items.split_off(MAX_ITEMS / 2)))
            }
            Self::Inner(children) => {
                let at = children.iter().rposition(|child| child.low <= item).unwrap_or(0);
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

    /// `item` must be there.
    pub fn remove(&mut self, item: &T) {
        match self {
            Self::Leaf(items) => drop(items.remove(items.partition_point(|other| other < item))),
            Self::Inner(children) => {
                let at = child_at(children, |low| low <= item);
                children[at].node.remove(item);
                children[at].len -= 1;
                if children[at].len == 0 {
                    children.remove(at);
                }
                if let [only] = &mut children[..] {
                    *self = std::mem::take(&mut only.node);
                }
            }
        }
    }

    /// How many items `is_before` holds for. It must hold for none after the first that it fails.
    pub fn partition_point(&self, is_before: &impl Fn(&T) -> bool) -> usize {
        match self {
            Self::Leaf(items) => items.partition_point(is_before),
            Self::Inner(children) => {
                let at = child_at(children, is_before);
                let before: usize = children[..at].iter().map(|child| child.len).sum();
                before + children[at].node.partition_point(is_before)
            }
        }
    }

    /// The items whose ranks are in `ranks`.
    pub fn range(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = &T> {
        Items {
            root: self,
            front: [].iter(),
            between: ranks.start..ranks.end.min(self.len()),
            back: [].iter(),
        }
    }

    /// The leaf that holds the item of `rank`, and where it is in that leaf.
    fn leaf(&self, mut rank: usize) -> (&[T], usize) {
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
    pub fn into_items(self) -> Box<dyn Iterator<Item = T> + Send> {
        match self {
            Self::Leaf(items) => Box::new(items.into_iter()),
            Self::Inner(children) => {
                Box::new(children.into_iter().flat_map(|child| child.node.into_items()))
            }
        }
    }
}

/// Walks a range from either end, descending once for each leaf.
struct Items<'a, T> {
    root: &'a Ranked<T>,
    front: slice::Iter<'a, T>,
    /// The ranks that are in neither `front` nor `back`.
    between: Range<usize>,
    back: slice::Iter<'a, T>,
}

impl<'a, T: Ord + Clone + Send + 'static> Iterator for Items<'a, T> {
    type Item = &'a T;

    fn next(&mut self) -> Option<&'a T> {
        if self.front.len() == 0 && !self.between.is_empty() {
            let (leaf, at) = self.root.leaf(self.between.start);
            self.front = leaf[at..leaf.len().min(at + self.between.len())].iter();
            self.between.start += self.front.len();
        }
        self.front.next().or_else(|| self.back.next())
    }
}

impl<T: Ord + Clone + Send + 'static> DoubleEndedIterator for Items<'_, T> {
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
            let at = sorted.partition_point(|other| *other < item);
            assert_eq!(ranked.partition_point(&|other| *other < item), at);
            let expected = sorted[at..].iter().take(step % 80);
            assert!(ranked.range(at..at + step % 80).eq(expected.clone()));
            assert!(ranked.range(at..at + step % 80).rev().eq(expected.rev()));
            if growing && sorted.get(at) != Some(&item) {
                sorted.insert(at, item);
                ranked.insert(item);
            } else if !sorted.is_empty() {
                ranked.remove(&sorted.remove(at % sorted.len()));
            }
        }
        assert!(ranked.into_items().eq(sorted));
    }
}
