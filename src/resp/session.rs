//! What a connection remembers between commands, and running those that it has been sent.

use std::{net::SocketAddr, sync::Arc};

use bytesize::ByteSize;

use super::{
    Front,
    args::{Outcome, Refusal, refuse},
    call::{Blocked, Call},
    clients::Client,
    commands::pubsub,
    reply::Out,
    request::{Args, Requests},
    table::{self, AT_ONCE, Command, OPEN, Run, SUBSCRIBED},
};
use crate::{
    broker::{
        Visit,
        gate::{Grant, Peer, SMALL_BYTES},
        pubsub::Subscriber,
    },
    model::{Reason, Rights},
    state::Watched,
};

/// A batch ends, and others get their turn at the lock, once its replies are this large.
pub const BATCH_BYTES: usize = 1 << 20;

pub struct Session {
    pub front: Arc<Front>,
    pub client: Arc<Client>,
    /// Absent until the client has authenticated.
    pub grant: Option<Arc<Grant>>,
    pub resp3: bool,
    /// Set between `MULTI` and `EXEC`.
    pub queue: Option<Queue>,
    pub watched: Watched,
    /// Set while it has any subscription.
    pub subscriber: Option<Subscriber>,
    /// A command that found nothing. No later one runs until it has its reply.
    pub blocked: Option<Blocked>,
    /// Whether nothing more is to be run.
    pub is_over: bool,
}

#[derive(Default)]
pub struct Queue {
    pub requests: Requests,
    /// Whether a command was refused, so that none will run.
    pub is_spoiled: bool,
}

impl Session {
    pub fn new(front: Arc<Front>, peer: Arc<Peer>, address: SocketAddr) -> Self {
        let client = front.clients.add(address, peer);
        let (grant, resp3, queue, watched, subscriber, blocked, is_over) = Default::default();
        let mut session =
            Self { front, client, grant, resp3, queue, watched, subscriber, blocked, is_over };
        session.log_out();
        session
    }

    pub fn needs_token(&self) -> bool {
        self.client.peer.gate.config.requires_tokens
    }

    /// Leaves it what a client with no token has.
    pub fn log_out(&mut self) {
        self.grant =
            (!self.needs_token()).then(|| self.client.peer.authenticate(None).ok()).flatten();
    }

    pub fn rights(&self) -> Arc<Rights> {
        self.grant
            .as_ref()
            .map_or_else(|| Arc::new(Rights::Granted(Vec::new())), |grant| grant.rights.clone())
    }

    /// A stranger may send no more than it takes to authenticate.
    pub fn max_request_bytes(&self) -> usize {
        let limit = self.front.broker.limits.request_bytes;
        if self.grant.is_some() { limit } else { limit.min(SMALL_BYTES / 2) }
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.requests.size())
    }

    pub fn note_subscriptions(&mut self, counts: [usize; 3]) {
        self.client.details.lock().subscriptions = counts;
        self.subscriber.take_if(|_| counts == [0; 3]);
    }

    /// Writes up to about `max_bytes` of what was published to it, or that it has been cut off.
    pub fn take_messages(&mut self, out: &mut Out, max_bytes: usize) {
        let Some(subscriber) = self.subscriber.as_ref().filter(|_| !self.is_over) else { return };
        match subscriber.mailbox.take(max_bytes, self.front.broker.now_ms()) {
            Ok(copies) => pubsub::write_copies(out, &copies),
            Err(error) => {
                out.error(error.into());
                self.is_over = true;
            }
        }
    }

    /// Runs a batch of `requests`, each as its own transaction, and moves `next` past them.
    /// With no `visit`, none of them may need one.
    pub fn run_batch(
        &mut self,
        mut visit: Option<&mut Visit>,
        requests: &Requests,
        next: &mut usize,
    ) -> Out {
        let mut out = Out::new(self.resp3);
        let end = requests.len();
        out.text.reserve(32 * (end - *next));
        self.take_messages(&mut out, BATCH_BYTES);
        while *next < end && out.size() < BATCH_BYTES && self.blocked.is_none() && !self.is_over {
            out.earlier_bytes = out.size();
            *next += self.run_request(
                visit.as_deref_mut(),
                requests.get(*next),
                Some((requests, *next)),
                &mut out,
            );
            if let Some(visit) = &mut visit {
                visit.commit();
            }
        }
        out
    }

    /// Returns how many requests it answered: this one, and any of the `pipeline` that joined it.
    pub fn run_request(
        &mut self,
        mut visit: Option<&mut Visit>,
        request: Args,
        pipeline: Option<(&Requests, usize)>,
        out: &mut Out,
    ) -> usize {
        let (command, args) = match self.admit(request) {
            Ok(admitted) => admitted,
            Err(refusal) => {
                self.turn_away(visit, request, refusal, out);
                return 1;
            }
        };
        if let Some(queue) = self.queue.as_mut().filter(|_| !command.has(AT_ONCE)) {
            if !queue.is_spoiled {
                queue.requests.push(request);
            }
            out.status("QUEUED");
            return 1;
        }
        let mark = out.mark();
        let mut call = Call { command, request, args, out, pipeline, joined: 0, blocked: None };
        let outcome = match (command.run, visit.as_deref_mut()) {
            (Run::State(run), Some(visit)) => run(visit, &mut call),
            (Run::Both(run), Some(visit)) => run(self, visit, &mut call),
            (Run::Session(run), _) => run(self, &mut call),
            (Run::Publish { sharded }, visit) => pubsub::publish(self, visit, &mut call, sharded),
            _ => unreachable!("{} was not given what it needs", command.name),
        };
        if let Some(visit) = visit.filter(|_| command.has(OPEN)) {
            visit.rights = self.rights();
        }
        let Call { joined, blocked, .. } = call;
        self.blocked = blocked;
        if let Err(refusal) = outcome {
            out.refuse_from(mark, refusal);
        }
        1 + joined
    }

    /// The checks that come before a command is run or queued.
    fn admit<'a>(&self, request: Args<'a>) -> Outcome<(&'static Command, Args<'a>)> {
        let (command, args) = table::find(request)?;
        if !command.fits(args) {
            return Err(Refusal::arity(command.name));
        }
        match &self.grant {
            Some(grant) => command.check_rights(&grant.rights, request)?,
            None if command.has(OPEN) => {}
            None => return refuse("NOAUTH Authentication required."),
        }
        if self.subscriber.is_some() && !self.resp3 && !command.has(SUBSCRIBED) {
            return refuse(format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET \
                 are allowed in this context",
                command.name
            ));
        }
        if self.queue.is_some() && !command.has(AT_ONCE) {
            let limit = self.max_request_bytes();
            if self.queued_bytes() + request.map(<[u8]>::len).sum::<usize>() > limit {
                let limit = ByteSize(limit as u64);
                let what =
                    format!("a transaction may take {limit}; split it or raise --max-request");
                return Err(Reason::LimitExceeded.because(what).into());
            }
        }
        Ok((command, args))
    }

    /// A refused command spoils its transaction, and a refused `EXEC` ends it.
    #[cold]
    fn turn_away(
        &mut self,
        visit: Option<&mut Visit>,
        mut request: Args,
        refusal: Refusal,
        out: &mut Out,
    ) {
        if let Some(visit) = visit.filter(|_| request.flag("exec")) {
            self.queue = None;
            visit.unwatch(&mut self.watched);
            let why = refusal.0.trim_start_matches("ERR ");
            return out.error(format!("EXECABORT Transaction discarded because of: {why}").into());
        }
        if let Some(queue) = &mut self.queue {
            *queue = Queue { is_spoiled: true, ..Queue::default() };
        }
        out.error(refusal);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.front.clients.remove(&self.client);
        if self.watched.len() > 0 {
            self.front.broker.tidy(|visit| _ = visit.unwatch(&mut self.watched));
        }
    }
}
