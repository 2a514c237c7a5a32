//! A data directory that an earlier stowq wrote, which every later one must open.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use super::{Rig, SimClock, SimDisk};
use crate::{
    model::{Budget, End, Name, Policy, Position, Result, Retention, Source},
    state::{After, Due, GroupRead, Idempotent, Nack, NewId, Receiver, Schedule, ScoreRule, Txn},
    storage::{Disk, OsDisk},
};

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1")
}

/// Reads the real files, sled's too, from a copy.
fn load() -> Arc<SimDisk> {
    let (scratch, disk) = (tempfile::tempdir().unwrap(), SimDisk::new(0));
    let copy = scratch.path().join("data");
    assert!(Command::new("cp").arg("-R").arg(fixture()).arg(&copy).status().unwrap().success());
    let real = OsDisk::open(&copy).unwrap();
    for name in real.list().unwrap() {
        disk.set_file(&name, Some(fs::read(copy.join("log").join(&name)).unwrap()));
    }
    let table = real.open_table().unwrap();
    disk.change_table(|rows| rows.extend(table.scan().map(Result::unwrap)));
    disk
}

#[test]
fn the_first_format_opens_with_its_index_and_without() {
    let (stored, expected) = (load(), fs::read_to_string(fixture().join("facts.txt")).unwrap());
    assert!(stored.change_table(|rows| rows.len()) > 3);
    for disk in [stored.copy(), stored.copy_log()] {
        let rig = Rig::open(disk, SimClock::new(), Rig::config(), 0).unwrap();
        assert_eq!(rig.facts(), Vec::from_iter(expected.lines()));
        let all = Budget::count(99);
        let jobs = rig.run(|txn| txn.list_range(b"jobs", None, 0, all)).unwrap();
        assert_eq!(rig.bodies(jobs), ["d", "e", "f", "g", "h"]);
        let (orders, _) =
            rig.run(|txn| txn.stream_range(b"orders", Position::ALL, End::Left, all)).unwrap();
        assert_eq!(rig.bodies(orders.iter().map(|entry| entry.payload)), ["p", "q", "r"]);
        let due = rig.run(|txn| txn.pop_due(b"later", all)).unwrap();
        assert_eq!(Vec::from_iter(due.iter().map(|item| item.id())), ["bare"]);
        let (dead, _) =
            rig.run(|txn| txn.list_dead(&Source::key("jobs"), Position::ALL, all)).unwrap();
        assert_eq!(
            (rig.bodies([dead[0].payload]), &*dead[0].note.reason),
            (vec!["c".into()], "no")
        );
        let once = Idempotent::new(None, b"token", b"request").unwrap();
        assert_eq!(rig.run(|txn| txn.recall(&once)).unwrap(), Some(Name::new("reply")));
    }
}

/// Every kind of fact, phase and effect.
fn script() -> [fn(&mut Txn) -> Result<()>; 4] {
    fn receiver(source: Source) -> Receiver {
        Receiver {
            sources: vec![source],
            consumer: Name::new("ann"),
            lease_ms: None,
            session: None,
        }
    }
    fn letters(text: &str) -> Vec<&[u8]> {
        text.as_bytes().chunks(1).collect()
    }
    [
        |txn| {
            let policy = Policy { max_length: 100, in_end: Some(End::Right), ..Policy::default() };
            txn.change_policy(&Source::key("jobs"), |_| Ok(Some(policy)))?;
            txn.push(b"jobs", None, &letters("abcdefgh"))?;
            let got = txn.receive(&receiver(Source::key("jobs")), Budget::count(4))?.deliveries;
            for (delivery, nack) in
                got[1..].iter().zip([Nack::DelayMs(9), Nack::Dead, Nack::Release])
            {
                txn.nack(&[delivery.receipt], nack, "no")?;
            }
            txn.push(b"gone", Some(End::Left), &letters("xy"))?;
            txn.delete_key(b"gone").map(drop)
        },
        |txn| {
            let item = |id, due, message| Schedule { id: Some(id), due, message };
            let (body, never) = (&b"m"[..], Due::AfterMs(1 << 40));
            let items = [item("now", Due::AtMs(0), Some(&body)), item("then", never, Some(&body))];
            txn.schedule(b"later", &items, false)?;
            txn.schedule(b"later", &[item("then", Due::AfterMs(1 << 30), None)], false)?;
            txn.add_members(b"later", &[(1.5, b"bare")], ScoreRule::default())?;
            txn.receive(&receiver(Source::key("later")), Budget::count(1)).map(drop)
        },
        |txn| {
            txn.set_retention(
                b"orders",
                Some(Retention { max_length: Some(3), ..Default::default() }),
            )?;
            txn.append(b"orders", NewId::FromClock, &letters("opqr"))?;
            let once = Idempotent::new(None, b"token", b"request")?;
            txn.remember(&once, b"reply");
            Ok(())
        },
        |txn| {
            txn.create_group(b"orders", b"billing", After::Start, Some(1))?;
            txn.receive(&receiver(Source::group("orders", "billing")), Budget::count(1))?;
            let read = GroupRead {
                group: Name::new("billing"),
                consumer: Name::new("bob"),
                streams: vec![(Name::new("orders"), None)],
                budget: Budget::count(1),
                no_ack: false,
                claim_idle_ms: None,
            };
            txn.read_group(&read).map(drop)
        },
    ]
}

#[test]
#[ignore = "writes the fixture, for a format that has none"]
fn write_the_fixture() {
    let (mut rig, dir) = (Rig::new(), fixture());
    assert!(!dir.exists(), "a format that was released keeps its fixture");
    let [checkpointed @ .., last] = script();
    checkpointed.into_iter().for_each(|step| rig.run(|txn| step(txn)).unwrap());
    rig.await_first_checkpoint();
    rig.clock.set_ms(SimClock::START_MS);
    rig.run(|txn| last(txn)).unwrap();

    let table = OsDisk::open(&dir).unwrap().open_table().unwrap();
    let rows = rig.disk.change_table(|rows| rows.clone());
    table.write(rows.into_iter().map(|(key, value)| (key, Some(value))).collect()).unwrap();
    table.set_in_doubt(false).unwrap();
    for name in rig.disk.files().iter().filter(|name| !name.ends_with(".spare")) {
        fs::write(dir.join("log").join(name), rig.disk.file(name)).unwrap();
    }
    fs::write(dir.join("facts.txt"), rig.facts().join("\n") + "\n").unwrap();
    fs::remove_file(dir.join("lock")).unwrap();
}
