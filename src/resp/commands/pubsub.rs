//! Channels.

use super::prelude::*;
use crate::{
    broker::pubsub::{Copy, Publication, Scope},
    model::Content,
};

/// Pipelined messages to one channel go out as one publication, up to this size.
const RUN_BYTES: usize = 64 << 10;

/// In a visit, the message goes out once what came before it is durable, and otherwise at once.
pub fn publish(
    session: &mut Session,
    visit: Option<&mut Visit>,
    call: &mut Call,
    sharded: bool,
) -> Outcome {
    let ([channel, first], broker) = (call.args.words()?, &session.front.broker);
    let mut room = RUN_BYTES.min(broker.limits.message_bytes).checked_sub(first.len());
    let repeats = call.repeats().map_while(|mut args| {
        let [to, message] = args.words().ok().filter(|_| args.is_done())?;
        room = room?.checked_sub(message.len());
        (to == channel && room.is_some()).then_some(message)
    });
    let messages: Vec<_> = [first].into_iter().chain(repeats).collect();
    let publication = Publication::new(channel, sharded, &messages);
    let copies = match visit {
        Some(visit) => visit.publish(publication),
        None => broker.pubsub.publish(&session.rights(), &publication, broker.now_ms()),
    }?;
    messages.iter().for_each(|_| call.out.int(copies / messages.len() as u64));
    call.joined = messages.len() - 1;
    Ok(())
}

/// Writes what a subscriber has been sent. The messages of a publication share their beginning.
pub fn write_copies(out: &mut Out, copies: &[Copy]) {
    for Copy { publication, pattern } in copies {
        let start = out.text.len();
        out.push(3 + usize::from(pattern.is_some()));
        match pattern {
            Some(pattern) => out.field("pmessage").bulk(pattern),
            None => out.bulk(if publication.sharded { "smessage" } else { "message" }),
        }
        out.bulk(&publication.channel);
        let beginning = start..out.text.len();
        for (at, message) in publication.messages.iter().enumerate() {
            if at > 0 {
                out.text.extend_from_within(beginning.clone());
            }
            out.bulk(message.body());
        }
    }
}

fn confirm(
    call: &mut Call,
    scope: Scope,
    name: Option<&[u8]>,
    [channels, patterns, shards]: [usize; 3],
) {
    call.out.push(3);
    call.out.field(call.command.name).maybe(name, Out::bulk);
    call.out.int(if scope == Scope::Shard { shards } else { channels + patterns });
}

pub fn subscribe(session: &mut Session, call: &mut Call, scope: Scope) -> Outcome {
    let (rights, pubsub) = (session.rights(), &session.front.broker.pubsub);
    let id = session.subscriber.get_or_insert_with(|| pubsub.subscriber(rights.clone())).id;
    let mut known: foldhash::HashSet<_> =
        call.args.filter(|name| pubsub.has(id, scope, name)).collect();
    let added: Vec<_> = call.args.map(|name| (scope, name)).collect();
    let mut counts = session.client.subscriptions();
    let updated = pubsub.update(&rights, id, &added, &[]);
    session.note_subscriptions(*updated.as_ref().unwrap_or(&counts));
    updated?;
    for name in call.args {
        counts[scope as usize] += usize::from(known.insert(name));
        confirm(call, scope, Some(name), counts);
    }
    Ok(())
}

/// No message follows the confirmation: those already on their way are written before it.
pub fn unsubscribe(session: &mut Session, call: &mut Call, scope: Scope) -> Outcome {
    let (front, rights) = (session.front.clone(), session.rights());
    let (pubsub, id) =
        (&front.broker.pubsub, session.subscriber.as_ref().map(|subscriber| subscriber.id));
    let names = match call.args.is_done() {
        true => id.map(|id| pubsub.names(id, scope)).unwrap_or_default(),
        false => call.args.map(Name::new).collect(),
    };
    let mut counts = session.client.subscriptions();
    if names.is_empty() {
        confirm(call, scope, None, counts);
    }
    for name in names {
        if let Some(id) = id {
            counts = pubsub.update(&rights, id, &[], &[(scope, &name)])?;
            session.take_messages(call.out, usize::MAX);
        }
        confirm(call, scope, Some(&name), counts);
    }
    session.note_subscriptions(counts);
    Ok(())
}

pub fn channels(session: &mut Session, call: &mut Call, scope: Scope) -> Outcome {
    let pattern = glob(call.args.next().unwrap_or(b"*"))?;
    call.args.finish().map_err(|_| call.misused())?;
    let channels =
        session.front.broker.pubsub.channels(&session.rights(), scope, pattern, None, usize::MAX);
    call.out.bulks(channels.into_iter().map(|(name, _)| name));
    Ok(())
}

pub fn subscribers(session: &mut Session, call: &mut Call, scope: Scope) -> Outcome {
    call.out.array(2 * call.args.len());
    for channel in call.args {
        call.out.bulk(channel);
        call.out.int(session.front.broker.pubsub.subscribers(&session.rights(), scope, channel)?);
    }
    Ok(())
}

pub fn patterns(session: &mut Session, call: &mut Call) -> Outcome {
    call.out.int(session.front.broker.pubsub.patterns());
    Ok(())
}
