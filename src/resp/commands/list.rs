//! Lists.

use std::time::Duration;

use super::prelude::*;
use crate::state::Search;

const ENDS: [(&str, End); 2] = [("left", End::Left), ("right", End::Right)];

/// Pushes the messages of pipelined requests together. The list must have some already, or a
/// waiting consumer would have taken each as it came.
fn push_run<'a>(txn: &mut Txn, call: &mut Call<'a>, key: &'a [u8], end: End) -> Option<()> {
    let only = |mut args: Args<'a>| args.next().filter(|_| args.is_done());
    let mut repeats = call.repeats_on(key).map_while(only).peekable();
    repeats.peek().filter(|_| txn.has_backlog(key))?;
    let run: Vec<_> = [only(call.args)?].into_iter().chain(repeats).collect();
    let length = txn.push(key, Some(end), &run).ok()?;
    (length + 1 - run.len() as u64..=length).for_each(|length| call.out.int(length));
    call.joined = run.len() - 1;
    Some(())
}

pub fn push(txn: &mut Txn, call: &mut Call, end: End) -> Outcome {
    let key = call.args.word()?;
    if push_run(txn, call, key, end).is_some() {
        return Ok(());
    }
    let length = match call.args.len() {
        1 => txn.push(key, Some(end), &call.args.words::<1>()?),
        _ => txn.push(key, Some(end), &call.args.collect::<Vec<_>>()),
    }?;
    call.out.int(length);
    Ok(())
}

pub fn push_if_exists(txn: &mut Txn, call: &mut Call, end: End) -> Outcome {
    if call.exists(txn, call.args.clone().word()?, Kind::List)? {
        return push(txn, call, end);
    }
    call.out.int(0);
    Ok(())
}

pub fn pop(txn: &mut Txn, call: &mut Call, end: End) -> Outcome {
    if call.args.len() > 2 {
        return Err(Refusal::arity(call.command.name));
    }
    let (key, count) = (call.args.word()?, call.args.pop_count()?);
    let budget = match count {
        Some(count) => call.out.budget(txn, count, 1)?,
        None => call.out.check_size(txn).map(|()| call.run_of_pops(key))?,
    };
    let popped = txn.pop(&[key], Some(end), budget)?.map(|(_, payloads)| payloads);
    let origin = || Origin::Popped(Name::new(key));
    match (popped, count) {
        (popped, None) => call.answer_pops(budget, &popped.unwrap_or_default(), |out, popped| {
            if popped.is_empty() { out.null() } else { out.bodies(Shape::Body, origin(), popped) }
        }),
        (Some(payloads), _) => call.out.bodies(Shape::Bodies, origin(), &payloads),
        (None, Some(0)) if call.exists(txn, key, Kind::List)? => call.out.array(0),
        (None, _) => call.out.null_array(),
    }
    Ok(())
}

pub fn blocking_pop(txn: &mut Txn, call: &mut Call, end: End) -> Outcome {
    let pop = KeyedPop::blocking(txn, &mut call.args, end)?;
    pop_from_any(txn, call, pop)
}

pub fn multi_pop(txn: &mut Txn, call: &mut Call, blocks: bool) -> Outcome {
    let pop = KeyedPop::multi(txn, &mut call.args, blocks, &ENDS)?;
    pop_from_any(txn, call, pop)
}

fn pop_from_any(
    txn: &mut Txn,
    call: &mut Call,
    KeyedPop { keys, end, count, timeout }: KeyedPop,
) -> Outcome {
    call.attempt(txn, timeout, move |txn, out| {
        let budget = out.budget(txn, count.unwrap_or(1), 1)?;
        let Some((which, payloads)) = txn.pop(&keys, Some(end), budget)? else { return Ok(false) };
        if count.is_some() {
            out.array(2);
            out.bulk(&keys[which]);
        }
        let shape = if count.is_some() { Shape::Bodies } else { Shape::KeyAndBody };
        out.bodies(shape, Origin::Popped(keys[which].clone()), &payloads);
        Ok(true)
    })
}

/// A pop from the first of several keys that has anything, be they lists or sorted sets.
pub struct KeyedPop {
    pub keys: Vec<Name>,
    pub end: End,
    /// Set in the forms that reply with an array of what was popped.
    pub count: Option<usize>,
    pub timeout: Option<Duration>,
}

impl KeyedPop {
    /// `key [key …] timeout`
    pub fn blocking(txn: &Txn, args: &mut Args, end: End) -> Outcome<Self> {
        let keys = args.split_off(args.len() - 1).ok_or(SYNTAX)?.map(Name::new).collect();
        let timeout = Some(timeout_in_seconds(args.word()?, txn.now_ms())?);
        Ok(Self { keys, end, count: None, timeout })
    }

    /// `[timeout] numkeys key [key …] end [COUNT count]`
    pub fn multi(txn: &Txn, args: &mut Args, blocks: bool, ends: &[(&str, End)]) -> Outcome<Self> {
        let timeout = blocks.then(|| args.next()).flatten();
        let keys = args.int_from(1, "ERR numkeys should be greater than 0")?;
        let keys = args.split_off(keys as usize).ok_or(SYNTAX)?.map(Name::new).collect();
        let end = args.choice(ends).ok_or(SYNTAX)?;
        let count = match args.option("count", 1) {
            true => args.int_from(1, "ERR count should be greater than 0")?,
            false => 1,
        };
        args.finish()?;
        let timeout = timeout.map(|word| timeout_in_seconds(word, txn.now_ms())).transpose()?;
        Ok(Self { keys, end, count: Some(count as usize), timeout })
    }
}

/// `LMOVE` and `BLMOVE`, or with `ends` given, `RPOPLPUSH` and `BRPOPLPUSH`.
pub fn move_one(txn: &mut Txn, call: &mut Call, ends: Option<(End, End)>) -> Outcome {
    let args = &mut call.args;
    let [source, destination] = args.words()?.map(Name::new);
    let (from, to) = ends.or_else(|| args.choice(&ENDS).zip(args.choice(&ENDS))).ok_or(SYNTAX)?;
    let timeout = args.next().map(|word| timeout_in_seconds(word, txn.now_ms())).transpose()?;
    let attempt = move |txn: &mut Txn, out: &mut Out| {
        out.check_size(txn)?;
        let moved = txn.move_between_lists((&source, from), (&destination, to))?;
        let Some(moved) = moved else { return Ok(false) };
        out.bodies(Shape::Body, Origin::Moved(destination.clone(), moved.into()), &[moved.payload]);
        Ok(true)
    };
    if timeout.is_some() && call.pipeline.is_some() {
        return call.attempt(txn, timeout, attempt);
    }
    if !attempt(txn, call.out)? {
        call.out.null();
    }
    Ok(())
}

pub fn len(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.int(txn.list_len(call.args.word()?)?);
    Ok(())
}

pub fn range(txn: &mut Txn, call: &mut Call) -> Outcome {
    let (key, start, stop) = (call.args.word()?, call.args.int()?, call.args.int()?);
    let (payloads, more) =
        txn.list_between(key, start, stop, call.out.budget(txn, usize::MAX, 1)?)?;
    if more {
        return too_large(txn);
    }
    call.out.bodies(Shape::Bodies, Origin::Read, &payloads);
    Ok(())
}

pub fn index(txn: &mut Txn, call: &mut Call) -> Outcome {
    let key = call.args.word()?;
    let index = if call.exists(txn, key, Kind::List)? { call.args.int()? } else { 0 };
    match txn.list_between(key, index, index, call.out.budget(txn, 1, 1)?)?.0[..] {
        [payload] => call.out.bodies(Shape::Body, Origin::Read, &[payload]),
        _ => call.out.null(),
    }
    Ok(())
}

pub fn set(txn: &mut Txn, call: &mut Call) -> Outcome {
    let key = call.args.word()?;
    if !call.exists(txn, key, Kind::List)? {
        return Err(NO_KEY);
    }
    txn.set_in_list(key, call.args.int()?, call.args.word()?)?;
    call.out.ok();
    Ok(())
}

pub fn trim(txn: &mut Txn, call: &mut Call) -> Outcome {
    txn.trim_list(call.args.word()?, call.args.int()?, call.args.int()?)?;
    call.out.ok();
    Ok(())
}

/// A negative number counts from the right.
fn from_either_end(number: i64) -> (End, u64) {
    (if number < 0 { End::Right } else { End::Left }, number.unsigned_abs())
}

fn zero_is_unlimited(count: u64) -> u64 {
    if count == 0 { u64::MAX } else { count }
}

pub fn remove(txn: &mut Txn, call: &mut Call) -> Outcome {
    let (key, (from, count)) = (call.args.word()?, from_either_end(call.args.signed()?));
    call.out.int(txn.remove_from_list(key, call.args.word()?, from, zero_is_unlimited(count))?);
    Ok(())
}

pub fn position(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let [key, body] = args.words()?;
    let (mut rank, mut count, mut depth) = (1, None, 0);
    while !args.is_done() {
        if args.option("rank", 1) {
            rank = args.signed()?;
            if rank == 0 {
                return refuse(
                    "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second \
                     ... or use negative to start from the end of the list",
                );
            }
        } else if args.option("count", 1) {
            count = Some(args.int_from(0, "ERR COUNT can't be negative")? as u64);
        } else if args.option("maxlen", 1) {
            depth = args.int_from(0, "ERR MAXLEN can't be negative")? as u64;
        } else {
            return Err(SYNTAX);
        }
    }
    let (from, rank) = from_either_end(rank);
    let search = Search {
        from,
        skip: rank - 1,
        count: count.map_or(1, zero_is_unlimited),
        depth: zero_is_unlimited(depth),
    };
    let found = txn.find_in_list(key, body, search)?;
    if count.is_none() {
        out.maybe(found.first().copied(), Out::int);
        return Ok(());
    }
    out.array(found.len());
    found.into_iter().for_each(|index| out.int(index));
    out.check_size(txn)
}
