//! Faults that users of other queues have reported. Each test names its report. Those that need a
//! connection are in `tests/it/grpc/field_reports.rs`.

use std::{collections::HashSet, sync::Arc};

use super::*;
use crate::{
    broker::pubsub::{Publication, Scope},
    model::Rights,
};

/// jedis-mock issue 771.
#[test]
fn a_waiter_that_left_takes_nothing_and_the_rest_are_served_in_order() {
    on_every_source(|s| {
        let [a, mut b, mut c] = ["a", "b", "c"].map(|name| s.await_delivery(&s.receiver(name), 1));
        s.withdraw(a);
        s.produce("x y");
        assert_eq!(shown(&s.delivered(&mut b)), "x#1");
        assert_eq!(shown(&s.delivered(&mut c)), "y#1");
    });
    on(Kind::List, |s| {
        let [a, b, c] = [(); 3].map(|()| s.wait(|txn| txn.pop(&[KEY], None, up_to(1))));
        s.withdraw(a);
        s.produce("x y");
        let popped = [b, c].map(|mut popper| s.poll(&mut popper).unwrap().unwrap().unwrap().1[0]);
        assert_eq!(s.bodies(popped), ["x", "y"]);
    });
}

/// kvrocks issue 2473. The check and the going to sleep are one step, so the earliest that a push
/// can come is in the same visit.
#[test]
fn a_push_right_after_the_empty_check_wakes_the_consumer() {
    on_every_source(|s| {
        let receiver = s.receiver("a");
        let mut answer = s.ok(|visit| {
            let (waiter, answer) = visit.wait(move |txn| txn.receive(&receiver, up_to(1)));
            assert!(waiter.is_some());
            produce(visit, s.kind, KEY, "x").map(|()| answer)
        });
        let received = s.finish(answer.try_recv().expect("it woke")).unwrap();
        assert_eq!(shown(&s.got(received.deliveries)), "x#1");
    });
}

/// laravel/framework issue 22939.
#[test]
fn a_lease_held_by_a_dead_worker_outlasts_a_crash_and_then_runs_out() {
    on_every_source(|s| {
        s.produce("x");
        let first = s.receive_as(&s.consume("a", 1), 1);
        s.advance(20 * SECOND);
        s.crash();
        let mut b = s.await_delivery(&s.receiver("b"), 1);
        s.advance(30 * SECOND - 1);
        assert_eq!(s.counts(), "leased 1");
        s.advance(1);
        let second = s.delivered(&mut b);
        assert_eq!((shown(&second), &second[0].id), ("x#2".into(), &first[0].id));
    });
}

/// redis issue 5381.
#[test]
fn a_read_from_the_end_that_timed_out_gives_a_cursor_that_misses_nothing() {
    for before in ["", "old"] {
        on(Kind::Stream, |s| {
            s.produce(before);
            let mut cursors = [(KEY, After::End)];
            let empty = s.give_up(s.wait(move |txn| txn.read(&mut cursors, up_to(9)))).unwrap();
            assert!(empty[0].entries.is_empty());
            s.produce("new");
            let read = s.ok(|txn| txn.read(&mut [(KEY, After::Id(empty[0].cursor))], up_to(9)));
            assert_eq!(s.bodies(read[0].entries.iter().map(|entry| entry.payload)), ["new"]);
        });
    }
}

/// redis issue 6199.
#[test]
fn a_trim_spares_deliveries_unless_forced_and_then_reports_them() {
    on(Kind::Stream, |s| {
        s.produce("a b c");
        let got = s.receive("a", 3);
        assert_eq!(s.trim(keep_length(0, false)), (0, 0));
        assert_eq!(s.counts(), "leased 3");
        assert_eq!(s.trim(keep_length(0, true)), (3, 3));
        s.crash();
        assert_eq!(s.counts(), "");
        s.assert_stale(&got);
    });
}

/// nats-server issue 2083.
#[test]
fn removing_the_messages_that_fill_a_window_opens_it() {
    on_every_source(|s| {
        s.produce("a b");
        let session = s.consume("a", 2);
        let ids: Vec<_> = s.receive_as(&session, 9).into_iter().map(|got| got.id).collect();
        let mut next = s.await_delivery(&session, 9);
        let positions: Vec<_> = ids.iter().filter_map(|id| Position::parse(id, 0)).collect();
        s.ok(|txn| match s.kind {
            Kind::List => txn.delete_key(KEY).map(drop),
            Kind::SortedSet => txn.cancel(KEY, &ids).map(drop),
            Kind::Stream => txn.delete_entries(KEY, &positions).map(drop),
        });
        s.produce("c");
        assert_eq!(shown(&s.delivered(&mut next)), "c#1");
    });
}

/// redis issue 13957.
#[test]
fn lag_counts_only_the_entries_that_a_trim_left() {
    on(Kind::Stream, |s| {
        let lag = |s: &Scene| s.details().unwrap().progress.unwrap().1;
        s.produce("1 2 3 4 5");
        s.receive("a", 1);
        s.trim(keep_length(1, true));
        s.crash();
        assert_eq!(lag(s), 1);
        assert_eq!(shown(&s.receive("a", 9)), "5#1");
        assert_eq!(lag(s), 0);
    });
}

/// redis issue 9745.
#[test]
fn a_deleted_consumers_messages_go_to_the_next() {
    on_every_source(|s| {
        s.produce("x y z");
        let held = s.receive("a", 3);
        let mut b = s.await_delivery(&s.receiver("b"), 9);
        assert_eq!(s.ok(|txn| txn.delete_consumer(&s.source, b"a")), 3);
        assert_eq!(shown(&s.delivered(&mut b)), "x#1 y#1 z#1");
        s.assert_stale(&held);
    });
}

/// redis issue 11567.
#[test]
fn the_names_of_workers_that_left_expire() {
    on_every_source(|s| {
        s.produce(&numbers(1_002));
        let keeper = Receiver { lease_ms: Some(9 * HOUR), ..s.receiver("keeper") };
        s.receive_as(&keeper, 1);
        s.ok(|txn| {
            (0..1_000).try_for_each(|n| {
                let received = txn.receive(&s.receiver(&format!("worker-{n}")), up_to(1))?;
                txn.ack(&[received.deliveries[0].receipt]).map(drop)
            })
        });
        s.advance(HOUR - 1);
        s.crash();
        assert_eq!(s.consumer_count(), 1_001);
        s.advance(1);
        assert_eq!(s.consumer_count(), 1, "only the one that still holds a message stays");
    });
}

/// redis issue 6887.
#[test]
fn deleting_a_stream_or_a_group_fails_its_waiters_at_once() {
    for whole_stream in [true, false] {
        on(Kind::Stream, |s| {
            s.produce("x");
            let full = s.consume("full", 1);
            s.receive_as(&full, 1);
            let waiters = [full, s.consume("idle", 1), s.receiver("a"), s.receiver("b")]
                .map(|receiver| s.await_delivery(&receiver, 1));
            s.ok(|txn| match whole_stream {
                true => txn.delete_key(KEY),
                false => txn.delete_group(KEY, b"workers"),
            });
            for mut waiter in waiters {
                assert_eq!(reason(s.poll(&mut waiter).unwrap()), Reason::GroupNotFound);
            }
        });
    }
}

/// fakeredis-py issue 368.
#[test]
fn ids_rise_though_the_clock_goes_back_across_a_restart() {
    on(Kind::Stream, |s| {
        let append = |s: &Scene| s.ok(|txn| txn.append(KEY, NewId::FromClock, &words("x")));
        let first = append(s);
        s.trim(keep_length(0, true));
        s.clock.set_ms(s.now_ms() - 10 * SECOND);
        s.crash();
        assert!(append(s) > first);
    });
    on(Kind::SortedSet, |s| {
        let id = |s: &Scene| s.ok(|txn| schedule(txn, KEY, &words("x"), Due::AtMs(0)));
        let first = id(s);
        s.pop_due();
        s.clock.set_ms(s.now_ms() - 10 * SECOND);
        s.crash();
        assert!(id(s) > first);
    });
}

/// DotNetWorkQueue issue 347.
#[test]
fn a_slow_worker_cannot_touch_the_next_delivery() {
    on_every_source(|s| {
        s.produce("x");
        let slow = s.receive("a", 1);
        s.advance(30 * SECOND);
        let next = s.receive("b", 1);
        s.assert_stale(&slow);
        s.crash();
        s.assert_stale(&slow);
        assert_eq!(s.counts(), "leased 1");
        s.ack(&next);
    });
}

/// redis issue 14565.
#[test]
fn a_waiter_sleeping_until_a_late_message_gets_an_earlier_one_on_time() {
    on(Kind::SortedSet, |s| {
        let (start_ms, at) = (s.now_ms(), Due::AtMs);
        s.ok(|txn| schedule(txn, KEY, &words("late"), at(start_ms + MINUTE)));
        let mut receiver = s.await_delivery(&s.receiver("a"), 1);
        let mut popper = s.wait(|txn| txn.pop_due(KEY, up_to(1)));
        s.ok(|txn| schedule(txn, KEY, &words("soon too"), at(start_ms + 100)));
        s.advance(99);
        assert!(s.poll(&mut receiver).is_none() && s.poll(&mut popper).is_none());
        s.advance(1);
        assert_eq!(shown(&s.delivered(&mut receiver)), "soon#1");
        assert_eq!(s.bodies(s.poll(&mut popper).unwrap().unwrap()[0].payload), ["too"]);
    });
}

/// bull issue 183.
#[test]
fn messages_due_at_one_instant_come_in_the_order_they_were_scheduled() {
    on(Kind::SortedSet, |s| {
        let (bodies, due) = (numbers(20), Due::AtMs(s.now_ms() + MINUTE));
        for body in words(&bodies) {
            s.ok(|txn| schedule(txn, KEY, &[body], due));
        }
        s.advance(MINUTE);
        s.crash();
        assert_eq!(s.pop_due(), bodies);
    });
}

/// sidekiq issue 843. `tests/it/grpc/field_reports.rs` has the report's million.
#[test]
fn a_crash_amid_a_flood_of_overdue_messages_leaves_each_in_one_state() {
    let total = 4_000;
    let mut s = Scene::new(Kind::SortedSet, Rig::new(), false);
    let (batch, mut acked) = (total / 20, HashSet::new());
    for _ in 0..20 {
        s.ok(|txn| schedule(txn, KEY, &vec![&b"x"[..]; batch], Due::AtMs(0)));
    }
    let mut finish = |s: &Scene, got: Vec<Got>| {
        s.ack(&got);
        assert!(got.into_iter().all(|got| acked.insert(got.id)), "an acked message returned");
        acked.len()
    };
    for round in 1..=3 {
        let done = finish(&s, s.receive("a", batch));
        s.receive("a", batch);
        drop(s.begin(|txn| txn.receive(&s.receiver("a"), up_to(batch))));
        s.crash();
        let leased = round * batch;
        assert_eq!(s.counts(), format!("ready {}, leased {leased}", total - done - leased));
    }
    s.advance(30 * SECOND);
    assert_eq!(finish(&s, s.receive("b", total)), total);
    assert_eq!(s.counts(), "");
}

/// kombu issue 337.
#[test]
fn a_delay_longer_than_the_lease_gives_one_delivery() {
    on(Kind::SortedSet, |s| {
        s.policy(|policy| policy.lease_ms = SECOND);
        let due = Due::AtMs(s.now_ms() + 5 * SECOND);
        s.ok(|txn| schedule(txn, KEY, &words("x"), due));
        let [mut a, mut b] = ["a", "b"].map(|name| s.await_delivery(&s.receiver(name), 9));
        s.advance(6 * SECOND - 1);
        let got = s.delivered(&mut a);
        assert_eq!((shown(&got), s.counts()), ("x#1".into(), "leased 1".into()));
        s.ack(&got);
        s.advance(MINUTE);
        assert!(s.poll(&mut b).is_none());
    });
}

/// nats.go issue 968.
#[test]
fn messages_waiting_to_retry_do_not_fill_the_window() {
    on_every_source(|s| {
        s.produce("a b c");
        let session = s.consume("a", 2);
        let held = s.receive_as(&session, 9);
        let mut next = s.await_delivery(&session, 9);
        assert!(s.poll(&mut next).is_none());
        s.nack(&held, Nack::DelayMs(HOUR));
        assert_eq!(shown(&s.delivered(&mut next)), "c#1");
    });
}

/// nats-server issue 4956.
#[test]
fn the_last_nack_leaves_one_dead_letter_and_a_redrive_starts_over() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_attempts = 3);
        s.produce("x");
        for _ in 0..3 {
            s.nack(&s.receive("a", 1), Nack::Backoff);
            s.advance(5 * SECOND);
        }
        s.crash();
        assert_eq!((s.counts(), s.dead_letters()), ("dead 1".into(), vec!["x#3: failed".into()]));
        assert_eq!(s.redrive(ALL), 1);
        assert_eq!(shown(&s.receive("a", 9)), "x#1");
    });
}

/// redis issue 5660. A matcher that retried every star would not finish.
#[test]
fn a_pattern_of_many_stars_does_not_stall_a_publisher() {
    let (rig, pattern) = (Rig::new(), "a*".repeat(30) + "b");
    let (pubsub, rights) = (&rig.engine.pubsub, Arc::new(Rights::All));
    let subscriber = pubsub.subscriber(rights.clone());
    pubsub.update(&rights, subscriber.id, &[(Scope::Pattern, pattern.as_bytes())], &[]).unwrap();
    for (last, receivers) in [("a", 0), ("b", 1)] {
        let publication = Publication::new(("a".repeat(59) + last).as_bytes(), false, &words("x"));
        assert_eq!(pubsub.publish(&rights, &publication, 0), Ok(receivers));
    }
}

/// java-pubsub issue 2715.
#[test]
fn a_stalled_consumer_holds_only_its_window() {
    on_every_source(|s| {
        s.produce(&numbers(100));
        let stalled = s.consume("a", 1);
        assert_eq!(s.receive_as(&stalled, 1_000).len(), 1);
        let mut more = s.await_delivery(&stalled, 1_000);
        let drained = s.receive_as(&s.consume("b", 1_000), 1_000);
        s.ack(&drained);
        assert_eq!((drained.len(), s.counts()), (99, "leased 1".into()));
        assert!(s.poll(&mut more).is_none());
    });
}

/// dapr issue 9604.
#[test]
fn what_a_stopping_worker_never_began_returns_at_once_uncharged() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_attempts = 1);
        s.produce(&numbers(10));
        let held = s.receive_as(&s.consume("a", 10), 10);
        s.ack(&held[..1]);
        assert_eq!(s.ok(|txn| txn.delete_consumer(&s.source, b"a")), 9);
        s.crash();
        assert_eq!(shown(&s.receive("b", 10)), shown(&held[1..]));
    });
}
