//! Channels. They live in RAM only, and a publisher never waits for a subscriber.

mod mailbox;
mod routes;
mod sweep;

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use bytesize::ByteSize;
use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

pub use self::{
    mailbox::{Copy, Mailbox},
    routes::Scope,
    sweep::Status,
};
use self::{routes::Routes, sweep::Totals};
use crate::model::{Content, Glob, Limits, Message, Name, Reason, Result, Right, Rights};

/// Messages published together to one channel. All their copies share this.
#[derive(Debug)]
pub struct Publication {
    pub channel: Name,
    /// Sharded channels are a name space of their own, which patterns do not reach.
    pub sharded: bool,
    pub messages: Vec<Message>,
    /// About what it takes in RAM.
    bytes: usize,
    counted_in: OnceLock<Arc<Totals>>,
}

impl Publication {
    pub fn new(channel: &[u8], sharded: bool, messages: &[impl Content]) -> Arc<Self> {
        let messages = Message::all(messages);
        let bytes = messages
            .iter()
            .map(|message| message.payload().len() + size_of::<Message>())
            .sum::<usize>();
        Arc::new(Self {
            channel: Name::new(channel),
            sharded,
            messages,
            bytes: bytes + channel.len() + 128,
            counted_in: OnceLock::new(),
        })
    }
}

/// A subscriber's place in the routes, given up when this is dropped.
pub struct Subscriber {
    /// Hard to guess, since it lets another call change the subscription.
    pub id: u128,
    pub mailbox: Arc<Mailbox>,
    registry: Arc<RwLock<Registry>>,
}

#[derive(Default)]
struct Registry {
    routes: Routes,
    subscribers: HashMap<u128, Subscriptions>,
    /// Of all subscriptions together.
    bytes: usize,
}

/// About what a subscription takes in RAM.
fn subscription_bytes(name: &[u8]) -> usize {
    name.len() + 320
}

struct Subscriptions {
    mailbox: Arc<Mailbox>,
    /// By scope.
    names: [std::collections::BTreeSet<Name>; 3],
}

/// Publications of transactions, each with the frame that it waits for.
struct Deferred {
    released_through: u64,
    waiting: VecDeque<(u64, Arc<Publication>)>,
}

pub struct PubSub {
    limits: Limits,
    registry: Arc<RwLock<Registry>>,
    deferred: Mutex<Deferred>,
    totals: Arc<Totals>,
}

/// A subscriber takes messages and changes nothing, so either right will do.
fn check_subscriber(rights: &Rights, channel: &[u8]) -> Result<()> {
    if rights.allows(Right::Consume, channel) { Ok(()) } else { rights.check(Right::Read, channel) }
}

impl PubSub {
    pub(super) fn new(limits: Limits, durable: u64) -> Self {
        let deferred = Mutex::new(Deferred { released_through: durable, waiting: VecDeque::new() });
        Self { limits, registry: Arc::default(), deferred, totals: Arc::default() }
    }

    pub(super) fn check(&self, rights: &Rights, publication: &Publication) -> Result<()> {
        rights.check(Right::Produce, &publication.channel)?;
        Limits::check_name("channel", &publication.channel)?;
        let (bytes, limit) =
            (self.limits.check_messages(&publication.messages)?, self.limits.publish_bytes);
        if bytes > limit.max(self.limits.message_bytes) {
            let limit = ByteSize(limit as u64);
            return Err(Reason::LimitExceeded.because(format!(
                "a publish has {bytes} bytes and the limit is {limit}; split it or raise --max-publish"
            )));
        }
        Ok(())
    }

    /// Delivers at once, and returns the number of copies.
    pub fn publish(
        &self,
        rights: &Rights,
        publication: &Arc<Publication>,
        now_ms: u64,
    ) -> Result<u64> {
        self.check(rights, publication)?;
        Ok(self.deliver(publication, now_ms))
    }

    fn deliver(&self, publication: &Arc<Publication>, now_ms: u64) -> u64 {
        let copies = self.count_routes(publication, |mailbox, pattern| {
            mailbox
                .put(Copy { publication: publication.clone(), pattern: pattern.cloned() }, now_ms)
        });
        self.count(publication, copies as usize / publication.messages.len().max(1), now_ms);
        copies
    }

    pub(super) fn receivers(&self, publication: &Publication) -> u64 {
        self.count_routes(publication, |_, _| true)
    }

    /// Counts a copy of each message for each matching subscription that `takes` it.
    fn count_routes(
        &self,
        publication: &Publication,
        takes: impl Fn(&Mailbox, Option<&Name>) -> bool,
    ) -> u64 {
        let mut routes = 0;
        self.registry.read().routes.each_match(
            &publication.channel,
            publication.sharded,
            |mailbox, pattern| {
                // A pattern may reach further than its subscriber's rights.
                let allowed = pattern.is_none()
                    || check_subscriber(&mailbox.rights, &publication.channel).is_ok();
                routes += u64::from(allowed && takes(mailbox, pattern));
            },
        );
        routes * publication.messages.len() as u64
    }

    /// Delivers `publications`, in order, once `frame` is durable.
    pub(super) fn publish_after(
        &self,
        frame: u64,
        publications: impl Iterator<Item = Arc<Publication>>,
        now_ms: u64,
    ) {
        let mut deferred = self.deferred.lock();
        for publication in publications {
            match frame <= deferred.released_through {
                true => drop(self.deliver(&publication, now_ms)),
                false => deferred.waiting.push_back((frame, publication)),
            }
        }
    }

    pub(super) fn release_through(&self, durable: u64, now_ms: u64) {
        let mut deferred = self.deferred.lock();
        deferred.released_through = durable;
        while let Some((_, publication)) =
            deferred.waiting.pop_front_if(|(frame, _)| *frame <= durable)
        {
            self.deliver(&publication, now_ms);
        }
    }

    /// A subscriber with no subscriptions yet.
    pub fn subscriber(&self, rights: Arc<Rights>) -> Subscriber {
        let mailbox = Mailbox::new(rights, self.limits.backlog_bytes, self.totals.clone());
        let (id, mailbox) = (fastrand::u128(..), Arc::new(mailbox));
        self.registry
            .write()
            .subscribers
            .insert(id, Subscriptions { mailbox: mailbox.clone(), names: Default::default() });
        Subscriber { id, mailbox, registry: self.registry.clone() }
    }

    /// Makes all of the changes or none, and returns how many subscriptions the subscriber then has
    /// in each scope. Only a caller with the subscriber's own rights may.
    pub fn update(
        &self,
        rights: &Rights,
        id: u128,
        add: &[(Scope, &[u8])],
        remove: &[(Scope, &[u8])],
    ) -> Result<[usize; 3]> {
        for (scope, name) in add {
            Limits::check_name("channel or pattern", name)?;
            if *scope != Scope::Pattern {
                check_subscriber(rights, name)?;
            }
        }
        let Registry { routes, subscribers, bytes } = &mut *self.registry.write();
        let Some(Subscriptions { mailbox, names }) =
            subscribers.get_mut(&id).filter(|found| *found.mailbox.rights == *rights)
        else {
            return Err(Reason::SubscriptionNotFound
                .because("that subscription has ended; subscribe again"));
        };
        let limit = self.limits.subscriptions;
        let count = names.iter().map(|names| names.len()).sum::<usize>();
        if count + add.len() > limit {
            let has = |(scope, name): &(Scope, &[u8])| names[*scope as usize].contains(*name);
            let (added, removed): (HashSet<_>, HashSet<_>) =
                (add.iter().collect(), remove.iter().collect());
            let gained = added.iter().filter(|name| !has(name)).count();
            if count + gained - removed.difference(&added).filter(|name| has(name)).count() > limit
            {
                return Err(Reason::LimitExceeded.because(format!(
                    "a subscriber may have {limit} channels and patterns; use a pattern or raise --max-subscriptions"
                )));
            }
        }
        let more_bytes: usize = add.iter().map(|(_, name)| subscription_bytes(name)).sum();
        if *bytes + more_bytes > self.limits.all_backlogs_bytes / 2 {
            return Err(Reason::Overloaded.because(
                "the memory for subscriptions is used up; use patterns, or raise --max-memory",
            ));
        }
        for (scope, name) in remove {
            if names[*scope as usize].remove(*name) {
                *bytes -= subscription_bytes(name);
                routes.remove(*scope, name, id);
            }
        }
        for (scope, name) in add {
            let name = Name::new(name);
            if names[*scope as usize].insert(name.clone()) {
                *bytes += subscription_bytes(&name);
                routes.add(*scope, name, id, mailbox.clone());
            }
        }
        Ok(names.each_ref().map(|names| names.len()))
    }

    /// Up to `max` of the channels `after` a name that match `pattern` and that the caller may see,
    /// by name, with how many subscribers each has.
    pub fn channels(
        &self,
        rights: &Rights,
        scope: Scope,
        pattern: Glob,
        after: Option<&[u8]>,
        max: usize,
    ) -> Vec<(Name, usize)> {
        let registry = self.registry.read();
        let channels = registry.routes.channels(scope, after);
        let visible = channels
            .filter(|(name, _)| pattern.matches(name) && check_subscriber(rights, name).is_ok());
        visible.take(max).map(|(name, count)| (name.clone(), count)).collect()
    }

    /// What the subscriber `id` is subscribed to in `scope`.
    pub fn names(&self, id: u128, scope: Scope) -> Vec<Name> {
        let subscribers = &self.registry.read().subscribers;
        subscribers
            .get(&id)
            .into_iter()
            .flat_map(|found| &found.names[scope as usize])
            .cloned()
            .collect()
    }

    pub fn has(&self, id: u128, scope: Scope, name: &[u8]) -> bool {
        self.registry
            .read()
            .subscribers
            .get(&id)
            .is_some_and(|found| found.names[scope as usize].contains(name))
    }

    /// How many are subscribed to `channel` itself.
    pub fn subscribers(&self, rights: &Rights, scope: Scope, channel: &[u8]) -> Result<usize> {
        check_subscriber(rights, channel)?;
        Ok(self.registry.read().routes.exact(scope).get(channel).map_or(0, |found| found.len()))
    }

    /// How many distinct patterns have subscribers.
    pub fn patterns(&self) -> usize {
        self.registry.read().routes.patterns()
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let Registry { routes, subscribers, bytes } = &mut *self.registry.write();
        let names = subscribers
            .remove(&self.id)
            .map(|subscriptions| subscriptions.names)
            .unwrap_or_default();
        for (scope, names) in Scope::ALL.into_iter().zip(names) {
            for name in &names {
                *bytes -= subscription_bytes(name);
                routes.remove(scope, name, self.id);
            }
        }
    }
}
