//! Idempotency keys.

use super::*;
use crate::{model::Limits, state::Idempotent};

/// Produces `body` under `token`, and returns the reply: the time of the write that counted.
fn once(txn: &mut Txn, kind: Kind, token: &str, body: &str) -> Result<Name> {
    let write = Idempotent::new(Some(KEY), token.as_bytes(), body.as_bytes())?;
    if let Some(first) = txn.recall(&write)? {
        return Ok(first);
    }
    produce(txn, kind, KEY, body)?;
    let reply = Name::new(txn.now_ms().to_string());
    txn.remember(&write, &reply);
    Ok(reply)
}

#[test]
fn a_repeat_gets_the_first_reply_for_5_minutes_restart_or_not() {
    on_every_source(|s| {
        let write = |s: &Scene, body| s.run(|txn| once(txn, s.kind, "token", body));
        let first = write(s, "a");
        s.advance(5 * MINUTE - 1);
        s.crash();
        assert_eq!(write(s, "a"), first);
        assert_eq!(reason(write(s, "b")), Reason::IdempotencyMismatch);
        assert_eq!(s.counts(), "ready 1");
        s.advance(1);
        assert_ne!(write(s, "a"), first);
        assert_eq!(s.counts(), "ready 2");
    });
}

#[test]
fn a_write_that_a_crash_lost_takes_its_key_with_it() {
    on_every_source(|s| {
        drop(s.begin(|txn| once(txn, s.kind, "token", "a")));
        s.crash();
        s.ok(|txn| once(txn, s.kind, "token", "a"));
        assert_eq!(s.counts(), "ready 1");
    });
}

#[test]
fn full_memory_refuses_new_keys_and_forgets_none_early() {
    let mut config = Rig::config();
    config.limits = Limits { idempotency_bytes: 1_000, ..config.limits };
    let mut s = Scene::new(Kind::List, Rig::with(config), false);
    let write = |s: &Scene, token: u32| s.run(|txn| once(txn, s.kind, &token.to_string(), "a"));
    let accepted = (0..99).take_while(|token| write(&s, *token).is_ok()).count() as u32;
    s.advance(5 * MINUTE - 1);
    s.crash();
    assert_eq!(reason(write(&s, accepted)), Reason::IdempotencyFull);
    assert!((0..accepted).all(|token| write(&s, token).is_ok()));
    s.produce("unkeyed");
    assert_eq!(s.counts(), format!("ready {}", accepted + 1));
    s.advance(1);
    write(&s, accepted).unwrap();
}
