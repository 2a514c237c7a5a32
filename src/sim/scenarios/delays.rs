//! Delayed sets: times, ids and cancelling.

use super::*;
use crate::state::MessageState;

/// An empty `body` is left out.
fn schedule_id(s: &Scene, id: &str, body: &str, due: Due, keep_existing: bool) {
    let body = words(body);
    let item = Schedule { id: Some(id), due, message: body.first() };
    s.ok(|txn| txn.schedule(KEY, &[item], keep_existing));
}

#[test]
fn a_message_years_ahead_is_never_early_and_fires_after_a_crash() {
    on(Kind::SortedSet, |s| {
        let delay_ms = 10 * 365 * 24 * HOUR;
        schedule_id(s, "id", "a", Due::AfterMs(delay_ms), false);
        s.crash();
        let mut waiting = s.await_delivery(&s.receiver("w"), 1);
        s.advance(delay_ms);
        assert_eq!((s.pop_due(), s.counts()), ("".into(), "scheduled 1".into()));
        s.advance(1);
        assert_eq!(shown(&s.delivered(&mut waiting)), "a#1");
    });
}

#[test]
fn equal_times_go_by_id_and_equal_bodies_are_separate() {
    on(Kind::SortedSet, |s| {
        for (id, body, at_ms) in [("c", "y", 2), ("a", "x", 2), ("z", "first", 1), ("b", "x", 2)] {
            schedule_id(s, id, body, Due::AtMs(at_ms), false);
        }
        assert_eq!(s.pop_due(), "first x x y");
    });
}

#[test]
fn scheduling_an_undelivered_id_again_moves_it_unless_asked_to_keep_it() {
    on(Kind::SortedSet, |s| {
        for id in ["kept", "moved", "replaced"] {
            schedule_id(s, id, "old", Due::AfterMs(HOUR), false);
        }
        schedule_id(s, "kept", "new", Due::AfterMs(0), true);
        schedule_id(s, "moved", "", Due::AfterMs(0), false);
        schedule_id(s, "replaced", "new", Due::AfterMs(0), false);
        s.crash();
        assert_eq!((s.pop_due(), s.counts()), ("old new".into(), "scheduled 1".into()));
    });
}

#[test]
fn a_handler_can_schedule_its_own_next_run_and_then_ack() {
    on(Kind::SortedSet, |s| {
        schedule_id(s, "cron", "first", Due::AfterMs(0), false);
        let running = s.receive("w", 1);
        schedule_id(s, "cron", "second", Due::AfterMs(MINUTE), true);
        s.crash();
        s.ack(&running);
        s.advance(MINUTE + 1);
        let next = s.receive("w", 9);
        assert_eq!((shown(&next), &*next[0].id), ("second#1".into(), "cron"));
    });
}

#[test]
fn cancel_removes_an_id_in_every_state_and_says_which() {
    use MessageState::*;
    on(Kind::SortedSet, |s| {
        let got = [(); 4].map(|()| {
            schedule_id(s, "id", "x", Due::AfterMs(0), false);
            s.receive("w", 1)
        });
        s.nack(&got[1], Nack::Release);
        s.nack(&got[2], Nack::Backoff);
        s.nack(&got[3], Nack::Dead);
        schedule_id(s, "id", "x", Due::AfterMs(HOUR), false);
        schedule_id(s, "other", "x", Due::AfterMs(HOUR), false);
        let found = s.ok(|txn| txn.cancel(KEY, &["missing", "id"]));
        assert_eq!(found, [Scheduled, Leased, Ready, Waiting, Dead].map(|state| (1, state)));
        s.crash();
        assert_eq!(s.counts(), "scheduled 1");
        s.assert_stale(&got[0]);
    });
}

#[test]
fn pop_due_also_takes_returned_messages() {
    on(Kind::SortedSet, |s| {
        s.produce("a");
        let got = s.receive("w", 1);
        let mut popper = s.wait(|txn| txn.pop_due(KEY, up_to(9)));
        s.advance(30 * SECOND);
        assert_eq!(s.bodies(s.poll(&mut popper).unwrap().unwrap()[0].payload), ["a"]);
        s.crash();
        assert!(s.details().is_none());
        s.assert_stale(&got);
    });
}

#[test]
fn a_waiter_is_served_on_time_though_the_one_before_it_left() {
    on(Kind::SortedSet, |s| {
        let [first, mut second] = ["a", "b"].map(|name| s.await_delivery(&s.receiver(name), 1));
        schedule_id(s, "cancelled", "x", Due::AfterMs(SECOND), false);
        schedule_id(s, "kept", "y", Due::AfterMs(MINUTE), false);
        s.ok(|txn| txn.cancel(KEY, &["cancelled"]));
        s.advance(2 * SECOND);
        s.withdraw(first);
        s.advance(MINUTE + 1 - 2 * SECOND);
        assert_eq!(shown(&s.delivered(&mut second)), "y#1");
    });
}

#[test]
fn moving_an_id_that_is_not_scheduled_is_refused_with_its_whole_call() {
    on(Kind::SortedSet, |s| {
        let item = |id, message| Schedule { id, due: Due::AfterMs(0), message };
        let (body, id) = (&b"x"[..], Some("id"));
        let (put, shift) = (|| item(id, Some(&body)), || item(id, None));
        let call = |items: &[_]| s.run(|txn| txn.schedule(KEY, items, false));
        assert_eq!(reason(call(&[shift(), put()])), Reason::NotScheduled);
        assert_eq!(reason(call(&[put(), item(None, None)])), Reason::InvalidArgument);
        assert!(s.details().is_none());
        call(&[put(), shift()]).unwrap();
        s.receive("w", 1);
        assert_eq!(reason(call(&[shift()])), Reason::NotScheduled);

        let transact = |steps: &str| {
            let step = |visit: &mut Visit, step| match step {
                "put" => visit.schedule(KEY, &[put()], false).map(drop),
                "move" => visit.schedule(KEY, &[shift()], false).map(drop),
                _ => visit.cancel(KEY, &["id"]).map(drop),
            };
            s.run(|visit| {
                Txn::atomically(visit, |visit| steps.split(' ').try_for_each(|it| step(visit, it)))
            })
        };
        assert_eq!(reason(transact("put cancel move")), Reason::NotScheduled);
        transact("cancel put move").unwrap();
        assert_eq!(reason(transact("cancel move")), Reason::NotScheduled);
        assert_eq!(s.pop_due(), "x");
        assert_eq!(reason(transact("put cancel move")), Reason::NotScheduled);
    });
}
