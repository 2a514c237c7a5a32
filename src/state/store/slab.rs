//! Values in numbered slots, paged for the two jobs that must not stall requests: a checkpoint
//! shares the changed pages instead of copying them, and reclaim skips pages with no old home.

use std::{collections::BTreeSet, io, sync::Arc};

/// Where a value is. Unlike a `Number` it is reused, and never reaches the log.
pub type Slot = u32;

pub type Values<T> = Arc<Vec<Option<T>>>;

/// What a page is taken to need in the index, unless its values say that it is more.
const PAGE_BYTES: usize = 12 << 10;

pub trait Homed: Clone {
    /// No later than the oldest segment that the value depends on.
    fn home(&self) -> u32;

    /// About what it takes in the index, if that can be much. It hardly changes.
    fn record_bytes(&self) -> usize {
        0
    }
}

struct Page<T> {
    values: Values<T>,
    vacant: Vec<u16>,
    /// No later than any value's home.
    home: u32,
    record_bytes: usize,
    changed: bool,
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        let (values, vacant) = Default::default();
        Self { values, vacant, home: u32::MAX, record_bytes: 0, changed: false }
    }
}

pub struct Slab<T, const PAGE: u32> {
    pages: Vec<Page<T>>,
    /// The lowest is filled first, so that values stay packed as the slab drains.
    with_room: BTreeSet<u32>,
    changed: Vec<u32>,
}

impl<T, const PAGE: u32> Default for Slab<T, PAGE> {
    fn default() -> Self {
        Self { pages: Vec::new(), with_room: BTreeSet::new(), changed: Vec::new() }
    }
}

impl<T: Homed, const PAGE: u32> std::ops::Index<Slot> for Slab<T, PAGE> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        self.get(slot).expect("the slot is in use")
    }
}

impl<T: Homed, const PAGE: u32> Slab<T, PAGE> {
    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.pages.get((slot / PAGE) as usize)?.values.get((slot % PAGE) as usize)?.as_ref()
    }

    /// For a change that the next checkpoint must hold. It must not make the home earlier.
    pub fn change(&mut self, slot: Slot) -> &mut T {
        self.mark(slot / PAGE);
        self.change_quietly(slot)
    }

    /// For a change that no checkpoint needs.
    pub fn change_quietly(&mut self, slot: Slot) -> &mut T {
        let values = Arc::make_mut(&mut self.pages[(slot / PAGE) as usize].values);
        values[(slot % PAGE) as usize].as_mut().expect("the slot is in use")
    }

    /// Call after a change that may have made the value's home earlier.
    pub fn note_home(&mut self, slot: Slot) {
        let home = self[slot].home();
        let page = &mut self.pages[(slot / PAGE) as usize];
        page.home = page.home.min(home);
    }

    fn mark(&mut self, number: u32) -> &mut Page<T> {
        let page = &mut self.pages[number as usize];
        if !std::mem::replace(&mut page.changed, true) {
            self.changed.push(number);
        }
        page
    }

    fn add_page(&mut self) -> u32 {
        let number = self.pages.len() as u32;
        self.pages.push(Page::default());
        self.with_room.insert(number);
        number
    }

    pub fn insert(&mut self, value: T) -> Slot {
        let number = self.with_room.first().copied().unwrap_or_else(|| self.add_page());
        let page = self.mark(number);
        page.home = page.home.min(value.home());
        page.record_bytes += value.record_bytes();
        let values = Arc::make_mut(&mut page.values);
        let at = page.vacant.pop().map_or(values.len(), usize::from);
        match values.get_mut(at) {
            Some(vacancy) => *vacancy = Some(value),
            None => values.push(Some(value)),
        }
        if page.vacant.is_empty() && values.len() == PAGE as usize {
            self.with_room.remove(&number);
        }
        number * PAGE + at as u32
    }

    pub fn remove(&mut self, slot: Slot) -> T {
        let page = self.mark(slot / PAGE);
        let values = Arc::make_mut(&mut page.values);
        let value = values[(slot % PAGE) as usize].take().expect("the slot is in use");
        page.record_bytes = page.record_bytes.saturating_sub(value.record_bytes());
        let may_have_been_full = page.vacant.is_empty();
        page.vacant.push((slot % PAGE) as u16);
        if page.vacant.len() == values.len() {
            *page = Page { changed: true, ..Page::default() };
        }
        if may_have_been_full {
            self.with_room.insert(slot / PAGE);
        }
        value
    }

    /// The values from the slot `from` on.
    pub fn iter(&self, from: Slot) -> impl Iterator<Item = (Slot, &T)> {
        (from..self.pages.len() as u32 * PAGE).filter_map(|slot| Some((slot, self.get(slot)?)))
    }

    /// The slots whose values have a home in `segment` or before it: all, or at least `enough`.
    pub fn homed_in(&mut self, segment: u32, enough: usize) -> Vec<Slot> {
        let mut slots = Vec::new();
        for (number, page) in (0..).zip(&mut self.pages) {
            if page.home <= segment && slots.len() < enough {
                let homes = (number * PAGE..).zip(&*page.values);
                let homes = homes.filter_map(|(slot, value)| Some((slot, value.as_ref()?.home())));
                page.home = homes.clone().map(|(_, home)| home).min().unwrap_or(u32::MAX);
                slots.extend(homes.filter(|(_, home)| *home <= segment).map(|(slot, _)| slot));
            }
        }
        slots
    }

    /// About what the changed pages take in the index.
    pub fn changed_bytes(&self) -> usize {
        let pages = self.changed.iter().map(|number| &self.pages[*number as usize]);
        pages.map(|page| page.record_bytes.max(PAGE_BYTES)).sum()
    }

    /// The pages changed since the last call, in order.
    pub fn take_changed(&mut self) -> Vec<(u32, Values<T>)> {
        self.changed.sort_unstable();
        let take = |number: u32| {
            let page = &mut self.pages[number as usize];
            page.changed = false;
            (number, page.values.clone())
        };
        self.changed.drain(..).map(take).collect()
    }

    /// Restores a page from a checkpoint, and returns the slots in use. Pages come in order.
    pub fn restore(&mut self, number: u32, values: Vec<Option<T>>) -> io::Result<Vec<Slot>> {
        if values.len() > PAGE as usize {
            return Err(io::Error::other("a page is overfull"));
        }
        while self.pages.len() <= number as usize {
            self.add_page();
        }
        let (used, vacant): (Vec<_>, Vec<_>) =
            (0..values.len() as u16).partition(|&at| values[usize::from(at)].is_some());
        if used.len() == PAGE as usize {
            self.with_room.remove(&number);
        }
        let home = values.iter().flatten().map(T::home).min().unwrap_or(u32::MAX);
        let record_bytes = values.iter().flatten().map(T::record_bytes).sum();
        self.pages[number as usize] =
            Page { values: Arc::new(values), vacant, home, record_bytes, changed: false };
        Ok(used.into_iter().map(|at| number * PAGE + u32::from(at)).collect())
    }
}
