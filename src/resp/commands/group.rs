//! Groups: managing them, reading as a member, and settling or taking over what is pending.

use super::{
    prelude::*,
    stream::{Read, ids, write_streams},
};
use crate::{
    model::Source,
    state::{After, Claim, Failure, GroupRead, Handed, Release},
};

/// The refusal of most commands that name a missing group.
pub fn no_key_or_group(key: &[u8], group: &[u8]) -> Refusal {
    format!("NOGROUP No such key '{}' or consumer group '{}'", shown(key), shown(group)).into()
}

/// The refusal of `XGROUP` and `XINFO`.
pub fn no_group(key: &[u8], group: &[u8]) -> Refusal {
    format!("NOGROUP No such consumer group '{}' for key name '{}'", shown(group), shown(key))
        .into()
}

fn check_group(txn: &Txn, key: &[u8], group: &[u8]) -> Outcome {
    if txn.has_group(key, group, Right::Consume)? {
        Ok(())
    } else {
        Err(no_key_or_group(key, group))
    }
}

fn check_stream(txn: &Txn, call: &Call, key: &[u8]) -> Outcome {
    if call.exists(txn, key, Kind::Stream)? {
        return Ok(());
    }
    refuse(
        "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to \
         use the MKSTREAM option to create an empty stream automatically.",
    )
}

fn check_managed(txn: &Txn, call: &Call, key: &[u8], group: &[u8]) -> Outcome {
    check_stream(txn, call, key)?;
    if txn.has_group(key, group, call.right())? { Ok(()) } else { Err(no_group(key, group)) }
}

/// `XGROUP CREATE` if it `creates`, and otherwise `XGROUP SETID`.
pub fn place(txn: &mut Txn, call: &mut Call, creates: bool) -> Outcome {
    let ([key, group, start], options) = (call.args.words()?, call.args.len());
    let (mut makes_stream, mut entries_read) = (false, None);
    while !call.args.is_done() {
        if creates && call.args.flag("mkstream") {
            makes_stream = true;
        } else if call.args.option("entriesread", 1) {
            entries_read = match call.args.int()? {
                ..-1 => return refuse("ERR value for ENTRIESREAD must be positive or -1"),
                read => u64::try_from(read).ok(),
            };
        } else {
            return Err(call.misused());
        }
    }
    let added = txn.stream_view(key, call.right())?.map_or(0, |stream| stream.tally.entries_added);
    let entries_read = entries_read.map(|read| read.min(added));
    match (creates, makes_stream) {
        (true, true) => {}
        (true, false) => check_stream(txn, call, key)?,
        (false, _) => check_managed(txn, call, key, group)?,
    }
    match start {
        _ if options > 3 => return Err(call.misused()),
        b"$" if creates => txn.create_group(key, group, After::End, entries_read),
        _ if creates => txn.create_group(key, group, After::Id(id(start)?), entries_read),
        b"$" => txn.seek(key, group, After::End, entries_read),
        _ => txn.seek(key, group, After::Id(extreme_or_id(start, 0)?), entries_read),
    }?;
    call.out.ok();
    Ok(())
}

pub fn destroy(txn: &mut Txn, call: &mut Call) -> Outcome {
    let [key, group] = call.args.words()?;
    check_stream(txn, call, key)?;
    call.out.int(u8::from(txn.delete_group(key, group)?));
    Ok(())
}

pub fn create_consumer(txn: &mut Txn, call: &mut Call) -> Outcome {
    let [key, group, consumer] = call.args.words()?;
    check_managed(txn, call, key, group)?;
    call.out.int(u8::from(txn.create_consumer(key, group, consumer)?));
    Ok(())
}

pub fn delete_consumer(txn: &mut Txn, call: &mut Call) -> Outcome {
    let [key, group, consumer] = call.args.words()?;
    check_managed(txn, call, key, group)?;
    call.out.int(txn.drop_consumer(key, group, consumer)?);
    Ok(())
}

pub fn read(txn: &mut Txn, call: &mut Call) -> Outcome {
    let Read { keys, ids, count, timeout, group, no_ack, claim_idle_ms } =
        Read::parse(txn, call.args, true)?;
    let [group, consumer] =
        group.ok_or(Refusal::new("ERR Missing GROUP option for XREADGROUP"))?.map(Name::new);
    let check =
        |txn: &Txn, key: &[u8], group: &[u8]| match txn.has_group(key, group, Right::Consume)? {
            true => Ok(()),
            false => {
                refuse(format!("{} in XREADGROUP with GROUP option", no_key_or_group(key, group).0))
            }
        };
    let streams = keys.zip(ids).map(|(key, word)| {
        check(txn, key, &group)?;
        let after = match word {
            b">" => None,
            b"$" | b"+" => {
                return refuse(format!(
                    "ERR The {0} ID is meaningless in the context of XREADGROUP: you want to read the \
                     history of this consumer by specifying a proper ID, or use the > ID to get new \
                     messages. The {0} ID would just return an empty result set.",
                    shown(word)
                ));
            }
            _ => Some(id(word)?).filter(|id| *id != Position::MAX),
        };
        Ok((Name::new(key), after))
    });
    let streams = streams.collect::<Outcome<Vec<_>>>()?;
    let budget = call.out.budget(txn, count, streams.len())?;
    let read = GroupRead { group, consumer, streams, budget, no_ack, claim_idle_ms };
    call.attempt(txn, timeout, move |txn, out| {
        read.streams.iter().try_for_each(|(key, _)| check(txn, key, &read.group))?;
        let streams = read.streams.iter().zip(txn.read_group(&read)?).filter_map(
            |((key, after), entries)| {
                let shape = if after.is_none() && claim_idle_ms.is_some() {
                    Shape::Deliveries
                } else {
                    Shape::Entries
                };
                (after.is_some() || !entries.is_empty()).then_some((key, (shape, entries)))
            },
        );
        Ok(write_streams(out, streams.collect(), |out, key, (shape, entries)| {
            out.handed(shape, Origin::Group(Source::group(key, &read.group)), entries.into_iter());
        }))
    })
}

pub fn ack(txn: &mut Txn, call: &mut Call) -> Outcome {
    let [key, group] = call.args.words()?;
    let exists = txn.has_group(key, group, call.right())?;
    call.out.int(if exists { txn.ack_ids(key, group, &ids(call.args)?)? } else { 0 });
    Ok(())
}

fn attempts(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

pub fn nack(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let [key, group] = args.words()?;
    check_group(txn, key, group)?;
    let failure = args.choice(&[
        ("silent", Failure::None),
        ("fail", Failure::Passing),
        ("fatal", Failure::Fatal),
    ]);
    let failure = failure.ok_or(Refusal::new("ERR mode must be SILENT, FAIL, or FATAL"))?;
    let (mut release, mut words) = (Release { failure, attempts: None, force: false }, None);
    while let Some(word) = args.get(0) {
        if args.option("ids", 1) {
            let count = args.int_from(1, "ERR numids must be a positive integer")?;
            let refusal = Refusal::new("ERR number of IDs doesn't match numids");
            words = Some(args.split_off(count as usize).ok_or(refusal)?);
        } else if args.option("retrycount", 1) {
            release.attempts =
                Some(attempts(args.unsigned("ERR Invalid RETRYCOUNT value, must be >= 0")?));
        } else if args.flag("force") {
            release.force = true;
        } else {
            return refuse(format!("ERR Unrecognized XNACK option '{}'", shown(word)));
        }
    }
    let ids = ids(words.ok_or(Refusal::new("ERR syntax error, expected IDS keyword"))?)?;
    out.int(txn.release_ids(key, group, &ids, release)?);
    Ok(())
}

fn write_claimed(out: &mut Out, claim: Claim, claimed: Vec<Handed>) {
    if claim.ids_only {
        return out.ids(claimed.iter().map(|entry| entry.id));
    }
    out.handed(
        Shape::Entries,
        Origin::Group(Source::group(claim.key, claim.group)),
        claimed.into_iter(),
    );
}

pub fn claim(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let ([key, group, consumer], now_ms) = (args.words()?, txn.now_ms() as i64);
    check_group(txn, key, group)?;
    let min_idle_ms =
        args.int_from(i64::MIN, "ERR Invalid min-idle-time argument for XCLAIM")?.max(0) as u64;
    let mut claim = Claim { key, group, consumer, min_idle_ms, ..Claim::default() };
    let ids: Vec<_> = (*args).map_while(|word| id(word).ok()).collect();
    args.split_off(ids.len());
    let in_the_past = |at_ms: i64| (0..=now_ms).contains(&at_ms).then_some(at_ms as u64);
    while let Some(word) = args.get(0) {
        if args.flag("force") {
            claim.force = true;
        } else if args.flag("justid") {
            claim.ids_only = true;
        } else if args.option("idle", 1) {
            let idle_ms = args.int_from(i64::MIN, "ERR Invalid IDLE option argument for XCLAIM")?;
            claim.delivered_ms = in_the_past(now_ms.saturating_sub(idle_ms));
        } else if args.option("time", 1) {
            claim.delivered_ms = in_the_past(
                args.int_from(i64::MIN, "ERR Invalid TIME option argument for XCLAIM")?,
            );
        } else if args.option("retrycount", 1) {
            let count =
                args.int_from(i64::MIN, "ERR Invalid RETRYCOUNT option argument for XCLAIM")?;
            claim.attempts = count.try_into().ok().map(attempts);
        } else if args.option("lastid", 1) {
            claim.last_id = id(args.word()?)?;
        } else {
            return refuse(format!("ERR Unrecognized XCLAIM option '{}'", shown(word)));
        }
    }
    let claimed = txn.claim_ids(claim, &ids, out.budget(txn, usize::MAX, 1)?)?;
    write_claimed(out, claim, claimed);
    Ok(())
}

pub fn auto_claim(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let [key, group, consumer] = args.words()?;
    let min_idle_ms =
        args.int_from(i64::MIN, "ERR Invalid min-idle-time argument for XAUTOCLAIM")?.max(0) as u64;
    let mut claim = Claim { key, group, consumer, min_idle_ms, ..Claim::default() };
    let (start, mut count) = (id_bound(args.word()?, End::Left)?, 100);
    while !args.is_done() {
        if args.option("count", 1) {
            let given = args.int().ok().filter(|count| (1..=i64::MAX / 16).contains(count));
            count = given.ok_or(Refusal::new("ERR COUNT must be > 0"))? as usize;
        } else if args.flag("justid") {
            claim.ids_only = true;
        } else {
            return Err(SYNTAX);
        }
    }
    check_group(txn, key, group)?;
    let swept = txn.sweep_idle(claim, start, out.budget(txn, count, 1)?)?;
    out.array(3);
    out.id(swept.next.unwrap_or_default());
    write_claimed(out, claim, swept.claimed);
    out.ids(swept.deleted.into_iter());
    Ok(())
}
