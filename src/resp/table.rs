//! Every command. Dispatch, `COMMAND` and the test of access all go by this table.

use std::sync::LazyLock;

use foldhash::HashMap;

use super::{
    args::{Outcome, Refusal, is, refuse, shown},
    call::Call,
    commands::{sorted_set::By, *},
    request::{Args, integer},
    session::Session,
};
use crate::{
    broker::{Visit, pubsub::Scope},
    model::{
        End::{Left, Right as RightEnd},
        Result,
        Right::{self, Admin, Consume, Produce, Read},
        Rights,
    },
    state::Txn,
};

pub struct Command {
    /// `container|name` for a subcommand.
    pub name: &'static str,
    /// How many words it has, with its name. If negative, at least so many.
    pub arity: i32,
    pub right: Option<Right>,
    pub keys: Keys,
    pub run: Run,
    flags: u8,
}

/// Where a command's keys are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    None,
    /// The first and the last position, where -1 is the last word.
    Span(i32, i32),
    /// A source and then a destination, which needs the right to produce.
    Moved,
    /// After their count, which is at this position.
    Counted(usize),
    /// The first half of what follows `STREAMS`.
    Streams,
    /// None, but the right is needed on the channel that comes first.
    Channel,
    /// None, but the right is needed on every name.
    Everything,
}

/// A handler, by what it works on.
#[derive(Clone, Copy)]
pub enum Run {
    State(fn(&mut Txn, &mut Call) -> Outcome),
    Session(fn(&mut Session, &mut Call) -> Outcome),
    Both(fn(&mut Session, &mut Visit, &mut Call) -> Outcome),
    /// It needs no visit, but keeps its place among other commands if it is in one.
    Publish {
        sharded: bool,
    },
    /// Its second word names the command.
    Container,
}

/// It runs before the client has authenticated,
pub const OPEN: u8 = 1;
/// is not queued by `MULTI`,
pub const AT_ONCE: u8 = 2;
/// runs on a RESP2 connection that is subscribed,
pub const SUBSCRIBED: u8 = 4;
/// or may wait.
pub const BLOCKS: u8 = 8;

const ONE: Keys = Keys::Span(1, 1);
const SECOND: Keys = Keys::Span(2, 2);
const ALL: Keys = Keys::Span(1, -1);
const ALL_BUT_LAST: Keys = Keys::Span(1, -2);

const fn new(name: &'static str, arity: i32, run: Run) -> Command {
    Command { name, arity, right: None, keys: Keys::None, run, flags: 0 }
}

const fn keyed(
    name: &'static str,
    arity: i32,
    right: Right,
    keys: Keys,
    run: fn(&mut Txn, &mut Call) -> Outcome,
) -> Command {
    new(name, arity, Run::State(run)).needs(right, keys)
}

const fn local(
    name: &'static str,
    arity: i32,
    run: fn(&mut Session, &mut Call) -> Outcome,
) -> Command {
    new(name, arity, Run::Session(run))
}

#[rustfmt::skip]
pub static COMMANDS: &[Command] = &[
    keyed("lpush",            -3, Produce, ONE,  |t, c| list::push(t, c, Left)),
    keyed("rpush",            -3, Produce, ONE,  |t, c| list::push(t, c, RightEnd)),
    keyed("lpushx",           -3, Produce, ONE,  |t, c| list::push_if_exists(t, c, Left)),
    keyed("rpushx",           -3, Produce, ONE,  |t, c| list::push_if_exists(t, c, RightEnd)),
    keyed("lpop",             -2, Consume, ONE,  |t, c| list::pop(t, c, Left)),
    keyed("rpop",             -2, Consume, ONE,  |t, c| list::pop(t, c, RightEnd)),
    keyed("blpop",            -3, Consume, ALL_BUT_LAST, |t, c| list::blocking_pop(t, c, Left)).with(BLOCKS),
    keyed("brpop",            -3, Consume, ALL_BUT_LAST, |t, c| list::blocking_pop(t, c, RightEnd)).with(BLOCKS),
    keyed("lmpop",            -4, Consume, Keys::Counted(1), |t, c| list::multi_pop(t, c, false)),
    keyed("blmpop",           -5, Consume, Keys::Counted(2), |t, c| list::multi_pop(t, c, true)).with(BLOCKS),
    keyed("lmove",             5, Consume, Keys::Moved, |t, c| list::move_one(t, c, None)),
    keyed("blmove",            6, Consume, Keys::Moved, |t, c| list::move_one(t, c, None)).with(BLOCKS),
    keyed("rpoplpush",         3, Consume, Keys::Moved, |t, c| list::move_one(t, c, Some((RightEnd, Left)))),
    keyed("brpoplpush",        4, Consume, Keys::Moved, |t, c| list::move_one(t, c, Some((RightEnd, Left)))).with(BLOCKS),
    keyed("llen",              2, Read,    ONE,  list::len),
    keyed("lrange",            4, Read,    ONE,  list::range),
    keyed("lindex",            3, Read,    ONE,  list::index),
    keyed("lpos",             -3, Read,    ONE,  list::position),
    keyed("lset",              4, Consume, ONE,  list::set),
    keyed("ltrim",             4, Consume, ONE,  list::trim),
    keyed("lrem",              4, Consume, ONE,  list::remove),

    keyed("zadd",             -4, Produce, ONE,  sorted_set::add),
    keyed("zincrby",           4, Produce, ONE,  sorted_set::increment),
    keyed("zscore",            3, Read,    ONE,  |t, c| sorted_set::scores(t, c, false)),
    keyed("zmscore",          -3, Read,    ONE,  |t, c| sorted_set::scores(t, c, true)),
    keyed("zcard",             2, Read,    ONE,  sorted_set::len),
    keyed("zcount",            4, Read,    ONE,  sorted_set::count),
    keyed("zrank",            -3, Read,    ONE,  |t, c| sorted_set::rank(t, c, Left)),
    keyed("zrevrank",         -3, Read,    ONE,  |t, c| sorted_set::rank(t, c, RightEnd)),
    keyed("zrange",           -4, Read,    ONE,  |t, c| sorted_set::range(t, c, None)),
    keyed("zrevrange",        -4, Read,    ONE,  |t, c| sorted_set::range(t, c, Some((By::Rank, RightEnd)))),
    keyed("zrangebyscore",    -4, Read,    ONE,  |t, c| sorted_set::range(t, c, Some((By::Score, Left)))),
    keyed("zrevrangebyscore", -4, Read,    ONE,  |t, c| sorted_set::range(t, c, Some((By::Score, RightEnd)))),
    keyed("zscan",            -3, Read,    ONE,  sorted_set::scan),
    keyed("zrem",             -3, Consume, ONE,  sorted_set::remove),
    keyed("zremrangebyrank",   4, Consume, ONE,  |t, c| sorted_set::remove_range(t, c, By::Rank)),
    keyed("zremrangebyscore",  4, Consume, ONE,  |t, c| sorted_set::remove_range(t, c, By::Score)),
    keyed("zpopmin",          -2, Consume, ONE,  |t, c| sorted_set::pop(t, c, Left)),
    keyed("zpopmax",          -2, Consume, ONE,  |t, c| sorted_set::pop(t, c, RightEnd)),
    keyed("bzpopmin",         -3, Consume, ALL_BUT_LAST, |t, c| sorted_set::blocking_pop(t, c, Left)).with(BLOCKS),
    keyed("bzpopmax",         -3, Consume, ALL_BUT_LAST, |t, c| sorted_set::blocking_pop(t, c, RightEnd)).with(BLOCKS),
    keyed("zmpop",            -4, Consume, Keys::Counted(1), |t, c| sorted_set::multi_pop(t, c, false)),
    keyed("bzmpop",           -5, Consume, Keys::Counted(2), |t, c| sorted_set::multi_pop(t, c, true)).with(BLOCKS),

    keyed("xadd",             -5, Produce, ONE,  stream::add),
    keyed("xlen",              2, Read,    ONE,  stream::len),
    keyed("xrange",           -4, Read,    ONE,  |t, c| stream::range(t, c, Left)),
    keyed("xrevrange",        -4, Read,    ONE,  |t, c| stream::range(t, c, RightEnd)),
    keyed("xread",            -4, Read,    Keys::Streams, stream::read).with(BLOCKS),
    keyed("xtrim",            -4, Consume, ONE,  stream::trim),
    keyed("xdel",             -3, Consume, ONE,  stream::delete),
    keyed("xdelex",           -5, Consume, ONE,  |t, c| stream::delete_referenced(t, c, false)),
    keyed("xackdel",          -6, Consume, ONE,  |t, c| stream::delete_referenced(t, c, true)),
    keyed("xsetid",           -3, Admin,   ONE,  stream::set_id),
    keyed("xreadgroup",       -7, Consume, Keys::Streams, group::read).with(BLOCKS),
    keyed("xack",             -4, Consume, ONE,  group::ack),
    keyed("xnack",            -7, Consume, ONE,  group::nack),
    keyed("xclaim",           -6, Consume, ONE,  group::claim),
    keyed("xautoclaim",       -6, Consume, ONE,  group::auto_claim),
    keyed("xpending",         -3, Read,    ONE,  inspect::pending),
    new("xgroup", -2, Run::Container),
    keyed("xgroup|create",    -5, Consume, SECOND, |t, c| group::place(t, c, true)),
    keyed("xgroup|setid",     -5, Admin,   SECOND, |t, c| group::place(t, c, false)),
    keyed("xgroup|destroy",    4, Admin,   SECOND, group::destroy),
    keyed("xgroup|createconsumer", 5, Consume, SECOND, group::create_consumer),
    keyed("xgroup|delconsumer", 5, Consume, SECOND, group::delete_consumer),
    local("xgroup|help",       2, server::help),
    new("xinfo", -2, Run::Container),
    keyed("xinfo|stream",     -3, Read,    SECOND, inspect::stream),
    keyed("xinfo|groups",      3, Read,    SECOND, inspect::groups),
    keyed("xinfo|consumers",   4, Read,    SECOND, inspect::consumers),
    local("xinfo|help",        2, server::help),

    new("publish",  3, Run::Publish { sharded: false }).needs(Produce, Keys::Channel),
    new("spublish", 3, Run::Publish { sharded: true }).needs(Produce, Keys::Channel),
    local("subscribe",    -2, |s, c| pubsub::subscribe(s, c, Scope::Channel)).needs(Read, Keys::None).with(SUBSCRIBED),
    local("ssubscribe",   -2, |s, c| pubsub::subscribe(s, c, Scope::Shard)).needs(Read, Keys::None).with(SUBSCRIBED),
    local("psubscribe",   -2, |s, c| pubsub::subscribe(s, c, Scope::Pattern)).with(SUBSCRIBED),
    local("unsubscribe",  -1, |s, c| pubsub::unsubscribe(s, c, Scope::Channel)).with(SUBSCRIBED),
    local("sunsubscribe", -1, |s, c| pubsub::unsubscribe(s, c, Scope::Shard)).with(SUBSCRIBED),
    local("punsubscribe", -1, |s, c| pubsub::unsubscribe(s, c, Scope::Pattern)).with(SUBSCRIBED),
    new("pubsub", -2, Run::Container),
    local("pubsub|channels",      -2, |s, c| pubsub::channels(s, c, Scope::Channel)),
    local("pubsub|shardchannels", -2, |s, c| pubsub::channels(s, c, Scope::Shard)),
    local("pubsub|numsub",        -2, |s, c| pubsub::subscribers(s, c, Scope::Channel)).needs(Read, Keys::None),
    local("pubsub|shardnumsub",   -2, |s, c| pubsub::subscribers(s, c, Scope::Shard)).needs(Read, Keys::None),
    local("pubsub|numpat",         2, pubsub::patterns),
    local("pubsub|help",           2, server::help),

    local("multi",  1, transaction::begin).with(AT_ONCE),
    new("exec",     1, Run::Both(transaction::execute)).with(AT_ONCE),
    new("discard",  1, Run::Both(transaction::discard)).with(AT_ONCE),
    new("watch",   -2, Run::Both(transaction::watch)).needs(Read, ALL).with(AT_ONCE),
    new("unwatch",  1, Run::Both(transaction::unwatch)),

    keyed("del",      -2, Admin, ALL, keys::delete),
    keyed("unlink",   -2, Admin, ALL, keys::delete),
    keyed("exists",   -2, Read,  ALL, keys::exists),
    keyed("type",      2, Read,  ONE, keys::kind),
    keyed("flushall", -1, Admin, Keys::Everything, keys::flush),
    keyed("flushdb",  -1, Admin, Keys::Everything, keys::flush),
    new("scan",       -2, Run::State(keys::scan)),
    new("keys",        2, Run::State(keys::matching)),
    new("dbsize",      1, Run::State(keys::count)),

    local("hello",  -1, client::hello).with(OPEN),
    local("auth",   -2, client::auth).with(OPEN),
    local("quit",   -1, client::quit).with(OPEN | AT_ONCE | SUBSCRIBED),
    new("reset",     1, Run::Both(client::reset)).with(OPEN | AT_ONCE | SUBSCRIBED),
    local("ping",   -1, client::ping).with(SUBSCRIBED),
    local("echo",    2, client::echo),
    local("select",  2, client::select),
    new("client", -2, Run::Container),
    local("client|id",       2, client::id),
    local("client|getname",  2, client::name),
    local("client|setname",  3, client::set_name),
    local("client|setinfo",  4, client::set_info),
    local("client|info",     2, client::info),
    local("client|list",    -2, client::list).needs(Admin, Keys::Everything),
    local("client|kill",    -3, client::kill).needs(Admin, Keys::Everything),
    local("client|help",     2, server::help),

    local("time",    1, server::time),
    new("info",     -1, Run::Both(server::info)),
    new("config",   -2, Run::Container),
    local("config|get",      -3, server::config),
    local("config|help",      2, server::help),
    new("command",  -1, Run::Container),
    local("command|info",    -2, server::describe),
    local("command|count",    2, server::count),
    local("command|list",     2, server::list),
    local("command|getkeys", -3, server::keys),
    local("command|help",     2, server::help),
];

/// The command of this name, in any case.
pub fn named(parts: &[&[u8]]) -> Option<&'static Command> {
    static BY_NAME: LazyLock<HashMap<&[u8], &Command>> = LazyLock::new(|| {
        COMMANDS.iter().map(|command| (command.name.as_bytes(), command)).collect()
    });
    let (mut name, mut len) = ([0; 32], 0);
    for part in parts {
        name.get_mut(len..len + part.len())?.copy_from_slice(part);
        len += part.len();
    }
    name.make_ascii_lowercase();
    BY_NAME.get(&name[..len]).copied()
}

/// The command that `request` is, and its arguments. Their number is not checked.
pub fn find(mut request: Args) -> Outcome<(&'static Command, Args)> {
    let name = request.word()?;
    let Some(command) = named(&[name]).filter(|command| command.container().is_none()) else {
        return refuse(format!(
            "ERR unknown command '{}': stowq does not offer it; it has lists, sorted sets, streams and pub/sub",
            shown(name)
        ));
    };
    if !matches!(command.run, Run::Container) {
        return Ok((command, request));
    }
    match request.next() {
        None if command.name == "command" => {
            Ok((named(&[b"command|info"]).expect("it is listed"), request))
        }
        None => Err(Refusal::arity(command.name)),
        Some(subcommand) => match named(&[name, b"|", subcommand]) {
            Some(command) => Ok((command, request)),
            None => refuse(format!(
                "ERR unknown subcommand '{}': stowq does not offer it. Try {} HELP.",
                shown(subcommand),
                command.name.to_uppercase()
            )),
        },
    }
}

impl Command {
    const fn needs(self, right: Right, keys: Keys) -> Self {
        Self { right: Some(right), keys, ..self }
    }

    const fn with(self, flags: u8) -> Self {
        Self { flags, ..self }
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn container(&self) -> Option<&'static str> {
        let bar = self.name.bytes().position(|byte| byte == b'|')?;
        Some(&self.name[..bar])
    }

    pub fn subcommands(&self) -> impl Iterator<Item = &'static Command> {
        COMMANDS.iter().filter(|command| command.container() == Some(self.name))
    }

    pub fn needs_visit(&self) -> bool {
        matches!(self.run, Run::State(_) | Run::Both(_))
    }

    /// Whether `args` are as many as it takes.
    pub fn fits(&self, args: Args) -> bool {
        let words = (args.len() + 1 + usize::from(self.container().is_some())) as i32;
        words == self.arity || (self.arity < 0 && words >= -self.arity)
    }

    /// The keys in `request`. Where it is too malformed to tell, it will be refused anyway.
    pub fn keys_in<'a>(&self, request: Args<'a>) -> impl Iterator<Item = &'a [u8]> {
        let len = request.len();
        let (first, count) = match self.keys {
            Keys::None | Keys::Channel | Keys::Everything => (0, 0),
            Keys::Span(first, last) => {
                (first as usize, (last.rem_euclid(len as i32) + 1 - first) as usize)
            }
            Keys::Moved => (1, 2),
            Keys::Counted(at) => {
                let count =
                    request.get(at).and_then(integer).and_then(|count| count.try_into().ok());
                (at + 1, count.unwrap_or(0))
            }
            Keys::Streams => {
                let (mut at, word) = (1, |at| request.get(at).unwrap_or(b"streams"));
                while !is(word(at), "streams") {
                    at += if is(word(at), "group") { 3 } else { 1 };
                }
                (at + 1, len.saturating_sub(at + 1) / 2)
            }
        };
        request.skip(first).take(count)
    }

    /// `state` checks each operation. This is asked sooner, so that a transaction with a command
    /// that would be refused is not run at all.
    pub fn check_rights(&self, rights: &Rights, request: Args) -> Result<()> {
        let (Some(right), Rights::Granted(_)) = (self.right, rights) else { return Ok(()) };
        match self.keys {
            Keys::Everything => rights.check_everywhere(right),
            Keys::Channel => rights.check(right, request.get(1).unwrap_or_default()),
            _ => self.keys_in(request).enumerate().try_for_each(|(at, key)| {
                rights.check(if self.keys == Keys::Moved && at == 1 { Produce } else { right }, key)
            }),
        }
    }
}
