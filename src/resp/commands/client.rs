//! The connection itself.

use std::sync::Arc;

use super::prelude::*;
use crate::{
    model::Limits,
    resp::{REDIS_VERSION, clients::Client},
};

/// The token is the password. There are no user names, so any will do.
fn log_in(session: &mut Session, token: &[u8]) -> Outcome {
    let grant = session.client.peer.authenticate(Some(token));
    let grant =
        grant.or(refuse("WRONGPASS invalid username-password pair or user is disabled."))?;
    if session.subscriber.is_some()
        && session.grant.as_ref().is_some_and(|old| !Arc::ptr_eq(old, &grant))
    {
        return refuse("ERR a subscribed connection cannot change its token; unsubscribe first");
    }
    session.grant = Some(grant);
    Ok(())
}

pub fn auth(session: &mut Session, call: &mut Call) -> Outcome {
    match call.args.len() {
        1 if !session.needs_token() => {
            return refuse(
                "ERR AUTH <password> called without any password configured for the default user. \
                 Are you sure your configuration is correct?",
            );
        }
        1 | 2 => log_in(session, call.args.last().ok_or(SYNTAX)?)?,
        _ => return Err(SYNTAX),
    }
    call.out.ok();
    Ok(())
}

pub fn hello(session: &mut Session, Call { args, out, .. }: &mut Call) -> Outcome {
    let version = (!args.is_done())
        .then(|| args.int_from(i64::MIN, "ERR Protocol version is not an integer or out of range"));
    let resp3 = match version.transpose()? {
        None => session.resp3,
        Some(version @ (2 | 3)) => version == 3,
        Some(_) => return refuse("NOPROTO unsupported protocol version"),
    };
    let (mut token, mut name) = (None, None);
    while let Some(word) = args.get(0) {
        if args.option("auth", 2) {
            token = args.nth(1);
        } else if args.option("setname", 1) {
            name = Some(label("Client names", args.word()?)?);
        } else {
            return refuse(format!("ERR Syntax error in HELLO option '{}'", shown(word)));
        }
    }
    token.map_or(Ok(()), |token| log_in(session, token))?;
    if session.grant.is_none() {
        return refuse(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO \
             <proto> AUTH <user> <pass> option can be used to authenticate the client and select the \
             RESP protocol version at the same time",
        );
    }
    if let Some(name) = name {
        session.client.details.lock().name = name;
    }
    (session.resp3, out.resp3) = (resp3, resp3);
    out.map(7);
    out.field("server").bulk("redis");
    out.field("version").bulk(REDIS_VERSION);
    out.field("proto").int(2 + u8::from(resp3));
    out.field("id").int(session.client.id);
    out.field("mode").bulk("standalone");
    out.field("role").bulk("master");
    out.field("modules").array(0);
    Ok(())
}

pub fn quit(session: &mut Session, call: &mut Call) -> Outcome {
    session.is_over = true;
    call.out.ok();
    Ok(())
}

pub fn reset(session: &mut Session, visit: &mut Visit, call: &mut Call) -> Outcome {
    visit.unwatch(&mut session.watched);
    (session.queue, session.resp3, call.out.resp3) = (None, false, false);
    session.note_subscriptions([0; 3]);
    session.client.details.lock().name.clear();
    session.log_out();
    call.out.status("RESET");
    Ok(())
}

pub fn ping(session: &mut Session, call: &mut Call) -> Outcome {
    match call.args.next() {
        _ if !call.args.is_done() => return Err(Refusal::arity("ping")),
        text if session.subscriber.is_some() && !session.resp3 => {
            call.out.bulks([b"pong", text.unwrap_or_default()])
        }
        Some(text) => call.out.bulk(text),
        None => call.out.status("PONG"),
    }
    Ok(())
}

pub fn echo(_: &mut Session, call: &mut Call) -> Outcome {
    call.out.bulk(call.args.word()?);
    Ok(())
}

pub fn select(_: &mut Session, call: &mut Call) -> Outcome {
    if call.args.int()? != 0 {
        return refuse("ERR DB index is out of range: stowq does not offer any database but 0");
    }
    call.out.ok();
    Ok(())
}

pub fn id(session: &mut Session, call: &mut Call) -> Outcome {
    call.out.int(session.client.id);
    Ok(())
}

/// A word that can stand in a line of `CLIENT LIST`.
fn label(what: &str, word: &[u8]) -> Outcome<String> {
    Limits::check_name("name", word)?;
    match word.iter().all(u8::is_ascii_graphic) {
        true => Ok(String::from_utf8_lossy(word).into()),
        false => {
            refuse(format!("ERR {what} cannot contain spaces, newlines or special characters."))
        }
    }
}

pub fn name(session: &mut Session, call: &mut Call) -> Outcome {
    call.out.maybe(
        Some(&session.client.details.lock().name).filter(|name| !name.is_empty()),
        Out::bulk,
    );
    Ok(())
}

pub fn set_name(session: &mut Session, call: &mut Call) -> Outcome {
    session.client.details.lock().name = label("Client names", call.args.word()?)?;
    call.out.ok();
    Ok(())
}

pub fn set_info(session: &mut Session, call: &mut Call) -> Outcome {
    let ([what, value], mut details) = (call.args.words()?, session.client.details.lock());
    let field = match what {
        _ if is(what, "lib-name") => &mut details.library,
        _ if is(what, "lib-ver") => &mut details.library_version,
        _ => return refuse(format!("ERR Unrecognized option '{}'", shown(what))),
    };
    *field = label(&shown(what), value)?;
    call.out.ok();
    Ok(())
}

fn describe(session: &Session, client: &Client) -> String {
    let flags = match (client.is_blocked(), client.is_subscribed()) {
        (false, false) => "N",
        (true, false) => "b",
        (false, true) => "P",
        (true, true) => "Pb",
    };
    let details = client.details.lock();
    let [channels, patterns, shards] = details.subscriptions;
    format!(
        "id={} addr={} laddr={} name={} age={} flags={flags} db=0 sub={channels} psub={patterns} \
         ssub={shards} user=default lib-name={} lib-ver={}\n",
        client.id,
        client.address,
        session.front.address,
        details.name,
        client.opened.elapsed().as_secs(),
        details.library,
        details.library_version,
    )
}

pub fn info(session: &mut Session, call: &mut Call) -> Outcome {
    call.out.verbatim(&describe(session, &session.client));
    Ok(())
}

/// Keeps the `clients` that are of the type named next.
fn keep_type(clients: &mut Vec<Arc<Client>>, args: &mut Args) -> Outcome {
    let types = [
        ("normal", Some(false)),
        ("pubsub", Some(true)),
        ("master", None),
        ("replica", None),
        ("slave", None),
    ];
    let Some(subscribed) = args.choice(&types) else {
        return refuse(format!("ERR Unknown client type '{}'", shown(args.word()?)));
    };
    clients.retain(|client| Some(client.is_subscribed()) == subscribed);
    Ok(())
}

pub fn list(session: &mut Session, Call { args, out, .. }: &mut Call) -> Outcome {
    let mut clients = session.front.clients.all();
    if args.option("type", 1) {
        keep_type(&mut clients, args)?;
    } else if args.option("id", 1) {
        let ids: foldhash::HashSet<_> =
            args.map(int).collect::<Outcome<_>>().or(refuse("ERR Invalid client ID"))?;
        clients.retain(|client| ids.contains(&(client.id as i64)));
    }
    args.finish()?;
    out.verbatim(&clients.iter().map(|client| describe(session, client)).collect::<String>());
    Ok(())
}

pub fn kill(session: &mut Session, Call { args, out, .. }: &mut Call) -> Outcome {
    let (mut clients, is_old_form) = (session.front.clients.all(), args.len() == 1);
    let mut spares_self = !is_old_form;
    while !args.is_done() {
        if is_old_form || args.option("addr", 1) {
            let address = args.word()?;
            clients.retain(|client| is(address, &client.address.to_string()));
        } else if args.option("id", 1) {
            let id = args.int_from(1, "ERR client-id should be greater than 0")?;
            clients.retain(|client| client.id == id as u64);
        } else if args.option("type", 1) {
            keep_type(&mut clients, args)?;
        } else if args.option("skipme", 1) {
            spares_self = args.choice(&[("yes", true), ("no", false)]).ok_or(SYNTAX)?;
        } else {
            return Err(SYNTAX);
        }
    }
    clients.retain(|client| !spares_self || client.id != session.client.id);
    for client in &clients {
        match client.id == session.client.id {
            true => session.is_over = true,
            false => client.peer.cut("for CLIENT KILL"),
        }
    }
    match clients.len() {
        0 if is_old_form => return refuse("ERR No such client"),
        _ if is_old_form => out.ok(),
        killed => out.int(killed),
    }
    Ok(())
}
