//! The key space.

use super::prelude::*;

fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::List => "list",
        Kind::SortedSet => "zset",
        Kind::Stream => "stream",
    }
}

pub fn delete(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.int(txn.delete_keys(&call.args.collect::<Vec<_>>())?);
    Ok(())
}

pub fn exists(txn: &mut Txn, call: &mut Call) -> Outcome {
    let found = call.args.map(|key| Ok(usize::from(txn.kind_of(key)?.is_some())));
    call.out.int(found.sum::<Outcome<usize>>()?);
    Ok(())
}

pub fn kind(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.status(txn.kind_of(call.args.word()?)?.map_or("none", type_name));
    Ok(())
}

pub fn count(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.int(txn.key_count());
    Ok(())
}

pub fn matching(txn: &mut Txn, call: &mut Call) -> Outcome {
    let pattern = glob(call.args.word()?)?;
    let names = txn.keys_from(0).map(|(_, name, _)| name).filter(|name| pattern.matches(name));
    call.out.bulks(names.collect::<Vec<_>>());
    call.out.check_size(txn)
}

/// The options of `SCAN` and `ZSCAN`.
pub struct Walk<'a> {
    pub pattern: Glob<'a>,
    pub count: usize,
    type_name: Option<&'a [u8]>,
}

impl<'a> Walk<'a> {
    pub fn cursor(args: &mut Args) -> Outcome<u64> {
        shown(args.word()?).parse().or(refuse("ERR invalid cursor"))
    }

    pub fn options(args: &mut Args<'a>, of_keys: bool) -> Outcome<Self> {
        let mut walk = Self { pattern: Glob(b"*"), count: 10, type_name: None };
        while !args.is_done() {
            if args.option("count", 1) {
                walk.count = Some(args.int()?).filter(|count| *count > 0).ok_or(SYNTAX)? as usize;
            } else if args.option("match", 1) {
                walk.pattern = glob(args.word()?)?;
            } else if of_keys && args.option("type", 1) {
                walk.type_name = args.next();
            } else {
                return Err(SYNTAX);
            }
        }
        Ok(walk)
    }
}

pub fn scan(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let (cursor, walk) = (Walk::cursor(args)?, Walk::options(args, true)?);
    let mut keys = txn.keys_from(cursor);
    let page = keys.by_ref().take(walk.count).filter(|(_, name, kind)| {
        walk.pattern.matches(name) && walk.type_name.is_none_or(|name| is(name, type_name(*kind)))
    });
    let page: Vec<_> = page.map(|(_, name, _)| name).collect();
    out.array(2);
    out.bulk(keys.next().map_or(0, |(number, ..)| number).to_string());
    out.bulks(page);
    out.check_size(txn)
}

pub fn flush(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.args.choice(&[("sync", ()), ("async", ())]);
    call.args.finish()?;
    txn.delete_every_key()?;
    call.out.ok();
    Ok(())
}
