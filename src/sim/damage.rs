//! Damage to files at rest. The outcome is full recovery or an error that names the cause.

use std::sync::Arc;

use fastrand::Rng;

use super::{
    Rig, SimDisk,
    history::{Generator, History},
    seeds, setting,
};
use crate::{
    broker::check::{Inspection, Report, Salvaged},
    model::{Budget, End, Location, Name, Position, Reason, Result, Source},
    state::{After, NewId, Receiver},
    storage::{Disk, place},
};

const BLOCK: usize = 4096;

#[derive(Clone, Copy, Debug)]
enum Harm {
    Flip,
    ZeroBlock,
    ZeroAll,
    Truncate,
    Delete,
}

impl Harm {
    fn apply(self, disk: &SimDisk, name: &str, rng: &mut Rng) {
        let mut bytes = disk.file(name);
        // Most of a file is padding.
        let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
        let at = rng.choice(used).unwrap_or(0);
        match self {
            Self::Flip => bytes[at] ^= 1 << rng.u32(..8),
            Self::ZeroBlock => bytes[at / BLOCK * BLOCK..][..BLOCK].fill(0),
            Self::ZeroAll => bytes.fill(0),
            Self::Truncate => bytes.truncate(at),
            Self::Delete => return disk.set_file(name, None),
        }
        disk.set_file(name, Some(bytes));
    }
}

fn start(disk: &Arc<SimDisk>, like: &Rig) -> Result<Rig> {
    Rig::open(disk.clone(), like.clock.clone(), like.config, 0)
}

fn check(disk: &SimDisk) -> Report {
    Inspection::of(disk).unwrap().verify(&|_, _| {}).unwrap()
}

fn salvage(disk: &SimDisk, like: &Rig) -> (Rig, Salvaged) {
    let (new, config) = (SimDisk::new(0), Rig::config());
    let inspection = Inspection::of(disk).unwrap();
    let (_, salvaged) = inspection.salvage(new.clone(), config.space, &|_, _| {}).unwrap();
    assert!(check(&new).damage.is_empty());
    (Rig::open(new, like.clock.clone(), config, 0).unwrap(), salvaged)
}

fn files(disk: &SimDisk) -> Vec<Vec<u8>> {
    disk.files().iter().map(|name| disk.file(name)).collect()
}

/// The sizes and checksums of the sound payloads.
fn payloads(facts: &[String]) -> std::collections::BTreeSet<&str> {
    facts.iter().filter_map(|fact| Some(fact.split_once(" => ")?.1)).collect()
}

#[test]
fn no_damage_to_any_file_is_a_silent_loss_and_what_is_salvaged_works() {
    seeds(setting("STOWQ_DAMAGED_LOGS").unwrap_or(12), |seed| {
        let (mut rng, mut history) = (Rng::with_seed(seed), History::new(seed));
        history.live_and_crash();
        let mut rig = history.rig;
        Generator::new(rng.fork()).exercise(&mut rig, 20);
        rig.fall_quiet();
        let facts = rig.facts();
        assert!(check(&rig.disk).damage.is_empty());
        let harms = [Harm::Flip, Harm::ZeroBlock, Harm::ZeroAll, Harm::Truncate, Harm::Delete];
        let mut names = rig.disk.files();
        names.dedup_by(|a, b| a.ends_with(".spare") && b.ends_with(".spare"));
        for (name, harm) in names.iter().flat_map(|name| harms.map(|harm| (name, harm))) {
            let disk = if rng.bool() { rig.disk.copy() } else { rig.disk.copy_log() };
            harm.apply(&disk, name, &mut rng);
            let (before, report) = (files(&disk), check(&disk));
            let case = format!("{harm:?} of {name}: {report:?}");
            let (mut salvaged, _) = salvage(&disk, &rig);
            if report.damage.is_empty() {
                assert_eq!(payloads(&salvaged.facts()), payloads(&facts), "{case}");
            }
            match start(&disk, &rig).map(|rig| rig.facts()) {
                Err(error) => {
                    assert_eq!(error.reason, Reason::Corrupt, "{case}");
                    assert!(error.message.contains(name), "{case}: {error}");
                    assert!(files(&disk) == before, "{case}: a refusal changed the log");
                    assert!(!report.damage.is_empty(), "{case}: the check missed {error}");
                }
                Ok(found) => {
                    assert_eq!(found.len(), facts.len(), "{case}");
                    for (found, fact) in found.iter().zip(&facts).filter(|(a, b)| a != b) {
                        let (holder, _) = found.split_once(" unreadable").expect(&case);
                        assert!(fact.starts_with(holder), "{case}: {found} should be {fact}");
                        assert!(!report.damage.is_empty(), "{case}: the check missed {found}");
                    }
                }
            }
            Generator::new(rng.fork()).exercise(&mut salvaged, 20);
        }
    });
}

/// A list with one message in each of 40 frames, over three segments.
fn forty_pushes() -> (Rig, Vec<Location>) {
    let rig = Rig::new();
    for n in 0..40 {
        rig.run(|txn| txn.push(b"jobs", None, &[n.to_string().as_bytes()])).unwrap();
    }
    rig.fall_quiet();
    let locations = listed(&rig, "jobs");
    (rig, locations)
}

fn listed(rig: &Rig, key: &str) -> Vec<Location> {
    rig.run(|txn| txn.list_range(key.as_bytes(), None, 0, Budget::count(99))).unwrap()
}

fn numbers(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|n| n.to_string()).collect()
}

fn change(disk: &SimDisk, segment: u32, change: impl FnOnce(&mut [u8])) {
    let name = format!("{segment:010}.seg");
    let mut bytes = disk.file(&name);
    change(&mut bytes);
    disk.set_file(&name, Some(bytes));
}

fn frame_of(payload: Location) -> usize {
    payload.offset as usize / BLOCK * BLOCK
}

/// nats-server issue 7549.
#[test]
fn a_flipped_bit_in_a_payload_is_named_when_it_is_read_and_spares_its_neighbours() {
    let (mut rig, pushed) = forty_pushes();
    let hit = pushed[20];
    change(&rig.disk, hit.segment, |bytes| bytes[hit.end() as usize - 1] ^= 1);
    rig.crash_without_index();
    let read = rig.read(&listed(&rig, "jobs")).into_iter().map(|it| it.message(String::new));
    let errors: Vec<_> = read.enumerate().filter_map(|(n, it)| Some((n, it.err()?))).collect();
    let [(20, error)] = &errors[..] else { panic!("{errors:?}") };
    assert!(error.message.contains(&place(hit.segment, hit.offset)), "{error}");

    let [damage] = &check(&rig.disk).damage[..] else { panic!() };
    assert!(damage.damage.starts_with(&place(hit.segment, hit.offset)));
    assert_eq!(damage.messages, [("jobs".into(), None)]);
    let (saved, _) = salvage(&rig.disk, &rig);
    assert_eq!(saved.bodies(listed(&saved, "jobs")), numbers((0..20).chain(21..40)));
}

/// nats-server issue 7549.
#[test]
fn a_flipped_bit_in_a_frame_is_named_at_the_start_and_the_rest_can_be_salvaged() {
    // In the first frame, which made the key; in an older segment; and in the last frame.
    for (n, key) in [(0, "salvaged-1"), (20, "jobs"), (39, "jobs")] {
        for in_header in [true, false] {
            let (rig, pushed) = forty_pushes();
            let (hit, frame) = (pushed[n], frame_of(pushed[n]));
            let at = if in_header { frame + 30 } else { hit.end() as usize + 9 };
            change(&rig.disk, hit.segment, |bytes| bytes[at] ^= 1);
            let error = start(&rig.disk, &rig).err().expect("it started");
            assert!(error.message.starts_with(&place(hit.segment, frame as u32)), "{error}");

            let [damage] = &check(&rig.disk).damage[..] else { panic!() };
            assert_eq!(damage.keys_nearby.contains("jobs"), n > 0);
            let (saved, salvaged) = salvage(&rig.disk, &rig);
            assert_eq!((salvaged.messages, salvaged.renamed_keys.len()), (39, usize::from(n == 0)));
            assert_eq!(saved.bodies(listed(&saved, key)), numbers((0..40).filter(|it| *it != n)));
        }
    }
}

#[test]
fn a_salvage_needs_neither_the_manifest_nor_any_segments_header() {
    let (rig, _) = forty_pushes();
    rig.disk.set_file("manifest", None);
    for segment in rig.segments() {
        change(&rig.disk, segment, |bytes| bytes[..BLOCK].fill(0));
    }
    let (saved, _) = salvage(&rig.disk, &rig);
    assert_eq!(saved.bodies(listed(&saved, "jobs")), numbers(0..40));
}

/// nats-server issue 5412.
#[test]
fn frames_cut_off_the_end_are_missed_by_the_index_and_by_the_manifest() {
    for witness_is_index in [true, false] {
        let (mut rig, pushed) = forty_pushes();
        let older_manifest = rig.disk.file("manifest");
        rig.await_first_checkpoint();
        change(&rig.disk, pushed[38].segment, |bytes| bytes[frame_of(pushed[38])..].fill(0));
        match witness_is_index {
            true => rig.disk.set_file("manifest", Some(older_manifest)),
            false => rig.disk.remove_table().unwrap(),
        }
        for _ in 0..2 {
            let error = start(&rig.disk, &rig).err().expect("it started");
            assert!(
                error.message.contains("frames 39 to 41 were synced, and are missing"),
                "{error}"
            );
        }
    }
}

/// liftbridge issue 411.
#[test]
fn a_damaged_index_is_rebuilt_from_the_log() {
    let (mut rig, _) = forty_pushes();
    rig.rest();
    let facts = rig.facts();
    for key in rig.disk.change_table(|rows| Vec::from_iter(rows.keys().copied())) {
        for lose_it in [true, false] {
            let disk = rig.disk.copy();
            disk.change_table(|rows| match lose_it {
                true => drop(rows.remove(&key)),
                false => rows.get_mut(&key).unwrap()[1] ^= 1,
            });
            assert_eq!(start(&disk, &rig).unwrap().facts(), facts, "record {key:#x}");
        }
    }
}

/// nats-server issue 6611.
#[test]
fn a_drained_streams_last_id_and_groups_outlast_its_segments_and_the_index() {
    let mut rig = Rig::new();
    let (sources, consumer) = (vec![Source::group("orders", "billing")], Name::new("w"));
    let receiver = Receiver { sources, consumer, lease_ms: None, session: None };
    let id = Position::new(u64::MAX / 2, 7);
    rig.run(|txn| {
        txn.create_group(b"orders", b"billing", After::Start, None)?;
        txn.append(b"orders", NewId::Exactly(id), &[&b"a"[..]])?;
        let delivery = txn.receive(&receiver, Budget::count(1))?.deliveries.remove(0);
        txn.ack(&[delivery.receipt])?;
        txn.trim(b"orders", Default::default(), Position::MAX)
    })
    .unwrap();
    while rig.segments()[0] == 1 {
        rig.run(|txn| txn.push(b"other", None, &[&b"x"[..]])).unwrap();
        rig.run(|txn| txn.pop(&["other"], Some(End::Left), Budget::count(1))).unwrap();
        rig.upkeep();
    }
    rig.crash_without_index();
    let details = rig.run(|txn| txn.describe_key(b"orders")).unwrap();
    assert_eq!((details.summary.length, details.stream.unwrap().0.tally.last_id), (0, id));
    assert_eq!(details.sources[0].progress, Some((id, 0)));
    let next = rig.run(|txn| txn.append(b"orders", NewId::FromClock, &[&b"b"[..]]));
    assert_eq!(next.ok(), id.step(1));
}
