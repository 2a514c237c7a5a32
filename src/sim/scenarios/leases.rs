//! Policies, leases, receipts and retries.

use super::*;
use crate::state::{MessageState, unnamed_consumer};

#[test]
fn an_acked_message_is_gone_and_an_unacked_one_keeps_its_receipt() {
    on_every_source(|s| {
        s.produce("a b c");
        let got = s.receive("w", 2);
        s.ack(&got[..1]);
        s.crash();
        assert_eq!(s.counts(), "ready 1, leased 1");
        s.assert_stale(&got[..1]);
        s.ack(&got[1..]);
        s.advance(HOUR);
        assert_eq!(shown(&s.receive("w", 9)), "c#1");
    });
}

#[test]
fn a_lease_lasts_30_s_and_its_messages_return_first_and_in_order() {
    on_every_source(|s| {
        s.produce("a b c");
        s.receive("w", 2);
        s.advance(30 * SECOND - 1);
        assert_eq!(s.counts(), "ready 1, leased 2");
        s.advance(1);
        s.crash();
        assert_eq!(shown(&s.receive("w", 9)), "a#2 b#2 c#1");
    });
}

#[test]
fn a_late_receipt_works_until_the_message_is_delivered_again() {
    on_every_source(|s| {
        s.produce("a b c");
        let got = s.receive("w", 3);
        s.advance(MINUTE);
        s.crash();
        s.ack(&got[..1]);
        assert!(s.ok(|txn| txn.extend(&receipts(&got[1..2]), None)).is_empty());
        s.nack(&got[2..], Nack::DelayMs(HOUR));
        assert_eq!(s.counts(), "leased 1, waiting 1");
    });
}

#[test]
fn extend_renews_from_now_and_a_restart_gives_the_full_length_again() {
    on_every_source(|s| {
        s.produce("a");
        let got = receipts(&s.receive("w", 1));
        s.advance(20 * SECOND);
        s.ok(|txn| txn.extend(&got, Some(5 * MINUTE)));
        s.advance(4 * MINUTE);
        s.ok(|txn| txn.extend(&got, None));
        s.advance(5 * MINUTE - 1);
        s.clock.set_ms(s.now_ms() + HOUR);
        s.crash();
        s.advance(5 * MINUTE - 1);
        assert_eq!(s.counts(), "leased 1");
        s.advance(1);
        assert_eq!(s.counts(), "ready 1");
    });
}

#[test]
fn a_clock_set_back_before_the_start_does_not_lengthen_new_leases() {
    on_every_source(|s| {
        s.clock.set_ms(s.now_ms() - HOUR);
        s.produce("a");
        s.receive("w", 1);
        s.advance(30 * SECOND);
        assert_eq!(s.counts(), "ready 1");
    });
}

#[test]
fn by_default_nacks_back_off_from_1_s_to_5_min_and_the_20th_is_the_last() {
    on_every_source(|s| {
        s.produce("a");
        for attempt in 1..20 {
            let got = s.receive("w", 1);
            assert_eq!(shown(&got), format!("a#{attempt}"));
            s.nack(&got, Nack::Backoff);
            if attempt == 3 {
                s.assert_stale(&got);
                s.crash();
            }
            let wait_ms = (SECOND << (attempt - 1)).min(5 * MINUTE);
            s.advance_ms(wait_ms * 4 / 5);
            assert_eq!(s.counts(), "waiting 1");
            s.advance_ms((wait_ms * 6 / 5).min(5 * MINUTE) + 1 - wait_ms * 4 / 5);
        }
        s.nack(&s.receive("w", 1), Nack::Backoff);
        assert_eq!(s.dead_letters(), ["a#20: failed"]);
    });
}

#[test]
fn a_nack_can_choose_its_delay_release_or_bury() {
    on_every_source(|s| {
        s.produce("later now released dead");
        let got = s.receive("w", 4);
        let nacks = [Nack::DelayMs(HOUR), Nack::DelayMs(0), Nack::Release, Nack::Dead];
        got.chunks(1).zip(nacks).rev().for_each(|(got, nack)| s.nack(got, nack));
        s.crash();
        s.assert_stale(&got);
        let again = s.receive("w", 9);
        assert_eq!(shown(&again), "now#2 released#1");
        s.ack(&again);
        s.advance(HOUR);
        assert_eq!(s.counts(), "waiting 1, dead 1");
        s.advance(1);
        assert_eq!(shown(&s.receive("w", 9)), "later#2");
    });
}

#[test]
fn attempts_may_be_unlimited() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_attempts = 0);
        s.produce("a");
        (0..25).for_each(|_| s.nack(&s.receive("w", 1), Nack::DelayMs(0)));
        assert_eq!(shown(&s.receive("w", 1)), "a#26");
    });
}

#[test]
fn max_pending_1_keeps_strict_order_through_retries() {
    on_every_source(|s| {
        s.policy(|policy| policy.max_pending = 1);
        s.produce("a b");
        s.nack(&s.receive("w", 9), Nack::DelayMs(MINUTE));
        s.crash();
        let [mut first, mut second] = ["x", "y"].map(|name| s.await_delivery(&s.receiver(name), 9));
        s.advance(MINUTE + 1);
        let retried = s.delivered(&mut first);
        assert_eq!(shown(&retried), "a#2");
        assert!(s.poll(&mut second).is_none());
        s.ack(&retried);
        assert_eq!(shown(&s.delivered(&mut second)), "b#1");
    });
}

#[test]
fn a_policy_is_set_before_its_key_and_outlives_it() {
    on_every_source(|s| {
        s.ok(|txn| txn.delete_key(KEY));
        let policy = s.policy(|policy| policy.lease_ms = SECOND);
        assert!(s.details().is_none(), "a policy makes no key");
        for _ in 0..2 {
            s.crash();
            s.open_source(KEY);
            s.produce("a");
            s.receive("w", 1);
            s.advance(SECOND);
            assert_eq!((s.counts(), s.details().unwrap().policy), ("ready 1".into(), policy));
            s.ok(|txn| txn.delete_key(KEY));
        }
    });
}

#[test]
fn a_receipt_does_not_work_on_a_key_made_again_under_its_name() {
    on_every_source(|s| {
        s.produce("a");
        let old = s.receive("w", 1);
        s.ok(|txn| txn.delete_key(KEY));
        s.crash();
        s.open_source(KEY);
        s.advance(1);
        s.produce("a");
        assert_ne!(s.receive("w", 1)[0].id, old[0].id);
        s.assert_stale(&old);
        assert_eq!(s.counts(), "leased 1");
    });
}

#[test]
fn a_key_exists_while_it_has_a_message_in_any_state() {
    for kind in [Kind::List, Kind::SortedSet] {
        on(kind, |s| {
            s.produce("a");
            s.nack(&s.receive("w", 1), Nack::DelayMs(1));
            assert_eq!(s.counts(), "waiting 1");
            s.advance(2);
            s.nack(&s.receive("w", 1), Nack::Dead);
            s.crash();
            assert_eq!(s.counts(), "dead 1");
            s.ok(|txn| txn.purge_dead(&s.source, ALL));
            assert_eq!(reason(s.run(|txn| txn.describe_key(KEY))), Reason::KeyNotFound);
        });
    }
}

#[test]
fn a_claim_takes_only_idle_messages_as_a_new_attempt() {
    on_every_source(|s| {
        s.produce("a b c");
        let old = s.receive("w", 2);
        s.advance(10 * SECOND);
        let recent = s.receive("w", 1);
        let claim = |ids: &[&String]| {
            s.got(s.ok(|txn| txn.claim_pending(&s.receiver("x"), ids, 10 * SECOND, up_to(9))))
        };
        assert_eq!(shown(&claim(&[&old[1].id, &old[1].id, &recent[0].id])), "b#2");
        assert_eq!(shown(&claim(&[])), "a#2");
        s.crash();
        s.assert_stale(&old);
        let (held, _) = s.ok(|txn| txn.pending(&s.source, Some(b"w"), Position::ALL, up_to(9)));
        let held: Vec<_> = held.iter().map(|held| (held.id.to_text(), held.state)).collect();
        assert_eq!(held, [(recent[0].id.clone(), MessageState::Leased)]);
    });
}

#[test]
fn fallbacks_are_used_in_order_and_waited_on_together() {
    on_every_source(|s| {
        let sources = vec![s.source.clone(), s.open_source(b"low"), Source::key("lowest")];
        let receiver = Receiver { sources, ..s.receiver("w") };
        let mut waiting = s.await_delivery(&receiver, 1);
        s.ok(|txn| produce(txn, Kind::List, b"lowest", "z1 z2"));
        assert_eq!(shown(&s.delivered(&mut waiting)), "z1#1");
        s.ok(|txn| produce(txn, s.kind, b"low", "y"));
        s.produce("x");
        let rest = [(); 3].map(|()| shown(&s.receive_as(&receiver, 9)));
        assert_eq!(rest, ["x#1", "y#1", "z2#1"]);
    });
}

#[test]
fn unnamed_consumers_are_forgotten_soon_after_they_hold_nothing() {
    on_every_source(|s| {
        s.produce("a b c");
        let unnamed = || Receiver { consumer: unnamed_consumer(), ..s.receiver("") };
        s.ack(&s.receive_as(&unnamed(), 1));
        let held = s.receive_as(&unnamed(), 1);
        assert_eq!(s.consumer_count(), 2);
        s.advance(20 * SECOND);
        assert_eq!(s.consumer_count(), 1);
        s.ack(&held);
        s.advance(5 * SECOND);
        assert_eq!(s.consumer_count(), 0);
    });
}
