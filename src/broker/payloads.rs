//! Reading payloads outside the lock.

use std::sync::Arc;

use super::{blocking, gate::Tab};
use crate::{
    model::{Location, Result},
    storage::{Log, Payload},
};

/// Reads the payloads that a visit found. No segment that it could have found them in is recycled
/// while this is held, so drop it promptly.
#[derive(Clone, Default)]
pub struct Payloads {
    pin: Option<Arc<Pin>>,
    tab: Option<Arc<Tab>>,
}

struct Pin {
    log: Arc<Log>,
}

impl Payloads {
    /// A pin that nobody else holds.
    pub(super) fn new(log: Arc<Log>) -> Self {
        Self { pin: Some(Arc::new(Pin { log })), tab: None }
    }

    /// Makes `read` wait until the memory budget has room for what it reads.
    pub fn charged_to(self, tab: &Arc<Tab>) -> Self {
        Self { tab: Some(tab.clone()), ..self }
    }

    pub(super) fn is_held_by_others(&self) -> bool {
        self.pin.as_ref().is_some_and(|pin| Arc::strong_count(pin) > 1)
    }

    fn log(&self) -> &Log {
        &self.pin.as_ref().expect("the pin was not given up").log
    }

    /// The kernel's page cache is the cache of the recent log: what it holds is read on the spot,
    /// and only what is scattered or must come from the device goes to another thread.
    pub async fn read(&self, locations: Vec<Location>) -> Result<Vec<Payload>> {
        if let Some(tab) = &self.tab {
            tab.reserve(locations.iter().map(|at| at.len as usize).sum()).await;
        }
        if let Some(payloads) = self.log().read_cached(&locations) {
            return Ok(payloads);
        }
        let pinned = self.clone();
        blocking(move || pinned.read_blocking(&locations)).await
    }

    /// Like `read`, where some of the messages have no payload.
    pub async fn read_some(
        &self,
        locations: Vec<Option<Location>>,
    ) -> Result<Vec<Option<Payload>>> {
        let mut payloads =
            self.read(locations.iter().flatten().copied().collect()).await?.into_iter();
        Ok(locations.iter().map(|location| location.and_then(|_| payloads.next())).collect())
    }

    pub fn read_blocking(&self, locations: &[Location]) -> Result<Vec<Payload>> {
        self.log().read(locations)
    }
}
