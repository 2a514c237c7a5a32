//! Keys that are built as drafts and then named.

use std::sync::Arc;

use super::*;
use crate::{
    model::{Right, Rights},
    state::{Draft, Head, Item},
};

type Items = Vec<Item<&'static [u8]>>;

const LIST: Draft = Draft::New(Head::List { in_end: End::Right });

fn elements(bodies: &'static str) -> Items {
    words(bodies).into_iter().map(Item::Element).collect()
}

fn id(ms: u64) -> Position {
    Position::new(ms, 0)
}

#[test]
fn a_key_appears_whole_and_keeps_its_name_through_reclaim_and_a_crash() {
    on(Kind::List, |s| {
        let draft = s.ok(|txn| txn.stage(KEY, LIST, &elements("a b")));
        s.crash();
        let mut waiting = s.await_delivery(&s.receiver("ann"), 2);
        s.ok(|txn| txn.stage(KEY, Draft::Numbered(draft), &elements("c")));
        assert_eq!(shown(&s.delivered(&mut waiting)), "");

        assert!(s.ok(|txn| txn.finish_import(KEY, Some(draft))));
        assert_eq!(shown(&s.delivered(&mut waiting)), "a#1 b#1");
        for _ in 0..2 {
            s.crash();
            assert_eq!((&*s.counts(), &*s.listed(KEY)), ("ready 1, leased 2", "c"));
            assert_eq!(s.listed(format!("jobs.stowq-draft-{draft}").as_bytes()), "");
            for _ in 0..100 {
                s.ok(|txn| produce(txn, Kind::List, b"churn", "x"));
                s.ok(|txn| txn.pop(&["churn"], None, up_to(1)));
                s.upkeep();
            }
        }
    });
}

#[test]
fn a_key_that_is_named_like_a_draft_is_left_alone() {
    on(Kind::List, |s| {
        let first = s.ok(|txn| txn.stage(KEY, LIST, &elements("dropped")));
        let names: Vec<_> = (20..60).map(|n| format!("jobs.stowq-draft-{}", first + n)).collect();
        for name in &names {
            s.ok(|txn| produce(txn, Kind::List, name.as_bytes(), "mine"));
        }
        let draft = s.ok(|txn| txn.stage(KEY, LIST, &elements("a")));
        assert_eq!(draft, first + 60, "the next number was among those names");
        assert!(s.ok(|txn| txn.finish_import(KEY, Some(draft))));
        s.crash();
        assert_eq!(s.listed(KEY), "a");
        names.iter().for_each(|name| assert_eq!(s.listed(name.as_bytes()), "mine", "{name}"));
    });
}

#[test]
fn items_that_do_not_fit_are_refused_and_leave_the_draft_as_it_was() {
    on(Kind::List, |s| {
        let head = Head::Stream { last_id: id(9), entries_added: 1, max_deleted: Position::MIN };
        let entry = |ms| Item::Entry(id(ms), &b"a"[..]);
        let name = Name::new("workers");
        let group = Item::Group { name: name.clone(), after: id(5), entries_read: None };
        let consumer = Some(Name::new("unknown"));
        let pending =
            Item::Pending { group: name, id: id(5), consumer, attempts: 1, delivered_ms: 0 };
        let draft = s.ok(|txn| txn.stage(KEY, Draft::New(head), &[entry(5)]));
        for items in [
            elements("a"),
            vec![entry(5)],
            vec![entry(7), entry(6)],
            vec![entry(10)],
            vec![group.clone(), group.clone()],
            vec![group, pending],
        ] {
            let staged = s.run(|txn| txn.stage(KEY, Draft::Numbered(draft), &items));
            assert_eq!(reason(staged), Reason::InvalidArgument, "{items:?}");
        }
        assert!(s.ok(|txn| txn.finish_import(KEY, Some(draft))));
        assert_eq!(s.entries(KEY), "a");
        assert!(s.ok(|txn| txn.describe_key(KEY)).sources.is_empty());
    });
}

#[test]
fn every_step_needs_the_admin_right() {
    on(Kind::List, |s| {
        let draft = Some(s.ok(|txn| txn.stage(KEY, LIST, &elements("a"))));
        let lesser = [Right::Read, Right::Produce, Right::Consume].map(|it| (it, Name::new("*")));
        s.rights = Arc::new(Rights::Granted(lesser.into()));
        let refusals = [
            reason(s.run(|txn| txn.check_import(KEY, &elements("a")))),
            reason(s.run(|txn| txn.stage(KEY, LIST, &elements("a")))),
            reason(s.run(|txn| txn.open_export(KEY, draft))),
            reason(s.run(|txn| txn.finish_import(KEY, draft))),
        ];
        assert_eq!(refusals, [Reason::PermissionDenied; 4]);
    });
}
