//! Sorted sets.

use super::{keys::Walk, list::KeyedPop, prelude::*};
use crate::{
    resp::reply::with_score_text,
    state::{Ranks, ScoreBound, ScoreRule},
};

pub fn add(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let (key, mut rule, mut counts_changed) = (args.word()?, ScoreRule::default(), false);
    loop {
        let flags = [
            ("nx", &mut rule.only_new),
            ("xx", &mut rule.only_existing),
            ("gt", &mut rule.only_higher),
            ("lt", &mut rule.only_lower),
            ("incr", &mut rule.increment),
            ("ch", &mut counts_changed),
        ];
        let Some((_, flag)) = flags.into_iter().find(|(name, _)| args.flag(name)) else { break };
        *flag = true;
    }
    if args.is_done() || args.len() % 2 == 1 {
        return Err(SYNTAX);
    }
    if rule.only_new && rule.only_existing {
        return refuse("ERR XX and NX options at the same time are not compatible");
    }
    if [rule.only_new, rule.only_higher, rule.only_lower].into_iter().filter(|set| *set).count() > 1
    {
        return refuse("ERR GT, LT, and/or NX options at the same time are not compatible");
    }
    if rule.increment && args.len() > 2 {
        return refuse("ERR INCR option supports a single increment-element pair");
    }
    let members = (0..args.len() / 2).map(|_| Ok((float(args.word()?)?, args.word()?)));
    let added = txn.add_members(key, &members.collect::<Outcome<Vec<_>>>()?, rule)?;
    match rule.increment {
        true => out.maybe(added.score, Out::score),
        false => out.int(added.new + if counts_changed { added.changed } else { 0 }),
    }
    Ok(())
}

pub fn increment(txn: &mut Txn, call: &mut Call) -> Outcome {
    let [key, amount, member] = call.args.words()?;
    // Redis reads it as a `ZADD`, which is then left without its score.
    if ["nx", "xx", "gt", "lt", "incr", "ch"].iter().any(|flag| is(amount, flag)) {
        return Err(SYNTAX);
    }
    let rule = ScoreRule { increment: true, ..ScoreRule::default() };
    call.out.maybe(txn.add_members(key, &[(float(amount)?, member)], rule)?.score, Out::score);
    Ok(())
}

pub fn remove(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.int(txn.remove_members(call.args.word()?, &call.args.collect::<Vec<_>>())?);
    Ok(())
}

pub fn scores(txn: &mut Txn, Call { args, out, .. }: &mut Call, as_array: bool) -> Outcome {
    let members = txn.members(args.word()?)?;
    if as_array {
        out.array(args.len());
    }
    args.for_each(|member| out.maybe(members.score(member), Out::score));
    Ok(())
}

pub fn len(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.int(txn.members(call.args.word()?)?.len());
    Ok(())
}

pub fn count(txn: &mut Txn, call: &mut Call) -> Outcome {
    let (key, ranks) = (call.args.word()?, ranks(By::Score, call.args.words()?, End::Left)?);
    call.out.int(txn.members(key)?.resolve(ranks).len());
    Ok(())
}

pub fn rank(txn: &mut Txn, Call { args, out, command, .. }: &mut Call, from: End) -> Outcome {
    if args.len() > 3 {
        return Err(Refusal::arity(command.name));
    }
    let ([key, member], with_score) = (args.words()?, args.flag("withscore"));
    args.finish()?;
    match (txn.members(key)?.rank(member, from), with_score) {
        (found, false) => out.maybe(found.map(|(rank, _)| rank), Out::int),
        (None, true) => out.null_array(),
        (Some((rank, score)), true) => {
            out.array(2);
            out.int(rank);
            out.score(score);
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum By {
    Rank,
    Score,
}

/// The first of the `bounds` is the one nearer the end `from`.
fn ranks(by: By, bounds: [&[u8]; 2], from: End) -> Outcome<Ranks> {
    if by == By::Rank {
        return Ok(Ranks::Indexes(from, int(bounds[0])?, int(bounds[1])?));
    }
    let [near, far] = bounds.map(|word| {
        let (number, inclusive) =
            word.strip_prefix(b"(").map_or((word, true), |rest| (rest, false));
        let score = if number.is_empty() { Some(0.0) } else { lenient_float(number) };
        Some(ScoreBound { score: score?, inclusive })
    });
    let (near, far) = near.zip(far).ok_or(Refusal::new("ERR min or max is not a float"))?;
    Ok(if from == End::Left { Ranks::Scores(near, far) } else { Ranks::Scores(far, near) })
}

/// `ZRANGE`, or with its `form` fixed, one of the older commands.
pub fn range(txn: &mut Txn, Call { args, out, .. }: &mut Call, form: Option<(By, End)>) -> Outcome {
    let (key, bounds) = (args.word()?, args.words()?);
    let ((mut by, mut from), mut with_scores, mut limit) = (form.unzip(), false, (0, -1));
    while !args.is_done() {
        if args.flag("withscores") {
            with_scores = true;
        } else if args.option("limit", 2) {
            limit = (args.int()?, args.int()?);
        } else if from.is_none() && args.flag("rev") {
            from = Some(End::Right);
        } else if by.is_none() && args.flag("byscore") {
            by = Some(By::Score);
        } else if by.is_none() && args.flag("bylex") {
            return refuse("ERR stowq does not offer lexicographical ranges");
        } else {
            return Err(SYNTAX);
        }
    }
    let (by, from) = (by.unwrap_or(By::Rank), from.unwrap_or(End::Left));
    if by == By::Rank && limit.1 != -1 {
        return refuse(
            "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
        );
    }
    let ranks = ranks(by, bounds, from)?;
    let members = txn.members(key)?;
    let all = members.resolve(ranks);
    // Made unsigned, a negative offset skips everything and a negative count takes everything.
    let skipped = if by == By::Rank { 0 } else { (limit.0 as usize).min(all.len()) };
    let len = (limit.1 as usize).min(all.len() - skipped);
    let start = if from == End::Left { all.start + skipped } else { all.end - skipped - len };
    let nested = with_scores && out.resp3;
    out.array(if with_scores && !nested { 2 * len } else { len });
    members.range(start..start + len, from).try_for_each(|(member, score)| {
        write_member(out, member, with_scores.then_some(score), nested);
        out.check_size(txn)
    })
}

fn write_member(out: &mut Out, member: &[u8], score: Option<f64>, nested: bool) {
    if nested {
        out.array(2);
    }
    out.bulk(member);
    score.into_iter().for_each(|score| out.score(score));
}

pub fn remove_range(txn: &mut Txn, call: &mut Call, by: By) -> Outcome {
    call.out.int(txn.remove_ranks(call.args.word()?, ranks(by, call.args.words()?, End::Left)?)?);
    Ok(())
}

pub fn pop(txn: &mut Txn, call: &mut Call, end: End) -> Outcome {
    if call.args.len() > 2 {
        return Err(SYNTAX);
    }
    let (key, count) = (call.args.word()?, call.args.pop_count()?);
    let budget = count.map_or_else(|| call.run_of_pops(key), Budget::count);
    let popped = txn.pop_members(&[key], end, budget)?.unwrap_or_default().1;
    let nested = call.out.resp3 && count.is_some();
    let write = |out: &mut Out, popped: &[(Name, f64)]| {
        out.array(popped.len() * if nested { 1 } else { 2 });
        popped.iter().for_each(|(member, score)| write_member(out, member, Some(*score), nested));
    };
    match count {
        Some(_) => write(call.out, &popped),
        None => call.answer_pops(budget, &popped, write),
    }
    Ok(())
}

pub fn blocking_pop(txn: &mut Txn, call: &mut Call, end: End) -> Outcome {
    let pop = KeyedPop::blocking(txn, &mut call.args, end)?;
    pop_from_any(txn, call, pop)
}

pub fn multi_pop(txn: &mut Txn, call: &mut Call, blocks: bool) -> Outcome {
    let pop =
        KeyedPop::multi(txn, &mut call.args, blocks, &[("min", End::Left), ("max", End::Right)])?;
    pop_from_any(txn, call, pop)
}

fn pop_from_any(
    txn: &mut Txn,
    call: &mut Call,
    KeyedPop { keys, end, count, timeout }: KeyedPop,
) -> Outcome {
    call.attempt(txn, timeout, move |txn, out| {
        let Some((which, popped)) =
            txn.pop_members(&keys, end, Budget::count(count.unwrap_or(1)))?
        else {
            return Ok(false);
        };
        let nested = count.is_some();
        out.array(if nested { 2 } else { 3 });
        out.bulk(&keys[which]);
        if nested {
            out.array(popped.len());
        }
        popped.iter().for_each(|(member, score)| write_member(out, member, Some(*score), nested));
        Ok(true)
    })
}

pub fn scan(txn: &mut Txn, call: &mut Call) -> Outcome {
    let (key, cursor) = (call.args.word()?, Walk::cursor(&mut call.args)?);
    let (mut found, mut next) = (Vec::new(), 0);
    if call.exists(txn, key, Kind::SortedSet)? {
        let walk = Walk::options(&mut call.args, false)?;
        (found, next) = txn.members(key)?.walk(cursor, walk.count);
        found.retain(|(member, _)| walk.pattern.matches(member));
    }
    let out = &mut *call.out;
    out.array(2);
    out.bulk(next.to_string());
    out.array(2 * found.len());
    found.into_iter().try_for_each(|(member, score)| {
        out.bulk(member);
        with_score_text(score, |text| out.bulk(text));
        out.check_size(txn)
    })
}
