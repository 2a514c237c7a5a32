//! Calls as values, so that the same one can go to the engine, its twin and the model.

use std::{fmt, sync::Arc};

use crate::{
    model::{Budget, Content, End, Glob, Location, Message, Name, Policy, Position},
    model::{Reason, Result, Retention, Source},
    state::{
        After, Delayed, Delivery, Due, Entry, Idempotent, Kind, MessageState, Nack, NewId, Number,
        Receipt, Receiver, Schedule, Selection, Txn, Window,
    },
    storage::Payload,
};

/// A message that prints as its size and checksum.
#[derive(Clone)]
pub struct Body(pub Message);

impl Body {
    pub fn of(content: impl Content) -> Self {
        Self(Message::all(&[content]).remove(0))
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes {:08x}>", self.0.size(), crc32fast::hash(self.0.payload()))
    }
}

impl Content for Body {
    fn body(&self) -> &[u8] {
        self.0.body()
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.fields()
    }
}

#[derive(Clone, Debug)]
pub enum Op {
    Push(Name, Option<End>, Vec<Body>),
    Pop(Vec<Name>, Option<End>, usize),
    Schedule {
        key: Name,
        items: Vec<(Option<String>, Due, Option<Body>)>,
        keep: bool,
    },
    Cancel(Name, Vec<String>),
    PopDue(Name, usize),
    Append(Name, NewId, Vec<Body>),
    DeleteEntries(Name, Vec<Position>),
    Trim(Name, Retention, Position),
    SetRetention(Name, Option<Retention>),
    CreateGroup(Name, Name, After),
    Seek(Name, Name, After),
    DeleteGroup(Name, Name),
    DeleteKey(Name),
    Receive(Receiver, usize),
    Claim {
        receiver: Receiver,
        ids: Vec<String>,
        min_idle_ms: u64,
        max: usize,
    },
    Ack(Vec<Receipt>),
    Nack(Vec<Receipt>, Nack),
    Extend(Vec<Receipt>, Option<u64>),
    DeleteConsumer(Source, Name),
    SetPolicy(Source, Option<Policy>),
    /// With no ids, of all.
    Redrive(Source, Vec<String>),
    Purge(Source, Vec<String>),
    BuryPopped(Name, Option<Name>, Body),
    OpenSession(Receiver, usize),
    CloseSession(Number),
    Atomically(Vec<Op>),
    Once {
        token: u8,
        request: u8,
        op: Box<Op>,
    },
    Timers,
    /// Every call that reads, on every key.
    Look,
    Unmodelled(Unmodelled),
}

type Run = dyn Fn(&mut Txn, &mut Answer) -> Result<()>;

#[derive(Clone)]
pub struct Unmodelled {
    pub label: String,
    pub run: Arc<Run>,
}

impl fmt::Debug for Unmodelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}

/// A reply, a line for each thing in it.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub lines: Vec<String>,
    /// The payloads that belong at the ends of lines, until they have been read.
    unread: Vec<(usize, Location)>,
    pub receipts: Vec<Receipt>,
}

pub type Outcome = Result<Answer, Reason>;

impl Answer {
    pub fn say(&mut self, line: impl fmt::Debug) {
        self.show(format!("{line:?}"), None);
    }

    pub fn show(&mut self, line: String, payload: impl Into<Option<Location>>) {
        self.unread.extend(payload.into().map(|payload| (self.lines.len(), payload)));
        self.lines.push(line);
    }

    fn delayed(&mut self, items: Vec<Delayed>) {
        for item in items {
            self.show(format!("{} {}", item.id(), item.score), item.payload);
        }
    }

    fn entries(&mut self, entries: Vec<Entry>) {
        entries.iter().for_each(|entry| self.show(entry.position.to_text(), entry.payload));
    }

    fn deliveries(&mut self, deliveries: Vec<Delivery>) {
        for Delivery { receipt, id, attempt, payload } in deliveries {
            self.show(format!("{} #{attempt}", id.to_text()), payload);
            self.receipts.push(receipt);
        }
    }

    pub fn read(&mut self, read: impl FnOnce(&[Location]) -> Result<Vec<Payload>>) -> Result<()> {
        let (lines, locations): (Vec<_>, Vec<_>) = self.unread.drain(..).unzip();
        for (line, payload) in lines.into_iter().zip(read(&locations)?) {
            self.lines[line] += &format!(" {:?}", payload.sound().map(Body));
        }
        Ok(())
    }
}

fn selection(ids: &[String]) -> Selection<'_> {
    if ids.is_empty() { Selection::Span(Position::ALL) } else { Selection::Ids(ids) }
}

impl Op {
    pub fn run(&self, txn: &mut Txn) -> Outcome {
        let mut answer = Answer::default();
        self.run_into(txn, &mut answer).map(|()| answer).map_err(|error| error.reason)
    }

    fn run_into(&self, txn: &mut Txn, out: &mut Answer) -> Result<()> {
        match self {
            Self::Push(key, end, bodies) => out.say(txn.push(key, *end, bodies)?),
            Self::Pop(keys, end, max) => {
                let (which, popped) = txn.pop(keys, *end, Budget::count(*max))?.unwrap_or_default();
                popped.into_iter().for_each(|at| out.show(keys[which].to_text(), at));
            }
            Self::Schedule { key, items, keep } => {
                let items = items.iter().map(|(id, due, body)| Schedule {
                    id: id.as_deref(),
                    due: *due,
                    message: body.as_ref(),
                });
                out.lines.extend(txn.schedule(key, &items.collect::<Vec<_>>(), *keep)?);
            }
            Self::Cancel(key, ids) => out.say(txn.cancel(key, ids)?),
            Self::PopDue(key, max) => out.delayed(txn.pop_due(key, Budget::count(*max))?),
            Self::Append(key, id, bodies) => out.say(txn.append(key, *id, bodies)?),
            Self::DeleteEntries(key, ids) => out.say(txn.delete_entries(key, ids)?),
            Self::Trim(key, keep, min_id) => out.say(txn.trim(key, *keep, *min_id)?),
            Self::SetRetention(key, retention) => out.say(txn.set_retention(key, *retention)?),
            Self::CreateGroup(key, group, after) => txn.create_group(key, group, *after, None)?,
            Self::Seek(key, group, after) => txn.seek(key, group, *after, None)?,
            Self::DeleteGroup(key, group) => out.say(txn.delete_group(key, group)?),
            Self::DeleteKey(key) => out.say(txn.delete_key(key)?),
            Self::Receive(receiver, max) => {
                out.deliveries(txn.receive(receiver, Budget::count(*max))?.deliveries);
            }
            Self::Claim { receiver, ids, min_idle_ms, max } => {
                out.deliveries(txn.claim_pending(
                    receiver,
                    ids,
                    *min_idle_ms,
                    Budget::count(*max),
                )?);
            }
            Self::Ack(receipts) => out.say(txn.ack(receipts)?),
            Self::Nack(receipts, nack) => out.say(txn.nack(receipts, *nack, "no")?),
            Self::Extend(receipts, length_ms) => out.say(txn.extend(receipts, *length_ms)?),
            Self::DeleteConsumer(source, name) => out.say(txn.delete_consumer(source, name)?),
            Self::SetPolicy(source, policy) => drop(txn.change_policy(source, |_| Ok(*policy))?),
            Self::Redrive(source, ids) => out.say(txn.redrive(source, selection(ids))?.0),
            Self::Purge(source, ids) => out.say(txn.purge_dead(source, selection(ids))?),
            Self::BuryPopped(key, member, Body(message)) => {
                let checksum = crc32fast::hash(message.payload());
                txn.bury_popped(key, member.clone(), message.payload(), checksum)?;
            }
            Self::OpenSession(receiver, messages) => {
                out.say(
                    txn.open_session(receiver, Window { messages: *messages, bytes: u64::MAX })?,
                );
            }
            Self::CloseSession(session) => txn.close_session(*session),
            Self::Atomically(ops) => {
                let answer = Txn::atomically(txn, |txn| {
                    let mut answer = Answer::default();
                    ops.iter().try_for_each(|op| op.run_into(txn, &mut answer)).map(|()| answer)
                });
                out.lines.extend(answer?.lines);
            }
            Self::Once { token, request, op } => {
                let write = Idempotent::new(None, &[*token], &[*request])?;
                match txn.recall(&write)? {
                    Some(reply) => out.lines.push(reply.to_text()),
                    None => {
                        op.run_into(txn, out)?;
                        txn.remember(&write, out.lines.join(",").as_bytes());
                    }
                }
            }
            Self::Unmodelled(call) => (call.run)(txn, out)?,
            Self::Timers => txn.run_timers()?,
            Self::Look => {
                let (keys, _) = txn.list_keys(Glob(b"*"), None, usize::MAX);
                keys.iter().try_for_each(|key| look_at(txn, &key.name, out))?;
            }
        }
        Ok(())
    }
}

fn look_at(txn: &mut Txn, key: &Name, out: &mut Answer) -> Result<()> {
    let (details, all) = (txn.describe_key(key)?, Budget::count(usize::MAX));
    out.say((key, details.summary.kind, details.summary.length));
    match details.summary.kind {
        Kind::List => {
            let messages = txn.list_range(key, None, 0, all)?;
            messages.into_iter().for_each(|at| out.show(String::new(), at));
        }
        Kind::SortedSet => {
            out.delayed(txn.delayed_range(key, (f64::NEG_INFINITY, f64::INFINITY), None, all)?.0);
        }
        Kind::Stream => {
            out.say(details.stream.map(|(stream, _)| (stream.tally.last_id, stream.retention)));
            out.entries(txn.stream_range(key, Position::ALL, End::Left, all)?.0);
        }
    }
    for details in details.sources {
        let source = Source { key: key.clone(), group: details.group };
        out.say((&source.group, details.progress, details.policy));
        for row in txn.pending(&source, None, Position::ALL, all)?.0 {
            let until_ms = row.until_ms.filter(|_| row.state != MessageState::Ready);
            out.say((row.id.to_text(), row.state, row.consumer, row.attempts, until_ms));
        }
        for letter in txn.list_dead(&source, Position::ALL, all)?.0 {
            let (id, note) = (letter.id.to_text(), letter.note);
            out.show(format!("dead {id} #{} {}", note.attempts, note.damaged), letter.payload);
        }
    }
    Ok(())
}
