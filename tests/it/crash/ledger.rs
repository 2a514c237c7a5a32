//! What clients were told, and whether a broker that keeps its promises could have told them that.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

/// A producer, and a message's place in all that it sent.
pub type Id = (u32, u32);

/// How a push or an ack ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Told {
    Done,
    /// For an ack, also that none was sent.
    NotDone,
    Nothing,
}

#[derive(Clone, Debug)]
pub struct Sighting {
    pub consumer: u32,
    pub attempt: u32,
    /// The lease began between these two.
    pub asked: Instant,
    pub given: Instant,
    pub lease: Duration,
    pub ack: Told,
}

#[derive(Default)]
pub struct Ledger {
    pub batches: Vec<(u32, Range<u32>, Told)>,
    /// Each consumer's are in its order. The id is `None` for a body that nobody made.
    pub sightings: Vec<(Option<Id>, Sighting)>,
}

/// Most are short. Each can be checked by itself.
pub fn body(id: Id) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(u64::from(id.0) << 32 | u64::from(id.1));
    let mut body = vec![0; if rng.u32(..50) == 0 { rng.usize(..9_000) } else { rng.usize(..200) }];
    rng.fill(&mut body);
    [&id.0.to_le_bytes(), &id.1.to_le_bytes(), &body[..]].concat()
}

pub fn id_of(bytes: &[u8]) -> Option<Id> {
    let [producer, number] =
        [0, 4].map(|at| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?)));
    producer.zip(number).filter(|id| body(*id) == bytes)
}

impl Ledger {
    /// Once the sources are drained: a summary, or how many faults of each kind, with an example.
    pub fn judge(&self) -> Result<String, String> {
        let mut faults = BTreeMap::<&str, (usize, String)>::new();
        let mut fault = |kind, example: &dyn std::fmt::Debug| {
            faults.entry(kind).or_insert_with(|| (0, format!("{example:?}"))).0 += 1;
        };
        let (mut lives, mut latest) = (BTreeMap::<Id, Vec<&Sighting>>::new(), BTreeMap::new());
        for (id, sighting) in &self.sightings {
            let Some(id) = *id else {
                fault("never sent", sighting);
                continue;
            };
            lives.entry(id).or_default().push(sighting);
            if sighting.attempt == 1 && latest.insert((sighting.consumer, id.0), id.1) > Some(id.1)
            {
                fault("reordered", &id);
            }
        }
        let (mut confirmed, mut again) = (0, 0);
        for (id, life) in &mut lives {
            life.sort_by_key(|sighting| sighting.attempt);
            for [earlier, later] in life.array_windows() {
                again += 1;
                // The broker's clock counts whole milliseconds.
                let lease_end = earlier.asked + earlier.lease - Duration::from_millis(1);
                if earlier.ack == Told::Done {
                    fault("back after its ack", &(id, earlier, later));
                } else if earlier.attempt == later.attempt || later.given < lease_end {
                    fault("duplicated within its lease", &(id, earlier, later));
                }
            }
            if life.last().is_some_and(|last| last.ack == Told::NotDone) {
                fault("lost after a delivery", &(id, life.last()));
            }
        }
        for batch @ (producer, numbers, told) in &self.batches {
            let seen = numbers.clone().filter_map(|n| lives.remove(&(*producer, n))).count();
            match told {
                Told::Done if seen == numbers.len() => confirmed += seen,
                Told::Done => fault("lost", batch),
                Told::NotDone if seen > 0 => fault("stored though refused", batch),
                _ if seen > 0 && seen < numbers.len() => fault("stored in part", batch),
                _ => {}
            }
        }
        lives.keys().for_each(|id| fault("never sent", id));
        if confirmed == 0 {
            fault("no write succeeded", &self.batches.first());
        }
        let in_doubt = self.batches.iter().filter(|(.., told)| *told == Told::Nothing).count();
        match faults.is_empty() {
            true => Ok(format!(
                "{confirmed} messages confirmed and none lost, {in_doubt} writes in doubt, \
                 {again} redeliveries"
            )),
            false => Err(format!("{faults:#?}")),
        }
    }
}

#[test]
fn the_judge_notices_each_kind_of_fault() {
    let (now, lease) = (Instant::now(), Duration::from_secs(1));
    let seen = |number, attempt, second: u32, ack| {
        let at = now + lease * second;
        (Some((0, number)), Sighting { consumer: 0, attempt, asked: at, given: at, lease, ack })
    };
    let judge = |told, sightings: &[_]| {
        Ledger { batches: vec![(0, 0..2, told)], sightings: sightings.to_vec() }.judge()
    };
    let [first, second] = [0, 1].map(|number| seen(number, 1, 0, Told::Done));
    let dropped = seen(1, 1, 0, Told::NotDone);
    assert!(
        judge(Told::Done, &[first.clone(), dropped.clone(), seen(1, 2, 1, Told::Done)]).is_ok()
    );
    for (fault, told, rest) in [
        ("lost", Told::Done, vec![]),
        ("stored in part", Told::Nothing, vec![]),
        ("stored though refused", Told::NotDone, vec![]),
        ("lost after a delivery", Told::Done, vec![dropped.clone()]),
        ("back after its ack", Told::Done, vec![second.clone(), seen(1, 2, 1, Told::Done)]),
        ("duplicated within its lease", Told::Done, vec![dropped, seen(1, 2, 0, Told::Done)]),
        ("never sent", Told::Done, vec![second.clone(), seen(2, 1, 0, Told::Done)]),
    ] {
        let faults = judge(told, &[vec![first.clone()], rest].concat()).unwrap_err();
        assert!(faults.contains(&format!("{fault:?}")), "{fault}: {faults}");
    }
    assert!(judge(Told::Done, &[second, first]).unwrap_err().contains("reordered"));
}
