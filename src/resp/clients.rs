//! What can be seen of a connection from outside it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;

use crate::broker::gate::Peer;

pub struct Client {
    pub id: u64,
    pub address: SocketAddr,
    pub opened: Instant,
    pub peer: Arc<Peer>,
    pub blocking: Mutex<Blocking>,
    pub details: Mutex<Details>,
}

/// How far a blocking command has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Blocking {
    #[default]
    No,
    /// It found nothing, and is yet to take its place among the waiters.
    Soon,
    Waiting,
}

#[derive(Default)]
pub struct Details {
    pub name: String,
    pub library: String,
    pub library_version: String,
    /// By scope.
    pub subscriptions: [usize; 3],
}

impl Client {
    /// If so, it is served before any client that blocks on the same key afterwards.
    pub fn is_blocked(&self) -> bool {
        *self.blocking.lock() == Blocking::Waiting
    }

    pub fn subscriptions(&self) -> [usize; 3] {
        self.details.lock().subscriptions
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscriptions() != [0; 3]
    }
}

#[derive(Default)]
pub struct Clients {
    open: Mutex<BTreeMap<u64, Arc<Client>>>,
    last_id: AtomicU64,
}

impl Clients {
    pub fn add(&self, address: SocketAddr, peer: Arc<Peer>) -> Arc<Client> {
        let (id, (blocking, details)) =
            (self.last_id.fetch_add(1, Relaxed) + 1, Default::default());
        let client =
            Arc::new(Client { id, address, opened: Instant::now(), peer, blocking, details });
        self.open.lock().insert(id, client.clone());
        client
    }

    pub fn remove(&self, client: &Client) {
        self.open.lock().remove(&client.id);
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Client>> {
        self.open.lock().values().cloned().collect()
    }
}
