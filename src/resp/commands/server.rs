//! What the server says of itself.

use std::time::{SystemTime, UNIX_EPOCH};

use super::prelude::*;
use crate::resp::{
    REDIS_VERSION,
    table::{self, BLOCKS, COMMANDS, Command, Keys, OPEN},
};

pub fn time(_: &mut Session, call: &mut Call) -> Outcome {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    call.out.bulks([now.as_secs().to_string(), now.subsec_micros().to_string()]);
    Ok(())
}

pub fn info(session: &mut Session, visit: &mut Visit, call: &mut Call) -> Outcome {
    let (front, keys) = (&session.front, visit.key_count());
    let clients = front.clients.all();
    let server = format!(
        "redis_version:{REDIS_VERSION} stowq_version:{} redis_mode:standalone process_id:{} tcp_port:{} \
         uptime_in_seconds:{}",
        env!("CARGO_PKG_VERSION"),
        std::process::id(),
        front.address.port(),
        front.started.elapsed().as_secs(),
    );
    let clients = format!(
        "connected_clients:{} blocked_clients:{} pubsub_clients:{}",
        clients.len(),
        clients.iter().filter(|client| client.is_blocked()).count(),
        clients.iter().filter(|client| client.is_subscribed()).count(),
    );
    let keyspace = format!("db0:keys={keys},expires=0,avg_ttl=0");
    let sections = [
        ("Server", &*server),
        ("Clients", &clients),
        ("Memory", "maxmemory:0 maxmemory_policy:noeviction"),
        ("Persistence", "loading:0 aof_enabled:1"),
        ("Replication", "role:master connected_slaves:0"),
        ("Cluster", "cluster_enabled:0"),
        ("Keyspace", if keys > 0 { &keyspace } else { "" }),
    ];
    let is_asked = |name: &str| {
        let names = [name, "all", "default", "everything"];
        call.args.is_done() || call.args.clone().any(|word| names.iter().any(|name| is(word, name)))
    };
    let sections = sections.iter().filter(|(name, _)| is_asked(name)).map(|(name, lines)| {
        lines.split_whitespace().fold(format!("# {name}\r\n"), |text, line| text + line + "\r\n")
    });
    call.out.verbatim(&sections.collect::<Vec<_>>().join("\r\n"));
    call.out.check_size(visit)
}

/// The settings of a Redis that would behave as stowq does.
pub fn config(session: &mut Session, call: &mut Call) -> Outcome {
    let max_bulk = session.front.broker.limits.message_bytes.to_string();
    let mut settings = vec![
        ("appendfsync", "always"),
        ("appendonly", "yes"),
        ("cluster-enabled", "no"),
        ("databases", "1"),
        ("maxmemory", "0"),
        ("maxmemory-policy", "noeviction"),
        ("notify-keyspace-events", ""),
        ("proto-max-bulk-len", &max_bulk),
        ("save", ""),
        ("timeout", "0"),
    ];
    let patterns: Vec<_> =
        call.args.map(|word| Ok(glob(word)?.0.to_ascii_lowercase())).collect::<Outcome<_>>()?;
    settings
        .retain(|(name, _)| patterns.iter().any(|pattern| Glob(pattern).matches(name.as_bytes())));
    call.out.map(settings.len());
    settings.into_iter().for_each(|(name, value)| call.out.field(name).bulk(value));
    Ok(())
}

pub fn help(_: &mut Session, call: &mut Call) -> Outcome {
    let container =
        call.command.container().and_then(|name| table::named(&[name.as_bytes()])).ok_or(SYNTAX)?;
    call.out.array(1 + container.subcommands().count());
    call.out.status(&format!(
        "{} <subcommand> [<arg> ...]. Subcommands are:",
        container.name.to_uppercase()
    ));
    for subcommand in container.subcommands() {
        call.out.status(&subcommand.name[container.name.len() + 1..].to_uppercase());
    }
    Ok(())
}

fn top_level() -> impl Iterator<Item = &'static Command> {
    COMMANDS.iter().filter(|command| command.container().is_none())
}

/// Its one ACL category is the right that it needs.
fn write_command(out: &mut Out, command: &Command) {
    let has_movable_keys = matches!(command.keys, Keys::Counted(_) | Keys::Streams);
    let (first, last) = match command.keys {
        Keys::Span(first, last) => (first, last),
        Keys::Moved => (1, 2),
        _ => (0, 0),
    };
    let has_keys = first > 0 || has_movable_keys;
    let flags = [
        ("write", has_keys && command.right != Some(Right::Read)),
        ("readonly", has_keys && command.right == Some(Right::Read)),
        ("blocking", command.has(BLOCKS)),
        ("no_auth", command.has(OPEN)),
        ("movablekeys", has_movable_keys),
    ];
    out.array(10);
    out.bulk(command.name);
    out.int(command.arity);
    out.set(flags.iter().filter(|(_, is_set)| *is_set).count());
    flags.iter().filter(|(_, is_set)| *is_set).for_each(|(flag, _)| out.status(flag));
    [first, last, first.min(1)].into_iter().for_each(|number| out.int(number));
    out.set(command.right.iter().count());
    command.right.iter().for_each(|right| out.status(&format!("@{}", right.as_str())));
    // Tips, and key specifications.
    out.set(0);
    out.set(0);
    out.array(command.subcommands().count());
    command.subcommands().for_each(|subcommand| write_command(out, subcommand));
}

pub fn describe(_: &mut Session, call: &mut Call) -> Outcome {
    if call.args.len() > COMMANDS.len() * 8 {
        return refuse("LIMIT_EXCEEDED that is too many names; send COMMAND alone to get them all");
    }
    let commands: Vec<_> = match call.args.is_done() {
        true => top_level().map(Some).collect(),
        false => call.args.map(|name| table::named(&[name])).collect(),
    };
    call.out.array(commands.len());
    commands.into_iter().for_each(|command| call.out.maybe(command, write_command));
    Ok(())
}

pub fn count(_: &mut Session, call: &mut Call) -> Outcome {
    call.out.int(top_level().count());
    Ok(())
}

pub fn list(_: &mut Session, call: &mut Call) -> Outcome {
    call.out.bulks(COMMANDS.iter().map(|command| command.name));
    Ok(())
}

pub fn keys(_: &mut Session, call: &mut Call) -> Outcome {
    let (command, args) = table::find(call.args).or(refuse("ERR Invalid command specified"))?;
    if !command.fits(args) {
        return refuse("ERR Invalid number of arguments specified for command");
    }
    match command.keys_in(call.args).collect::<Vec<_>>() {
        keys if keys.is_empty() => return refuse("ERR The command has no key arguments"),
        keys => call.out.bulks(keys),
    }
    Ok(())
}
