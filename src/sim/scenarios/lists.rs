//! Lists: their ends, their maximum length, and messages that return to them.

use super::*;

fn pop(s: &Scene, keys: &[&str]) -> String {
    let popped = s.ok(|txn| txn.pop(keys, None, up_to(99)));
    s.bodies(popped.unwrap_or_default().1).join(" ")
}

fn await_room(s: &Scene, bodies: &'static str) -> Waiting<u64> {
    s.wait(move |txn| txn.push(KEY, None, &words(bodies)))
}

#[test]
fn a_list_is_first_in_first_out_from_whichever_end_created_it() {
    for end in [End::Left, End::Right] {
        on(Kind::List, |s| {
            s.ok(|txn| txn.push(KEY, Some(end), &words("a b")));
            s.crash();
            s.produce("c");
            s.ok(|txn| txn.push(KEY, Some(end.other()), &words("urgent")));
            assert_eq!(pop(s, &["jobs"]), "urgent a b c");
        });
    }
}

#[test]
fn the_policys_in_end_beats_that_of_the_first_push() {
    on(Kind::List, |s| {
        s.policy(|policy| policy.in_end = Some(End::Right));
        s.ok(|txn| txn.push(KEY, Some(End::Left), &words("a b")));
        s.produce("c");
        assert_eq!(s.listed(KEY), "b a c");
    });
}

#[test]
fn a_pop_takes_from_the_first_key_that_has_anything() {
    on(Kind::List, |s| {
        s.ok(|txn| produce(txn, Kind::List, b"low", "y"));
        s.produce("x");
        let keys = ["missing", "jobs", "low"];
        assert_eq!(pop(s, &keys), "x");
        s.crash();
        assert_eq!([pop(s, &keys), pop(s, &keys)], ["y", ""]);
    });
}

#[test]
fn a_returned_message_is_at_the_out_end_for_length_range_and_pop() {
    on(Kind::List, |s| {
        s.produce("a b c");
        let got = s.receive("w", 2);
        assert_eq!(s.listed(KEY), "c");
        s.advance(30 * SECOND);
        s.crash();
        assert_eq!((s.ok(|txn| txn.list_len(KEY)), s.listed(KEY)), (3, "a b c".into()));
        assert_eq!(pop(s, &["jobs"]), "a b c");
        assert!(s.details().is_none());
        s.assert_stale(&got);
    });
}

#[test]
fn a_full_list_refuses_a_whole_push_and_drops_nothing() {
    on(Kind::List, |s| {
        s.policy(|policy| policy.max_length = 3);
        s.produce("a b");
        s.crash();
        assert_eq!(reason(s.run(|txn| txn.push(KEY, None, &words("c d")))), Reason::ListFull);
        assert_eq!(reason(s.give_up(await_room(s, "c d"))), Reason::ListFull);
        let never_fits = s.poll(&mut await_room(s, "c d e f")).unwrap();
        assert_eq!(reason(never_fits), Reason::LimitExceeded);

        let got = s.receive("w", 2);
        s.produce("c d e");
        s.nack(&got, Nack::Release);
        assert_eq!(s.listed(KEY), "a b c d e", "what returns may pass the maximum");
    });
}

#[test]
fn waiting_producers_get_room_in_the_order_they_came() {
    on(Kind::List, |s| {
        s.policy(|policy| policy.max_length = 2);
        s.produce("a b");
        let [mut large, mut small, mut last] = ["c d", "e", "f"].map(|text| await_room(s, text));
        s.receive("w", 1);
        assert!(s.poll(&mut large).is_none() && s.poll(&mut small).is_none());
        s.receive("w", 1);
        assert_eq!(s.poll(&mut large), Some(Ok(2)));
        assert_eq!(pop(s, &["jobs"]), "c d");
        assert_eq!([s.poll(&mut small), s.poll(&mut last)], [Some(Ok(1)), Some(Ok(2))]);
    });
}

#[test]
fn a_waiting_producer_goes_on_when_the_one_before_it_leaves_or_the_limit_rises() {
    on(Kind::List, |s| {
        s.policy(|policy| policy.max_length = 2);
        s.produce("a b");
        let [large, mut small, mut last] = ["c d", "e", "f"].map(|text| await_room(s, text));
        s.receive("w", 1);
        s.withdraw(large);
        assert_eq!([s.poll(&mut small), s.poll(&mut last)], [Some(Ok(2)), None]);
        s.policy(|policy| policy.max_length = 0);
        s.crash();
        assert_eq!(s.listed(KEY), "b e f");
    });
}
