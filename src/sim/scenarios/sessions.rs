//! What an open `Consume` stream adds: a window, and leases that stay alive.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::*;

#[test]
fn a_session_keeps_a_lease_alive_up_to_max_lease() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_lease_ms = 10 * MINUTE);
        s.produce("a");
        s.receive_as(&s.consume("w", 1), 1);
        s.advance(10 * MINUTE - 1);
        assert_eq!(s.counts(), "leased 1");
        s.advance(1);
        assert_eq!(shown(&s.receive("x", 1)), "a#2");
    });
}

#[test]
fn a_lease_outlives_its_session_by_its_full_length() {
    on_every_source(|s| {
        s.produce("a");
        let session = s.consume("w", 1);
        s.receive_as(&session, 1);
        s.advance(59 * SECOND);
        s.run(|txn| txn.close_session(session.session.unwrap()));
        s.advance(30 * SECOND - 1);
        assert_eq!(s.counts(), "leased 1");
        s.advance(1);
        assert_eq!(s.counts(), "ready 1");
    });
}

#[test]
fn a_message_that_outran_max_lease_fills_the_window_until_it_is_answered() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_lease_ms = MINUTE);
        s.produce("a b");
        let stuck = s.consume("w", 1);
        let overrun = s.receive_as(&stuck, 9);
        let mut next = s.await_delivery(&stuck, 9);
        s.advance(MINUTE);
        s.ack(&s.receive("x", 1));
        assert!(s.poll(&mut next).is_none());
        assert_eq!(s.ok(|txn| txn.ack(&receipts(&overrun))), [0]);
        assert_eq!(shown(&s.delivered(&mut next)), "b#1");
    });
}

/// What was lost on the way to a consumer must come again, so a new session does not adopt it.
#[test]
fn a_window_is_per_consumer_and_counts_what_it_held_before_a_crash() {
    on_every_source(|s| {
        s.produce("a b c");
        s.receive_as(&s.consume("w", 2), 1);
        s.crash();
        let (one, two) = (s.consume("w", 2), s.consume("w", 2));
        assert_eq!(shown(&s.receive_as(&one, 9)), "b#1");
        let mut next = s.await_delivery(&two, 9);
        assert!(s.poll(&mut next).is_none());
        s.advance(30 * SECOND);
        assert_eq!(shown(&s.delivered(&mut next)), "a#2");
    });
}

#[test]
fn a_window_in_bytes_always_has_room_for_one_message() {
    on_every_source(|s| {
        s.produce(&format!("{0} {0}", "x".repeat(2_000)));
        let session = s.open_session(s.receiver("w"), Window { messages: 9, bytes: 1_000 });
        let first = s.receive_as(&session, 9);
        let mut next = s.await_delivery(&session, 9);
        assert_eq!(s.counts(), "ready 1, leased 1");
        s.ack(&first);
        assert_eq!(s.delivered(&mut next).len(), 1);
    });
}

#[test]
fn one_window_covers_a_source_and_its_fallbacks() {
    on_every_source(|s| {
        let sources = vec![s.source.clone(), Source::key("low")];
        let receiver = Receiver { sources, ..s.receiver("w") };
        let session = s.open_session(receiver, Window { messages: 1, bytes: u64::MAX });
        s.ok(|txn| produce(txn, Kind::List, b"low", "y"));
        let low = s.receive_as(&session, 9);
        s.produce("x");
        let mut next = s.await_delivery(&session, 9);
        assert!(s.poll(&mut next).is_none());
        s.ack(&low);
        assert_eq!(shown(&s.delivered(&mut next)), "x#1");
    });
}

#[test]
fn deleting_a_consumer_ends_its_sessions_before_they_can_take_anything_back() {
    on_every_source(|s| {
        s.produce("a");
        let session = s.consume("w", 9);
        s.receive_as(&session, 9);
        let mut ended = s.await_delivery(&session, 9);
        s.ok(|txn| txn.delete_consumer(&s.source, b"w"));
        assert_eq!(reason(s.poll(&mut ended).unwrap()), Reason::ConsumerDeleted);
        assert_eq!(shown(&s.receive_as(&s.consume("w", 9), 9)), "a#1");
    });
}

/// Otherwise a message sent to each of n sources would cost n * n.
#[test]
fn work_on_one_source_runs_no_waiter_of_another() {
    on_every_source(|s| {
        s.produce("a");
        // For a stream, the other source is another group of the same one.
        let other = match s.kind {
            Kind::Stream => s.ok(|txn| {
                txn.create_group(KEY, b"other", After::End, None)
                    .map(|()| Source::group(KEY, "other"))
            }),
            _ => Source::key("other"),
        };
        let other = Receiver { sources: vec![other], ..s.receiver("same name") };
        let other = s.open_session(other, Window { messages: 1, bytes: u64::MAX });
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = runs.clone();
        let _idle = s.wait(move |txn| {
            counter.fetch_add(1, Relaxed);
            txn.receive(&other, up_to(1))
        });
        s.ack(&s.receive_as(&s.consume("same name", 1), 1));
        s.give_up(s.await_delivery(&s.receiver("same name"), 1)).unwrap();
        assert_eq!(runs.load(Relaxed), 1);
    });
}
