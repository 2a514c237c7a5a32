//! `stowq backup`, with the log being reclaimed under it.

use std::{
    path::Path,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use stowq::proto::*;
use tokio::{
    io::{AsyncReadExt, copy},
    net::TcpListener,
    process::{Child, Command},
    sync::oneshot,
};

use super::{Broker, Client, MIB, assert_says, cli, fs, status, stowq, until};
use crate::harness::{message, text};

/// More than the sockets and the client's window hold, so that a backup cannot run ahead.
const BALLAST_MIB: usize = 24;

async fn push(client: &Client, key: &str, body: impl AsRef<[u8]>) {
    let request =
        PushRequest { key: key.into(), messages: vec![message(body)], ..Default::default() };
    client.list().push(request).await.unwrap();
}

async fn delete(client: &Client, key: &str) {
    client.admin().delete_key(DeleteKeyRequest { key: key.into() }).await.unwrap();
}

async fn with_ballast(args: &[&str]) -> Broker {
    let broker = Broker::start_with(&[&["--segment-size", "1MiB"], args].concat());
    let client = broker.client();
    for _ in 0..2 * BALLAST_MIB {
        push(&client, "ballast", vec![7; MIB / 2]).await;
    }
    broker
}

/// Starts a backup to `copy` through a relay, which holds it up after its first mebibyte until it
/// is told to go on, and breaks the connection if it never is.
async fn begin_backup(broker: &Broker) -> (Child, oneshot::Sender<()>) {
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut command = Command::from(stowq());
    command.args(["backup", "copy", "--server", &relay.local_addr().unwrap().to_string()]);
    command.current_dir(broker.scratch()).stderr(Stdio::piped()).kill_on_drop(true);
    let backup = command.spawn().unwrap();
    let (mut calls, mut to_client) = relay.accept().await.unwrap().0.into_split();
    let upstream = tokio::net::TcpStream::connect(broker.address("grpc")).await.unwrap();
    let (mut replies, mut to_broker) = upstream.into_split();
    let upward = tokio::spawn(async move { copy(&mut calls, &mut to_broker).await });
    copy(&mut (&mut replies).take(MIB as u64), &mut to_client).await.unwrap();
    let (go_on, told) = oneshot::channel();
    tokio::spawn(async move {
        if told.await.is_ok() {
            let _ = copy(&mut replies, &mut to_client).await;
        }
        upward.abort();
    });
    (backup, go_on)
}

fn restore(dir: &Path) -> Result<Broker, String> {
    let mut broker = Broker::stopped(&[]);
    fs::rename(dir, &broker.data_dir).unwrap();
    broker.try_restart().map(|()| broker)
}

/// The restored broker, having checked that `kept` begins with the first `acked` numbers.
async fn verify(original: &Broker, name: &str, acked: usize) -> Broker {
    assert!(!original.scratch().join(name).join("index").exists());
    cli(original, &format!("check {name}")).unwrap();
    let restored = restore(&original.scratch().join(name)).unwrap();
    let range = ListServiceRangeRequest { key: "kept".into(), max: 10_000, ..Default::default() };
    let kept = restored.client().list().range(range).await.unwrap().into_inner().messages;
    assert!(kept.len() >= acked, "{} of {acked}", kept.len());
    assert!(kept.iter().map(text).eq((0..kept.len()).map(|n| n.to_string())));
    restored
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_under_load_and_reclaim_has_all_that_was_acknowledged_before_it() {
    let (broker, acked) = (with_ballast(&[]).await, Arc::new(AtomicUsize::new(0)));
    let (client, writer, count) = (broker.client(), broker.client(), acked.clone());
    // Each segment gets a few messages that stay, which reclaim must then move.
    let load = tokio::spawn(async move {
        for n in 0..5_000 {
            push(&writer, "kept", n.to_string()).await;
            count.store(n + 1, SeqCst);
            push(&writer, "churn", vec![1; 64 << 10]).await;
            delete(&writer, "churn").await;
        }
    });
    until(async || acked.load(SeqCst) >= 40).await;

    let before = acked.load(SeqCst);
    let (mut backup, go_on) = begin_backup(&broker).await;
    delete(&client, "ballast").await;
    let resume_at = acked.load(SeqCst) + 100;
    let log = async || status(&client).await.log.unwrap();
    until(async || acked.load(SeqCst) >= resume_at && log().await.restated_bytes > 0).await;
    go_on.send(()).unwrap();
    assert!(backup.wait().await.unwrap().success());
    until(async || log().await.reclaimed_bytes >= (BALLAST_MIB * MIB) as u64).await;

    // This one begins on a log whose start has been reclaimed.
    let later = acked.load(SeqCst);
    cli(&broker, "backup later/").unwrap();
    load.abort();
    let restored = verify(&broker, "copy", before).await;
    assert!(
        cli(&restored, "key list")
            .unwrap()
            .contains(&format!("ballast\tlist\t{}", 2 * BALLAST_MIB))
    );
    push(&restored.client(), "kept", "it takes writes").await;
    verify(&broker, "later", later).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_interrupted_backup_is_no_data_directory() {
    let broker = with_ballast(&[]).await;
    let (copy, partial) = (broker.scratch().join("copy"), broker.scratch().join("copy.partial"));

    let (backup, go_on) = begin_backup(&broker).await;
    drop(go_on);
    let output = backup.wait_with_output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no backup was made"));
    assert!(!output.status.success() && !copy.exists() && !partial.exists());

    let (mut backup, _go_on) = begin_backup(&broker).await;
    backup.kill().await.unwrap();
    assert!(!copy.exists() && cli(&broker, "check copy.partial").is_err());
    assert_says(restore(&partial).map(drop), "manifest");

    assert_says(cli(&broker, "backup data"), "exists");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_backup_does_not_hold_up_reclaim_for_ever() {
    let broker = with_ballast(&["--stall-timeout", "100ms"]).await;
    let (client, (backup, go_on)) = (broker.client(), begin_backup(&broker).await);
    delete(&client, "ballast").await;
    until(async || status(&client).await.log.unwrap().reclaimed_bytes > 0).await;
    go_on.send(()).unwrap();
    let output = backup.wait_with_output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("--stall-timeout"));
    assert!(!broker.scratch().join("copy").exists());
}
