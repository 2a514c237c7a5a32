//! Who is waiting for what.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;

use super::Payloads;
use crate::{
    model::Rights,
    state::{Need, Topic, Txn, Want},
};

/// Lower for a longer waiter.
pub type WaiterId = u64;

pub trait Attempt: Send {
    fn run(&mut self, txn: &mut Txn);
    /// Sends the result of the last run, to be released once `frame` is durable.
    fn answer(self: Box<Self>, frame: u64, payloads: Payloads);
}

pub struct Waiter {
    pub attempt: Box<dyn Attempt>,
    pub rights: Arc<Rights>,
    wants: Vec<Want>,
}

/// The waiters on one topic.
#[derive(Default)]
struct Queue {
    by_need: BTreeMap<Need, BTreeSet<WaiterId>>,
    alarm_ms: Option<u64>,
    woken: bool,
}

#[derive(Default)]
pub struct Waiters {
    waiters: HashMap<WaiterId, Waiter>,
    last_id: WaiterId,
    queues: HashMap<Topic, Queue>,
    woken: VecDeque<Topic>,
    alarms: BTreeSet<(u64, Topic)>,
}

impl Waiters {
    pub fn add(&mut self, attempt: Box<dyn Attempt>, rights: Arc<Rights>) -> WaiterId {
        self.last_id += 1;
        self.waiters.insert(self.last_id, Waiter { attempt, rights, wants: Vec::new() });
        self.last_id
    }

    pub fn get_mut(&mut self, id: WaiterId) -> Option<&mut Waiter> {
        self.waiters.get_mut(&id)
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        waiter.wants.iter().for_each(|want| self.dequeue(id, want));
        Some(waiter)
    }

    /// The waiter keeps its seniority in every queue that it joins.
    pub fn set_wants(&mut self, id: WaiterId, wants: &[Want]) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let same_queue = |(a, b): (&Want, &Want)| a.need == b.need && a.topic == b.topic;
        if waiter.wants.len() != wants.len() || !waiter.wants.iter().zip(wants).all(same_queue) {
            std::mem::replace(&mut waiter.wants, wants.to_vec())
                .iter()
                .for_each(|old| self.dequeue(id, old));
            for Want { topic, need, .. } in wants {
                self.queues
                    .entry(topic.clone())
                    .or_default()
                    .by_need
                    .entry(need.clone())
                    .or_default()
                    .insert(id);
            }
        }
        for Want { topic, at_ms, .. } in wants {
            if let Some(at_ms) = *at_ms
                && let Some(queue) = self.queues.get_mut(topic)
                && queue.alarm_ms.is_none_or(|alarm_ms| at_ms < alarm_ms)
            {
                queue
                    .alarm_ms
                    .replace(at_ms)
                    .map(|later_ms| self.alarms.remove(&(later_ms, topic.clone())));
                self.alarms.insert((at_ms, topic.clone()));
            }
        }
    }

    fn dequeue(&mut self, id: WaiterId, Want { topic, need, .. }: &Want) {
        let Some(queue) = self.queues.get_mut(topic) else { return };
        if queue.by_need.get_mut(need).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            queue.by_need.remove(need);
        }
        if queue.by_need.is_empty() {
            queue.alarm_ms.map(|alarm_ms| self.alarms.remove(&(alarm_ms, topic.clone())));
            self.queues.remove(topic);
        }
    }

    /// Notes that the waiters on `topic`, if any, should be served.
    pub fn wake(&mut self, topic: Topic) {
        if self
            .queues
            .get_mut(&topic)
            .is_some_and(|queue| !std::mem::replace(&mut queue.woken, true))
        {
            self.woken.push_back(topic);
        }
    }

    /// A waiter that leaves may have been holding up others: a large push before small ones.
    pub fn wake_those_behind(&mut self, id: WaiterId) {
        let wants = self.waiters.get(&id).into_iter().flat_map(|waiter| &waiter.wants);
        let topics: Vec<_> =
            wants.filter(|want| want.need == Need::Room).map(|want| want.topic.clone()).collect();
        topics.into_iter().for_each(|topic| self.wake(topic));
    }

    pub fn next_woken(&mut self) -> Option<Topic> {
        let topic = self.woken.pop_front()?;
        if let Some(queue) = self.queues.get_mut(&topic) {
            queue.woken = false;
        }
        Some(topic)
    }

    /// For each need on `topic`, the waiter that has had it longest.
    pub fn longest_by_need(&self, topic: &Topic) -> impl Iterator<Item = (WaiterId, Need)> {
        let by_need = self.queues.get(topic).into_iter().flat_map(|queue| &queue.by_need);
        by_need.filter_map(|(need, ids)| Some((*ids.first()?, need.clone())))
    }

    /// The next waiter after `id` with this need.
    pub fn after(&self, topic: &Topic, need: &Need, id: WaiterId) -> Option<WaiterId> {
        self.queues.get(topic)?.by_need.get(need)?.range(id + 1..).next().copied()
    }

    pub fn next_alarm_ms(&self) -> Option<u64> {
        Some(self.alarms.first()?.0)
    }

    pub fn ring_alarms(&mut self, now_ms: u64) {
        while self.next_alarm_ms().is_some_and(|alarm_ms| alarm_ms <= now_ms)
            && let Some((_, topic)) = self.alarms.pop_first()
        {
            if let Some(queue) = self.queues.get_mut(&topic) {
                queue.alarm_ms = None;
            }
            self.wake(topic);
        }
    }
}
