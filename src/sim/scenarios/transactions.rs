//! `Transact`: all or nothing.

use std::sync::Arc;

use super::*;
use crate::{
    broker::pubsub::{Publication, Scope},
    model::{Glob, Rights},
};

const KINDS: [Kind; 3] = [Kind::List, Kind::SortedSet, Kind::Stream];

fn transact(s: &Scene, operations: impl Fn(&mut Visit) -> Result<()>) -> Result<()> {
    s.run(|visit| Txn::atomically(visit, &operations))
}

/// The exactly-once step.
fn forward(visit: &mut Visit, got: &[Got]) -> Result<()> {
    produce(visit, Kind::Stream, b"out", &got[0].body)?;
    visit.ack(&receipts(got)).map(drop)
}

#[test]
fn a_crash_leaves_both_the_ack_and_the_append_or_neither() {
    on_every_source(|s| {
        s.produce("a");
        let got = s.receive("w", 1);
        drop(s.begin(|visit| Txn::atomically(visit, |visit| forward(visit, &got))));
        s.crash();
        assert_eq!([s.counts(), s.entries(b"out")], ["leased 1", ""]);
        transact(s, |visit| forward(visit, &got)).unwrap();
        s.crash();
        assert_eq!(reason(transact(s, |visit| forward(visit, &got))), Reason::StaleReceipt);
        assert_eq!([s.counts(), s.entries(b"out")], ["", "a"]);
    });
}

#[test]
fn a_receipt_used_up_earlier_in_the_transaction_is_stale() {
    on_every_source(|s| {
        s.produce("a");
        let got = s.receive("w", 1);
        let then_forward = |first: &dyn Fn(&mut Visit) -> Result<()>| {
            transact(s, |visit| first(visit).and_then(|()| forward(visit, &got)))
        };
        let nack = |visit: &mut Visit| visit.nack(&receipts(&got), Nack::Dead, "").map(drop);
        assert_eq!(reason(then_forward(&nack)), Reason::StaleReceipt);
        if s.kind == Kind::SortedSet {
            let cancel = |visit: &mut Visit| visit.cancel(KEY, &[&got[0].id]).map(drop);
            assert_eq!(reason(then_forward(&cancel)), Reason::StaleReceipt);
        }
        assert_eq!([s.counts(), s.entries(b"out")], ["leased 1", ""]);
        then_forward(&|visit| visit.extend(&receipts(&got), None).map(drop)).unwrap();
    });
}

#[test]
fn a_key_cannot_be_given_two_types_even_by_a_write_of_nothing() {
    let s = Scene::new(Kind::List, Rig::new(), false);
    for (first, second) in KINDS.into_iter().flat_map(|first| KINDS.map(|second| (first, second))) {
        for bodies in ["b", ""] {
            let result = transact(&s, |visit| {
                produce(visit, first, KEY, "a").and_then(|()| produce(visit, second, KEY, bodies))
            });
            let expected = if first == second { Ok(()) } else { Err(Reason::WrongType) };
            assert_eq!(result.map_err(|error| error.reason), expected);
            assert_eq!(s.ok(|txn| txn.delete_key(KEY)), first == second);
        }
    }
}

#[test]
fn room_and_ids_are_counted_over_the_whole_transaction() {
    on(Kind::List, |s| {
        s.policy(|policy| policy.max_length = 3);
        s.produce("a");
        let twice = |write: &dyn Fn(&mut Visit) -> Result<()>| {
            reason(transact(s, |visit| write(visit).and_then(|()| write(visit))))
        };
        s.produce("b");
        assert_eq!(twice(&|visit| produce(visit, Kind::List, KEY, "c")), Reason::ListFull);
        let id = NewId::Exactly(Position::new(5, 0));
        let append = |visit: &mut Visit| visit.append(b"out", id, &words("x")).map(drop);
        assert_eq!(twice(&append), Reason::IdTooSmall);
        assert_eq!([s.listed(KEY), s.entries(b"out")], ["a b", ""]);
    });
}

#[test]
fn a_waiter_sees_none_of_a_transaction_until_it_can_see_all() {
    on_every_source(|s| {
        let mut waiting = s.await_delivery(&s.receiver("w"), 9);
        transact(s, |visit| {
            ["a", "b"].iter().try_for_each(|body| produce(visit, s.kind, KEY, body))
        })
        .unwrap();
        assert_eq!(shown(&s.delivered(&mut waiting)), "a#1 b#1");
    });
}

#[test]
fn a_publish_goes_out_only_after_the_sync_and_only_if_all_succeeds() {
    let s = Scene::new(Kind::List, Rig::new(), false);
    let (pubsub, rights) = (&s.engine.pubsub, Arc::new(Rights::All));
    let subscriber = pubsub.subscriber(rights.clone());
    pubsub.update(&rights, subscriber.id, &[(Scope::Channel, b"news")], &[]).unwrap();
    let copies = || subscriber.mailbox.take(usize::MAX, 0).unwrap().len();
    let announce = |kind| {
        s.begin(|visit| {
            Txn::atomically(visit, |visit| {
                visit.publish(Publication::new(b"news", false, &words("pushed")))?;
                produce(visit, kind, KEY, "a")
            })
        })
    };

    let unsynced = announce(Kind::List);
    assert_eq!(copies(), 0);
    s.finish(unsynced).unwrap();
    assert_eq!(copies(), 1);
    assert_eq!((reason(s.finish(announce(Kind::Stream))), copies()), (Reason::WrongType, 0));
}

/// An operation that failed after its rehearsal would halt the broker, and with it this test.
#[test]
fn a_random_transaction_either_runs_whole_or_writes_nothing() {
    let (s, mut rng) = (Scene::new(Kind::List, Rig::new(), false), fastrand::Rng::with_seed(1));
    s.policy(|policy| policy.max_length = 4);
    let (mut held, mut outcomes) = (Vec::new(), [0; 2]);
    for _ in 0..1_500 {
        let seed = rng.u64(..);
        let operations = |visit: &mut Visit| {
            let mut rng = fastrand::Rng::with_seed(seed);
            (0..rng.u8(2..5)).try_for_each(|_| {
                let key = rng.choice([KEY, b"other"]).unwrap();
                let got: Vec<Got> = rng.choice(held.iter().cloned()).into_iter().collect();
                let bodies = rng.choice(["", "a", "a b"]).unwrap();
                let stale = match rng.usize(..7) {
                    kind @ ..3 => return produce(visit, KINDS[kind], key, bodies),
                    3 => {
                        return visit
                            .cancel(key, &Vec::from_iter(got.iter().map(|got| &got.id)))
                            .map(drop);
                    }
                    4 => visit.ack(&receipts(&got)),
                    5 => visit.nack(&receipts(&got), Nack::Release, ""),
                    _ => visit.extend(&receipts(&got), None),
                };
                stale.map(|stale| assert!(stale.is_empty()))
            })
        };
        let keys = || s.run(|txn| (txn.list_keys(Glob(b"*"), None, 9), txn.observed()));
        let before = keys();
        let failed = transact(&s, operations).is_err();
        assert!(!failed || keys() == before);
        outcomes[usize::from(failed)] += 1;

        if rng.u8(..4) == 0 {
            s.ok(|txn| txn.delete_key(KEY).and(txn.delete_key(b"other")));
            held.clear();
        }
        if let Ok(received) = s.run(|txn| txn.receive(&s.receiver("w"), up_to(1))) {
            held.extend(s.got(received.deliveries));
        }
    }
    assert!(outcomes.iter().all(|count| *count > 300), "{outcomes:?}");
}
