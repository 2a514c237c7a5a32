//! Dead letters.

use super::*;

fn bury(s: &Scene, bodies: &str) -> Vec<String> {
    s.produce(bodies);
    let got = s.receive("w", 99);
    s.nack(&got, Nack::Dead);
    got.into_iter().map(|got| got.id).collect()
}

#[test]
fn a_message_that_always_fails_dies_once_while_those_behind_it_flow() {
    on_every_source(|s| {
        s.produce("poison");
        for healthy in 1..=20 {
            s.produce("healthy");
            let (poison, rest): (Vec<_>, _) =
                s.receive("w", 9).into_iter().partition(|got| got.body == "poison");
            assert_eq!(shown(&poison) + " " + &shown(&rest), format!("poison#{healthy} healthy#1"));
            s.ack(&rest);
            s.nack(&poison, Nack::Backoff);
            s.advance_ms(5 * MINUTE + 1);
        }
        s.crash();
        assert_eq!(s.counts(), "dead 1");
        assert_eq!(s.dead_letters(), ["poison#20: failed"]);
    });
}

#[test]
fn a_message_that_kills_its_workers_dies_when_its_last_lease_runs_out() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_attempts = 2);
        s.produce("a");
        for _ in 0..2 {
            s.receive("w", 1);
            s.crash();
            s.advance(30 * SECOND);
        }
        assert_eq!(s.dead_letters(), ["a#2: the lease ran out"]);
    });
}

#[test]
fn letters_are_redriven_and_purged_by_id_and_keep_their_ids() {
    on_every_source(|s| {
        let ids = bury(s, "a b c");
        assert_eq!(s.redrive(Selection::Ids(&[ids[1].clone(), ids[1].clone()])), 1);
        assert_eq!(s.ok(|txn| txn.purge_dead(&s.source, Selection::Ids(&ids[..2]))), 1);
        s.crash();
        assert_eq!(s.dead_letters(), ["c#1: failed"]);
        let again = s.receive("w", 9);
        assert_eq!((shown(&again), &again[0].id), ("b#1".into(), &ids[1]));
    });
}

#[test]
fn redriving_all_keeps_their_order_and_wakes_a_waiter() {
    on_every_source(|s| {
        bury(s, "z");
        let mut waiting = s.await_delivery(&s.receiver("w"), 9);
        s.redrive(ALL);
        s.ack(&s.delivered(&mut waiting));

        bury(s, &numbers(9));
        s.produce("new");
        assert_eq!(s.redrive(ALL), 9);
        s.crash();
        assert_eq!(shown(&s.receive("w", 99)).replace("#1", ""), numbers(9) + " new");
    });
}

#[test]
fn letters_survive_trims_and_hold_none_back_even_once_redriven() {
    on(Kind::Stream, |s| {
        let ids = bury(s, "a b");
        s.redrive(Selection::Ids(&ids[..1]));
        assert_eq!(s.trim(keep_length(0, false)), (2, 0));
        s.rest();
        s.crash();
        assert_eq!(s.dead_letters(), ["b#1: failed"]);
        s.redrive(ALL);
        assert_eq!(shown(&s.receive("w", 9)), "a#1 b#1");
    });
}

#[test]
fn one_groups_redriven_letters_never_show_in_another() {
    on(Kind::Stream, |s| {
        let audit = Receiver { sources: vec![s.create_group(KEY, "audit")], ..s.receiver("w") };
        bury(s, "a");
        s.ack(&s.receive_as(&audit, 9));
        s.redrive(ALL);
        assert!(s.receive_as(&audit, 9).is_empty());
        assert_eq!((s.counts(), s.entries(KEY)), ("ready 1".into(), "a".into()));
    });
}

#[test]
fn a_long_reason_is_cut_between_characters() {
    on(Kind::List, |s| {
        s.produce("a");
        let got = receipts(&s.receive("w", 1));
        s.ok(|txn| txn.nack(&got, Nack::Dead, &"€".repeat(9_999)));
        assert_eq!(s.dead_letters(), [format!("a#1: {}", "€".repeat(341))]);
    });
}
