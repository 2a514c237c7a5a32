//! Damage to real files: sled's own, and the log as `stowq check` reports it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use stowq::proto::*;
use tonic::Code;

use super::SMALL_SEGMENTS;
use crate::harness::{Broker, failure, messages, stowq, text};

const BODIES: [&str; 3] = ["first-body", "second-body", "third-body"];

/// Whether `stowq check` succeeded, and all that it printed.
pub fn check(dir: &Path, args: &[&str]) -> (bool, String) {
    let output = stowq().arg("check").arg(dir).args(args).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// A running broker whose stream `orders` has `BODIES` as `1-0` to `3-0`, a frame each.
async fn three_orders() -> Broker {
    let broker = Broker::start_with(SMALL_SEGMENTS);
    for (ms, body) in (1..).zip(BODIES) {
        let (key, messages, first_id) = ("orders".into(), messages([body]), format!("{ms}-0"));
        let append = AppendRequest { key, messages, first_id, ..Default::default() };
        broker.client().stream().append(append).await.unwrap();
    }
    broker
}

async fn orders(broker: &Broker) -> Result<Vec<String>, tonic::Status> {
    let range = StreamServiceRangeRequest { key: "orders".into(), ..Default::default() };
    let entries = broker.client().stream().range(range).await?.into_inner().entries;
    Ok(entries.iter().map(|entry| text(entry.message.as_ref().unwrap())).collect())
}

/// Flips a bit `beyond` bytes past where the second body begins. Returns where that is.
fn flip(broker: &Broker, beyond: usize) -> usize {
    let path = broker.data_dir.join("log/0000000001.seg");
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(BODIES[1].len()).position(|it| it == BODIES[1].as_bytes()).unwrap();
    bytes[at + beyond] ^= 1;
    fs::write(path, bytes).unwrap();
    at
}

async fn salvage_leaves_the_other_two(mut broker: Broker) {
    let (damaged, saved) = (broker.data_dir.clone(), broker.scratch().join("saved"));
    let args = ["--salvage", saved.to_str().unwrap()];
    let (succeeded, said) = check(&damaged, &args);
    assert!(succeeded && said.contains("messages saved: 2"), "{said}");
    assert!(check(&damaged, &args).1.contains("exists"));
    assert!(check(&saved, &[]).0 && !check(&damaged, &[]).0);
    broker.data_dir = saved;
    broker.restart();
    assert_eq!(orders(&broker).await.unwrap(), [BODIES[0], BODIES[2]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn check_passes_a_sound_directory_dumps_it_and_refuses_what_it_cannot_check() {
    let mut broker = three_orders().await;
    let (succeeded, said) = check(&broker.data_dir, &[]);
    assert!(!succeeded && said.contains("in use by another stowq"), "{said}");
    broker.stop();
    let (succeeded, said) = check(&broker.data_dir, &[]);
    assert!(succeeded && said.ends_with("payloads: 3, no damage\n"), "{said}");
    let (_, dump) = check(&broker.data_dir, &["--dump"]);
    assert!(dump.starts_with("log/0000000001.seg at offset 4096: frame 1, 2"), "{dump}");
    assert!(dump.contains("name: \"orders\"") && dump.contains("first: 2-0, count: 1"), "{dump}");

    let missing = broker.scratch().join("missing");
    let (succeeded, said) = check(&missing, &[]);
    assert!(!succeeded && said.contains("not a data directory") && !missing.exists(), "{said}");
}

/// nats-server issue 7549.
#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_payload_is_named_by_a_read_and_by_check() {
    let mut broker = three_orders().await;
    broker.stop();
    let place = format!("log/0000000001.seg at offset {}", flip(&broker, 0) - 4);
    broker.restart();
    let read = orders(&broker).await;
    assert!(read.as_ref().unwrap_err().message().contains(&place));
    assert_eq!(failure(read), (Code::DataLoss, "DAMAGED".into()));
    broker.stop();
    let (_, said) = check(&broker.data_dir, &[]);
    assert!(said.starts_with(&place) && said.contains(r#""2-0" of the key "orders""#), "{said}");
    assert!(check(&broker.data_dir, &["--json"]).1.contains(r#"[["orders","2-0"]]"#));
    salvage_leaves_the_other_two(broker).await;
}

/// nats-server issue 7549.
#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_frame_is_named_by_a_refusal_to_start_and_by_check() {
    let mut broker = three_orders().await;
    broker.stop();
    fs::remove_dir_all(broker.data_dir.join("index")).unwrap();
    let place = format!("log/0000000001.seg at offset {}:", flip(&broker, 22) / 4096 * 4096);
    let refusal = broker.try_restart().unwrap_err();
    assert!(refusal.contains(&place) && refusal.contains("stowq check"), "{refusal}");
    let (_, said) = check(&broker.data_dir, &[]);
    assert!(said.starts_with(&place) && said.contains(r#"["orders"]"#), "{said}");
    salvage_leaves_the_other_two(broker).await;
}

/// liftbridge issue 411.
#[tokio::test(flavor = "multi_thread")]
async fn damage_to_any_file_of_the_index_costs_only_a_rebuild() {
    let (mut broker, mut rng) =
        (three_orders().await, fastrand::Rng::with_seed(super::setting("STOWQ_SEED", 0)));
    for (name, harm) in
        ["conf", "db", "snap"].into_iter().flat_map(|it| (0..4).map(move |n| (it, n)))
    {
        // sled takes its snapshot as it opens.
        broker.stop();
        broker.restart();
        broker.stop();
        let paths =
            fs::read_dir(broker.data_dir.join("index")).unwrap().map(|it| it.unwrap().path());
        let is_it = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with(name);
        let path = paths.filter(is_it).max().expect(name);
        let mut bytes = fs::read(&path).unwrap();
        let at = rng.choice(Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at] != 0))).unwrap();
        match harm {
            0 => bytes[at] ^= 1,
            1 => bytes.fill(0),
            _ => bytes.truncate(at),
        }
        if harm == 3 { fs::remove_file(path) } else { fs::write(path, bytes) }.unwrap();
        // sled may abort the process over its files, and the next start then does without them.
        if broker.try_restart().is_err() {
            broker.restart();
        }
        assert_eq!(orders(&broker).await.unwrap(), BODIES, "harm {harm} to {name}");
    }
}
