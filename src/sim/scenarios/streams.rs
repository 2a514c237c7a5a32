//! Streams: cursors, groups and retention.

use super::*;

fn retain(s: &Scene, retention: Retention) -> (u64, u64) {
    let trimmed = s.ok(|txn| txn.set_retention(KEY, Some(retention)));
    (trimmed.removed, trimmed.unfinished)
}

fn without_groups(script: impl Fn(&mut Scene)) {
    on(Kind::Stream, |s| {
        s.ok(|txn| txn.delete_key(KEY));
        script(s);
    });
}

#[test]
fn ids_come_from_the_clock_and_a_given_one_must_be_higher() {
    without_groups(|s| {
        let append = |id, bodies| s.run(|txn| txn.append(KEY, id, &words(bodies)));
        let at = |seq| Position::new(s.now_ms(), seq);
        assert_eq!(append(NewId::FromClock, "a b"), Ok(at(0)));
        assert_eq!(reason(append(NewId::Exactly(at(1)), "x")), Reason::IdTooSmall);
        assert_eq!(append(NewId::FromClock, "c"), Ok(at(2)));
        assert_eq!(reason(append(NewId::Exactly(Position::MAX), "x y")), Reason::IdTooSmall);
        assert_eq!(append(NewId::Exactly(Position::MAX), "d"), Ok(Position::MAX));
        assert_eq!(reason(append(NewId::FromClock, "x")), Reason::IdTooSmall);
        s.crash();
        assert_eq!(s.entries(KEY), "a b c d");
    });
}

#[test]
fn a_read_of_several_streams_wakes_for_any_and_gives_a_cursor_for_each() {
    without_groups(|s| {
        let old = s.ok(|txn| txn.append(KEY, NewId::FromClock, &words("old")));
        let mut cursors = [(KEY, After::End), (b"later", After::End)];
        let mut reader = s.wait(move |txn| txn.read(&mut cursors, up_to(9)));
        let new = s.ok(|txn| txn.append(b"later", NewId::FromClock, &words("new")));
        let batches = s.poll(&mut reader).unwrap().unwrap();
        let batches = batches.iter().map(|batch| (batch.cursor, batch.entries.len()));
        assert_eq!(batches.collect::<Vec<_>>(), [(old, 0), (new, 1)]);
    });
}

#[test]
fn a_reader_is_told_once_that_its_position_was_trimmed_away() {
    without_groups(|s| {
        let read = |s: &Scene, after| s.ok(|txn| txn.read(&mut [(KEY, after)], up_to(1))).remove(0);
        s.produce("a b c");
        let after_a = After::Id(read(s, After::Start).cursor);
        s.trim(keep_length(2, false));
        assert!(!read(s, after_a).trimmed, "it had seen all that went");
        s.trim(keep_length(0, false));
        s.crash();
        let told = read(s, after_a);
        assert!(told.trimmed && told.entries.is_empty());
        assert!(!read(s, After::Id(told.cursor)).trimmed && !read(s, After::Start).trimmed);
    });
}

#[test]
fn a_group_starts_at_the_beginning_the_end_or_an_id() {
    without_groups(|s| {
        let first = s.ok(|txn| txn.append(KEY, NewId::FromClock, &words("a b")));
        let groups = [
            ("start", After::Start, "a#1 b#1 c#1"),
            ("id", After::Id(first), "b#1 c#1"),
            ("end", After::End, "c#1"),
        ];
        for (group, after, _) in groups {
            s.ok(|txn| txn.create_group(KEY, group.as_bytes(), after, None));
        }
        s.produce("c");
        s.crash();
        for (group, _, expected) in groups {
            s.source = Source::group(KEY, group);
            assert_eq!(shown(&s.receive("w", 9)), expected);
        }
    });
}

#[test]
fn a_seek_back_replays_what_is_finished_and_leaves_what_is_under_way() {
    on(Kind::Stream, |s| {
        s.produce("a b c");
        let got = s.receive("w", 3);
        s.ack(&[got[0].clone(), got[2].clone()]);
        let mut waiting = s.await_delivery(&s.receiver("x"), 9);
        s.ok(|txn| txn.seek(KEY, b"workers", After::Start, None));
        assert_eq!(shown(&s.delivered(&mut waiting)), "a#1 c#1");
        s.crash();
        s.ack(&got[1..2]);
        assert_eq!(s.counts(), "leased 2");
    });
}

#[test]
fn a_stream_keeps_everything_by_default() {
    on(Kind::Stream, |s| {
        s.produce("a b");
        s.ack(&s.receive("w", 9));
        s.advance(10_000 * HOUR);
        s.crash();
        assert_eq!(s.entries(KEY), "a b");
    });
}

#[test]
fn retention_by_age_needs_no_traffic_and_outlasts_a_crash() {
    without_groups(|s| {
        retain(s, Retention { max_age_ms: Some(MINUTE), ..Retention::default() });
        s.produce("a");
        s.advance(30 * SECOND);
        s.produce("b");
        s.crash();
        s.advance(30 * SECOND);
        assert_eq!(s.entries(KEY), "a b");
        s.advance(1);
        assert_eq!(s.entries(KEY), "b");
        s.advance(30 * SECOND);
        assert_eq!(s.entries(KEY), "");
    });
}

#[test]
fn retention_by_length_or_bytes_applies_at_once_and_to_every_append() {
    // Each of these payloads is stored in 5 bytes.
    let by_bytes = Retention { max_bytes: Some(14), ..Retention::default() };
    for retention in [keep_length(2, false), by_bytes] {
        without_groups(|s| {
            s.produce("a b c");
            assert_eq!(retain(s, retention), (1, 0));
            s.crash();
            s.produce("d");
            assert_eq!(s.entries(KEY), "c d");
            s.ok(|txn| txn.set_retention(KEY, None));
            s.produce("e");
            assert_eq!(s.entries(KEY), "c d e");
        });
    }
}

#[test]
fn retention_until_finished_follows_the_slowest_group() {
    on(Kind::Stream, |s| {
        let audit = Receiver { sources: vec![s.create_group(KEY, "audit")], ..s.receiver("w") };
        retain(s, Retention { until_finished: true, ..Retention::default() });
        s.produce("a b c");
        s.ack(&s.receive("w", 9));
        let got = s.receive_as(&audit, 2);
        s.ack(&got[1..]);
        s.crash();
        assert_eq!(s.entries(KEY), "a b c");
        s.ack(&got[..1]);
        assert_eq!(s.entries(KEY), "c");
        s.ok(|txn| txn.delete_group(KEY, b"audit"));
        assert_eq!(s.entries(KEY), "");
        s.ok(|txn| txn.delete_group(KEY, b"workers"));
        s.produce("d");
        assert_eq!(s.entries(KEY), "d", "a stream with no group keeps everything");
    });
}

#[test]
fn every_limit_spares_what_is_unfinished_unless_forced() {
    let limits = [
        keep_length(0, false),
        Retention { max_bytes: Some(0), ..Retention::default() },
        Retention { max_age_ms: Some(SECOND), ..Retention::default() },
    ];
    for limit in limits {
        on(Kind::Stream, |s| {
            retain(s, limit);
            s.produce("done waiting leased unread");
            let got = s.receive("w", 3);
            s.nack(&got[1..2], Nack::DelayMs(HOUR));
            s.advance(2 * SECOND);
            s.ack(&got[..1]);
            assert_eq!(s.entries(KEY), "waiting leased unread");
            assert_eq!(retain(s, Retention { force: true, ..limit }), (3, 3));
            s.produce("late");
            s.advance(2 * SECOND);
            s.crash();
            let (stream, _) = s.ok(|txn| txn.describe_key(KEY)).stream.unwrap();
            assert_eq!((stream.tally.unfinished_removed, s.counts()), (4, "".into()));
        });
    }
}
