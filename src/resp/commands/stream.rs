//! Adding to streams, reading them and removing from them.

use std::time::Duration;

use super::prelude::*;
use crate::{
    model::{Content, Reason},
    resp::fill::BODY,
    state::{After, Cut, Deletion, NewId, References, Threshold},
};

const REFERENCES: [(&str, References); 3] =
    [("keepref", References::Keep), ("delref", References::Delete), ("acked", References::Respect)];

/// An entry's names and values as a message. It reads back as exactly these.
#[derive(Clone, Copy)]
struct Fields<'a> {
    body: &'a [u8],
    others: Args<'a>,
}

impl<'a> Fields<'a> {
    fn new(all: Args<'a>) -> Option<Self> {
        let mut others = all;
        let [name, body] = others.words().ok().filter(|_| all.len().is_multiple_of(2))?;
        let is_body = name == BODY && (!body.is_empty() || others.is_done());
        Some(if is_body { Self { body, others } } else { Self { body: &[], others: all } })
    }
}

impl Content for Fields<'_> {
    fn body(&self) -> &[u8] {
        self.body
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut words = self.others;
        std::iter::from_fn(move || words.next().zip(words.next()))
    }
}

/// The options that `XADD` and `XTRIM` share.
#[derive(Default)]
struct Trim {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<u64>,
    references: Option<References>,
}

impl Trim {
    /// Takes the next option if it is one of these.
    fn take(&mut self, args: &mut Args) -> Outcome<bool> {
        let by_length = args.option("maxlen", 1);
        if by_length || args.option("minid", 1) {
            if self.threshold.is_some() {
                return refuse(
                    "ERR syntax error, MAXLEN and MINID options at the same time are not compatible",
                );
            }
            self.is_approximate = args.option("~", 1);
            if !self.is_approximate {
                args.option("=", 1);
            }
            self.threshold = Some(match by_length {
                true => {
                    Threshold::MaxLength(args.unsigned("ERR The MAXLEN argument must be >= 0.")?)
                }
                false => Threshold::MinId(id(args.word()?)?),
            });
        } else if args.option("limit", 1) {
            self.limit = Some(args.unsigned("ERR The LIMIT argument must be >= 0.")?);
        } else if self.references.is_none() {
            self.references = args.choice(&REFERENCES);
            return Ok(self.references.is_some());
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Trimming exactly costs nothing more here, so `~` only allows a limit.
    fn finish(self, is_required: bool) -> Outcome<Option<Cut>> {
        let limit = self.limit.filter(|limit| *limit > 0);
        let fault = match self.threshold {
            None if limit.is_some() => {
                "LIMIT cannot be used without specifying a trimming strategy"
            }
            None if is_required => "XTRIM must be called with a trimming strategy",
            _ if self.limit.is_some() && !self.is_approximate => {
                "LIMIT cannot be used without the special ~ option"
            }
            threshold => {
                let (limit, references) =
                    (limit.unwrap_or(u64::MAX), self.references.unwrap_or_default());
                return Ok(threshold.map(|threshold| Cut { threshold, limit, references }));
            }
        };
        refuse(format!("ERR syntax error, {fault}"))
    }
}

/// Appends the entries of pipelined `XADD key * …` requests together. If that cannot be done,
/// nothing is, and each request finds out its own fate.
fn add_run<'a>(txn: &mut Txn, call: &mut Call<'a>, key: &'a [u8]) -> Option<()> {
    fn plain(mut args: Args) -> Option<Fields> {
        args.flag("*").then_some(args).and_then(Fields::new)
    }
    let mut repeats = call.repeats_on(key).map_while(plain).peekable();
    repeats.peek()?;
    let run: Vec<_> = [plain(call.args)?].into_iter().chain(repeats).collect();
    let first = txn.append(key, NewId::FromClock, &run).ok()?;
    (0..run.len() as i64).filter_map(|steps| first.step(steps)).for_each(|id| call.out.id(id));
    call.joined = run.len() - 1;
    Some(())
}

/// A producer, and its id for an entry.
type Once<'a> = (&'a [u8], Option<&'a [u8]>);

/// Takes `IDMP producer id` or `IDMPAUTO producer`, if it comes next.
fn take_idempotence<'a>(args: &mut Args<'a>, is_second: bool) -> Outcome<Option<Once<'a>>> {
    let has_id = args.option("idmp", 2);
    if !has_id && !args.option("idmpauto", 1) {
        return Ok(None);
    }
    let fault = match (args.word()?, has_id.then(|| args.next()).flatten()) {
        _ if is_second => "IDMP/IDMPAUTO specified multiple times",
        ([], None) => "IDMPAUTO requires a non-empty producer ID",
        ([], _) => "IDMP requires a non-empty producer ID",
        (_, Some([])) => "IDMP requires a non-empty idempotent ID",
        given => return Ok(Some(given)),
    };
    refuse(format!("ERR syntax error, {fault}"))
}

/// What makes two entries the same one. With no id it is their fields, in any order.
fn token(producer: &[u8], id: Option<&[u8]>, mut fields: Args) -> Vec<u8> {
    let mut pairs: Vec<_> = std::iter::from_fn(|| fields.words::<2>().ok()).collect();
    pairs.sort_unstable();
    let parts = id.as_ref().map_or(pairs.as_flattened(), std::slice::from_ref);
    let mut token = Vec::new();
    [producer].iter().chain(parts).for_each(|part| part.encode_payload(&mut token));
    token
}

pub fn add(txn: &mut Txn, call: &mut Call) -> Outcome {
    let key = call.args.word()?;
    if add_run(txn, call, key).is_some() {
        return Ok(());
    }
    let (args, mut trim, mut must_exist, mut once) = (&mut call.args, Trim::default(), false, None);
    let new_id = loop {
        if args.flag("*") || args.is_done() {
            break NewId::FromClock;
        } else if args.flag("nomkstream") {
            must_exist = true;
        } else if let Some(given) = take_idempotence(args, once.is_some())? {
            once = Some(given);
        } else if !trim.take(args)? {
            let word = args.word()?;
            let new_id = match word.strip_suffix(b"-*").filter(|ms| !ms.contains(&b'-')) {
                Some(ms) => NewId::InMs(id(ms)?.ms),
                None => NewId::Exactly(id(word)?),
            };
            if once.is_some() {
                return refuse(
                    "ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs",
                );
            }
            break new_id;
        }
    };
    let cut = trim.finish(false)?;
    let entry = Fields::new(*args).ok_or_else(|| Refusal::arity("xadd"))?;
    if matches!(new_id, NewId::Exactly(Position::MIN)) {
        return refuse("ERR The ID specified in XADD must be greater than 0-0");
    }
    if must_exist && !call.exists(txn, key, Kind::Stream)? {
        call.out.null();
        return Ok(());
    }
    let once = once.map(|(producer, id)| token(producer, id, call.args));
    match txn.add_entry(key, new_id, entry, once.as_deref(), cut) {
        Ok(id) => call.out.id(id),
        Err(error) if error.reason == Reason::IdTooSmall => {
            return refuse(
                match txn.stream_view(key, call.right())?.map(|stream| stream.tally.last_id) {
                    Some(Position::MAX) => {
                        "ERR The stream has exhausted the last possible ID, unable to add more items"
                    }
                    _ => {
                        "ERR The ID specified in XADD is equal or smaller than the target stream top item"
                    }
                },
            );
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

pub fn trim(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let (key, mut trim) = (args.word()?, Trim::default());
    while trim.take(args)? {}
    args.finish()?;
    out.int(txn.cut_entries(key, trim.finish(true)?.ok_or(SYNTAX)?)?);
    Ok(())
}

pub fn len(txn: &mut Txn, call: &mut Call) -> Outcome {
    call.out.int(txn.stream_len(call.args.word()?)?);
    Ok(())
}

pub fn range(txn: &mut Txn, call: &mut Call, from: End) -> Outcome {
    let [key, near, far] = call.args.words()?;
    let (start, end) = if from == End::Left { (near, far) } else { (far, near) };
    let (span, mut count) = (id_bound(start, End::Left)?..=id_bound(end, End::Right)?, usize::MAX);
    while call.args.option("count", 1) {
        count = call.args.int()?.max(0) as usize;
    }
    call.args.finish()?;
    if count == 0 && call.exists(txn, key, Kind::Stream)? {
        call.out.null_array();
        return Ok(());
    }
    let (entries, more) = txn.stream_range(key, span, from, call.out.budget(txn, count, 1)?)?;
    if more && entries.len() < count {
        return too_large(txn);
    }
    call.out.entries(Shape::Entries, &entries);
    Ok(())
}

/// The arguments of `XREAD` and `XREADGROUP`.
pub struct Read<'a> {
    pub keys: Args<'a>,
    pub ids: Args<'a>,
    pub count: usize,
    pub timeout: Option<Duration>,
    /// With the consumer.
    pub group: Option<[&'a [u8]; 2]>,
    pub no_ack: bool,
    pub claim_idle_ms: Option<u64>,
}

impl<'a> Read<'a> {
    pub fn parse(txn: &Txn, mut args: Args<'a>, in_group: bool) -> Outcome<Self> {
        let (mut count, mut timeout, mut group, mut no_ack, mut claim_idle_ms) =
            (0, None, None, false, None);
        let only_in_group = |option: &str| match in_group {
            true => Ok(()),
            false => refuse(format!(
                "ERR The {option} option is only supported by XREADGROUP. You called XREAD instead."
            )),
        };
        while !args.option("streams", 1) {
            if args.option("block", 1) {
                timeout = Some(args.timeout_in_ms(txn.now_ms())?);
            } else if args.option("count", 1) {
                count = args.int()?;
            } else if args.option("group", 2) {
                only_in_group("GROUP")?;
                group = Some(args.words()?);
            } else if args.flag("noack") {
                only_in_group("NOACK")?;
                no_ack = true;
            } else if args.option("claim", 1) {
                only_in_group("CLAIM")?;
                let idle_ms =
                    args.int_from(i64::MIN, "ERR min-idle-time is not an integer or out of range")?;
                claim_idle_ms = Some(
                    idle_ms
                        .try_into()
                        .or(refuse("ERR min-idle-time must be a positive integer"))?,
                );
            } else {
                return Err(SYNTAX);
            }
        }
        if args.len() % 2 == 1 {
            let (name, ids) =
                if in_group { ("xreadgroup", " or '>'") } else { ("xread", ", '+', or '$'") };
            return refuse(format!(
                "ERR Unbalanced '{name}' list of streams: for each stream key an ID{ids} must be specified."
            ));
        }
        let count = if count > 0 { count as usize } else { usize::MAX };
        let keys = args.split_off(args.len() / 2).ok_or(SYNTAX)?;
        Ok(Self { keys, ids: args, count, timeout, group, no_ack, claim_idle_ms })
    }
}

/// Writes a reply of some entries for each key. With no keys it writes nothing, and returns false.
pub fn write_streams<T>(
    out: &mut Out,
    streams: Vec<(&Name, T)>,
    write: impl Fn(&mut Out, &Name, T),
) -> bool {
    match streams.len() {
        0 => return false,
        len if out.resp3 => out.map(len),
        len => out.array(len),
    }
    for (key, entries) in streams {
        if !out.resp3 {
            out.array(2);
        }
        out.bulk(key);
        write(out, key, entries);
    }
    true
}

pub fn read(txn: &mut Txn, call: &mut Call) -> Outcome {
    let Read { keys, ids, count, timeout, .. } = Read::parse(txn, call.args, false)?;
    let cursors = keys.zip(ids).map(|(key, word)| {
        call.exists(txn, key, Kind::Stream)?;
        let after = match word {
            b"$" => After::End,
            b"+" => {
                let last = txn.stream_range(key, Position::ALL, End::Right, Budget::count(1))?.0;
                last.first().and_then(|last| last.position.step(-1)).map_or(After::Start, After::Id)
            }
            b">" => {
                return refuse(
                    "ERR The > ID can be specified only when calling XREADGROUP using the GROUP \
                     <group> <consumer> option.",
                );
            }
            _ => After::Id(id(word)?),
        };
        Ok((Name::new(key), after))
    });
    let mut cursors = cursors.collect::<Outcome<Vec<_>>>()?;
    call.attempt(txn, timeout, move |txn, out| {
        let batches = txn.read(&mut cursors, out.budget(txn, count, 1)?)?;
        let streams = cursors.iter().map(|(key, _)| key).zip(batches);
        let streams = streams.filter(|(_, batch)| !batch.entries.is_empty()).collect();
        Ok(write_streams(out, streams, |out, _, batch| out.entries(Shape::Entries, &batch.entries)))
    })
}

pub fn delete(txn: &mut Txn, call: &mut Call) -> Outcome {
    let key = call.args.word()?;
    let ids = if call.exists(txn, key, Kind::Stream)? { ids(call.args)? } else { Vec::new() };
    call.out.int(txn.delete_entries(key, &ids)?);
    Ok(())
}

pub fn ids(words: Args) -> Outcome<Vec<Position>> {
    words.map(id).collect()
}

/// `XDELEX`, or `XACKDEL` if it `acks`.
pub fn delete_referenced(txn: &mut Txn, call: &mut Call, acks: bool) -> Outcome {
    let (key, group) = (call.args.word()?, acks.then(|| call.args.next()).flatten());
    let exists = match group {
        Some(group) => txn.has_group(key, group, call.right())?,
        None => call.exists(txn, key, Kind::Stream)?,
    };
    let (args, mut references, mut words) = (&mut call.args, None, None);
    while !args.is_done() {
        if args.option("ids", 1) {
            let count = args.int_from(1, "ERR Number of IDs must be a positive integer")?;
            let refusal =
                Refusal::new("ERR The `numids` parameter must match the number of arguments");
            words = Some(args.split_off(count as usize).ok_or(refusal)?);
        } else {
            references =
                Some(args.choice(&REFERENCES).filter(|_| references.is_none()).ok_or(SYNTAX)?);
        }
    }
    let words = words.ok_or(Refusal::new("ERR IDS option is required"))?;
    let deletions = match exists {
        true => txn.delete_referenced(key, group, &ids(words)?, references.unwrap_or_default())?,
        false => vec![Deletion::NotFound; words.len()],
    };
    call.out.array(deletions.len());
    for deletion in deletions {
        call.out.int(match deletion {
            Deletion::NotFound => -1,
            Deletion::Deleted => 1,
            Deletion::StillReferenced => 2,
        });
    }
    Ok(())
}

pub fn set_id(txn: &mut Txn, Call { args, out, .. }: &mut Call) -> Outcome {
    let (key, last_id) = (args.word()?, id(args.word()?)?);
    let (mut added, mut max_deleted) = (None, Position::MIN);
    while !args.is_done() {
        if args.option("entriesadded", 1) {
            added = Some(args.unsigned("ERR entries_added must be positive")?);
        } else if args.option("maxdeletedid", 1) {
            max_deleted = id(args.word()?)?;
            if last_id < max_deleted {
                return refuse(
                    "ERR The ID specified in XSETID is smaller than the provided max_deleted_entry_id",
                );
            }
        } else {
            return Err(SYNTAX);
        }
    }
    txn.set_tally(key, last_id, added, Some(max_deleted).filter(|id| *id != Position::MIN))?;
    out.ok();
    Ok(())
}
