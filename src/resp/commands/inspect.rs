//! `XPENDING` and `XINFO`.

use super::{
    group::{no_group, no_key_or_group},
    prelude::*,
};
use crate::state::GroupView;

pub fn pending(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let ([key, group], now_ms) = (args.words()?, txn.now_ms());
    let find = || {
        let found = txn.stream_view(key, Right::Read)?.and_then(|stream| stream.group(group));
        found.ok_or_else(|| no_key_or_group(key, group))
    };
    match args.len() {
        0 => return find().map(|group| write_summary(out, group)),
        3..=6 => {}
        _ => return Err(SYNTAX),
    }
    let min_idle_ms = if args.flag("idle") { args.int()?.max(0) as u64 } else { 0 };
    let [start, end, count] = args.words()?;
    let count = int(count)?.max(0) as usize;
    let span = id_bound(start, End::Left)?..=id_bound(end, End::Right)?;
    let entries = find()?.pending(args.next(), span).filter_map(|entry| {
        let idle_ms = entry.consumer.map(|_| now_ms.saturating_sub(entry.delivered_ms));
        idle_ms.is_none_or(|idle_ms| idle_ms >= min_idle_ms).then_some((entry, idle_ms))
    });
    let entries: Vec<_> = entries.take(count).collect();
    out.array(entries.len());
    entries.into_iter().try_for_each(|(entry, idle_ms)| {
        out.array(4);
        out.id(entry.id);
        out.bulk(entry.consumer.map_or(&[][..], |name| name));
        out.int(or_minus_one(idle_ms));
        out.attempts(entry.attempts);
        out.check_size(txn)
    })
}

fn or_minus_one(ms: Option<u64>) -> i64 {
    ms.map_or(-1, |ms| ms as i64)
}

fn write_summary(out: &mut Out, group: GroupView) {
    out.array(4);
    out.int(group.pending_count());
    let all = || group.pending(None, Position::ALL).map(|entry| entry.id);
    out.maybe(all().next(), Out::id);
    out.maybe(all().next_back(), Out::id);
    if group.pending_count() == 0 {
        return out.null_array();
    }
    let holders: Vec<_> = group.consumers().filter(|(_, held)| *held > 0).collect();
    out.array(holders.len());
    for (consumer, held) in holders {
        out.bulks([&*consumer.name, held.to_string().as_bytes()]);
    }
}

pub fn consumers(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let [key, name] = args.words()?;
    let stream = txn.stream_view(key, Right::Read)?.ok_or(NO_KEY)?;
    let group = stream.group(name).ok_or_else(|| no_group(key, name))?;
    let since = |at_ms| txn.now_ms().saturating_sub(at_ms);
    out.array(group.consumer_count());
    group.consumers().try_for_each(|(consumer, held)| {
        out.map(4);
        out.field("name").bulk(&consumer.name);
        out.field("pending").int(held);
        out.field("idle").int(since(consumer.seen_ms));
        out.field("inactive").int(or_minus_one(consumer.active_ms.map(since)));
        out.check_size(txn)
    })
}

fn write_progress(out: &mut Out, group: GroupView) {
    out.field("last-delivered-id").id(group.group.cursor.after);
    out.field("entries-read").maybe(group.group.cursor.entries_read, Out::int);
    out.field("lag").maybe(group.lag(), Out::int);
}

pub fn groups(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let stream = txn.stream_view(args.word()?, Right::Read)?.ok_or(NO_KEY)?;
    out.array(stream.groups().count());
    stream.groups().try_for_each(|group| {
        out.map(6);
        out.field("name").bulk(&group.group.name);
        out.field("consumers").int(group.consumer_count());
        out.field("pending").int(group.pending_count());
        write_progress(out, group);
        out.check_size(txn)
    })
}

pub fn stream(txn: &mut Txn, call: &mut Call) -> Outcome {
    let key = call.args.word()?;
    let stream = txn.stream_view(key, Right::Read)?.ok_or(NO_KEY)?;
    let is_full = call.args.flag("full");
    let count = match is_full && call.args.len() == 2 && call.args.flag("count") {
        true => call.args.int()?,
        false => -1,
    };
    call.args.finish().map_err(|_| call.misused())?;

    let out = &mut *call.out;
    out.map(if is_full { 9 } else { 10 });
    out.field("length").int(stream.len);
    // There is no such tree, but typed clients require the fields.
    out.field("radix-tree-keys").int(0);
    out.field("radix-tree-nodes").int(0);
    out.field("last-generated-id").id(stream.tally.last_id);
    out.field("max-deleted-entry-id").id(stream.tally.max_deleted);
    out.field("entries-added").int(stream.tally.entries_added);
    out.field("recorded-first-entry-id").id(stream.first_id);
    if is_full {
        let count = if count == 0 { usize::MAX } else { count.try_into().unwrap_or(10) };
        return write_full(txn, out, key, count);
    }
    out.field("groups").int(stream.groups().count());
    for (name, end) in [("first-entry", End::Left), ("last-entry", End::Right)] {
        let (entries, _) = txn.stream_range(key, Position::ALL, end, out.budget(txn, 1, 1)?)?;
        let entry = Some(&entries[..]).filter(|entries| !entries.is_empty());
        out.field(name).maybe(entry, |out, entry| out.entries(Shape::Entry, entry));
    }
    Ok(())
}

/// The stream's first `count` entries, and as many of what each group and consumer has pending.
fn write_full(txn: &mut Txn, out: &mut Out, key: &[u8], count: usize) -> Outcome {
    let (entries, more) =
        txn.stream_range(key, Position::ALL, End::Left, out.budget(txn, count, 1)?)?;
    if more && entries.len() < count {
        return too_large(txn);
    }
    out.field("entries").entries(Shape::Entries, &entries);

    let write_pending = |out: &mut Out, group: GroupView, holder: Option<&[u8]>, len: usize| {
        out.field("pending").array(len.min(count));
        group.pending(holder, Position::ALL).take(count).try_for_each(|entry| {
            out.array(if holder.is_some() { 3 } else { 4 });
            out.id(entry.id);
            if holder.is_none() {
                out.bulk(entry.consumer.map_or(&[][..], |name| name));
            }
            out.int(entry.delivered_ms);
            out.attempts(entry.attempts);
            out.check_size(txn)
        })
    };
    let stream = txn.stream_view(key, Right::Read)?.ok_or(NO_KEY)?;
    out.field("groups").array(stream.groups().count());
    for group in stream.groups() {
        out.map(8);
        out.field("name").bulk(&group.group.name);
        write_progress(out, group);
        out.field("pel-count").int(group.pending_count());
        out.field("nacked-count").int(group.unheld_count());
        write_pending(out, group, None, group.pending_count())?;
        out.field("consumers").array(group.consumer_count());
        for (consumer, held) in group.consumers() {
            out.map(5);
            out.field("name").bulk(&consumer.name);
            out.field("seen-time").int(consumer.seen_ms);
            out.field("active-time").int(or_minus_one(consumer.active_ms));
            out.field("pel-count").int(held);
            write_pending(out, group, Some(&consumer.name), held)?;
        }
    }
    out.check_size(txn)
}
