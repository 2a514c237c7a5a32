//! Nothing acknowledged is lost: the real binary under kills, power cuts, damage and full disks.

mod damage;
mod ledger;
mod load;
mod root;
mod space;

use std::{fs, time::Instant};

use fastrand::Rng;

use self::load::Load;
use crate::harness::Broker;

/// Small enough for every life to roll, checkpoint and reclaim.
const SMALL_SEGMENTS: &[&str] = &["--segment-size", "128KiB"];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Kills `broker` under load `count` times, calls `while_down` after each, and judges the outcome.
async fn survive(broker: &mut Broker, count: u64, mut while_down: impl FnMut(&Broker, &mut Rng)) {
    let (seed, began) = (setting("STOWQ_SEED", 0), Instant::now());
    let mut rng = Rng::with_seed(seed);
    let load = Load::start(broker, &mut rng).await;
    for _ in 0..count {
        load.await_replies(rng.u64(1..300)).await;
        broker.kill();
        while_down(broker, &mut rng);
        broker.restart();
    }
    let verdict = load.finish().await.judge();
    broker.stop();
    assert!(damage::check(&broker.data_dir, &[]).0, "the log is left damaged");
    let summary = verdict.unwrap_or_else(|faults| panic!("with seed {seed}: {faults}"));
    println!("{count} restarts in {:.1?}: {summary}", began.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_under_load_lose_nothing_and_bring_nothing_back() {
    let mut broker = Broker::start_with(SMALL_SEGMENTS);
    survive(&mut broker, setting("STOWQ_KILLS", 10), |broker, rng| {
        if rng.u32(..10) == 0 {
            fs::remove_dir_all(broker.data_dir.join("index")).unwrap();
        }
    })
    .await;
}
