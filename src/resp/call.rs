//! One command being run: its arguments, its reply, and its ways to wait and to join others.

use std::time::Duration;

use bytesize::ByteSize;

use super::{
    args::{Outcome, Refusal, refuse, shown},
    reply::Out,
    request::{Args, Requests},
    session::BATCH_BYTES,
    table::Command,
};
use crate::{
    model::{Budget, Right},
    state::{Kind, Txn},
};

/// The most requests that are run as one.
const MAX_RUN: usize = 256;

pub struct Call<'a> {
    pub command: &'static Command,
    pub request: Args<'a>,
    /// What follows the command's name.
    pub args: Args<'a>,
    pub out: &'a mut Out,
    /// The batch that it came in and its place there, unless it is part of a transaction.
    pub pipeline: Option<(&'a Requests, usize)>,
    /// How many of the requests that follow it has answered too.
    pub joined: usize,
    pub blocked: Option<Blocked>,
}

/// Writes a reply and returns true, or finds nothing and writes nothing.
pub type Attempt = dyn FnMut(&mut Txn, &mut Out) -> Outcome<bool> + Send;

/// A command that is to be tried again until it has something, or its time is up.
pub struct Blocked {
    pub attempt: Box<Attempt>,
    pub timeout: Duration,
}

impl<'a> Call<'a> {
    /// The right that the command needs on its key.
    pub fn right(&self) -> Right {
        self.command.right.expect("a command with a key needs a right")
    }

    /// For the commands that Redis answers differently, or sooner, when their key is missing.
    pub fn exists(&self, txn: &Txn, key: &[u8], kind: Kind) -> Outcome<bool> {
        Ok(txn.exists_as(key, kind, self.right())?)
    }

    /// The refusal of a subcommand's options.
    pub fn misused(&self) -> Refusal {
        format!(
            "ERR unknown subcommand or wrong number of arguments for '{}'. Try {} HELP.",
            shown(self.request.get(1).unwrap_or_default()),
            self.command.container().unwrap_or_default().to_uppercase()
        )
        .into()
    }

    /// The arguments of the requests right after this one that are the same command.
    pub fn repeats(&self) -> impl Iterator<Item = Args<'a>> + use<'a> {
        let name = self.command.name;
        let following = self.pipeline.into_iter().flat_map(|(requests, at)| requests.from(at + 1));
        following.take(MAX_RUN).map_while(move |mut args| args.flag(name).then_some(args))
    }

    /// What follows the key in those of the `repeats` that go on naming `key`.
    pub fn repeats_on(&self, key: &'a [u8]) -> impl Iterator<Item = Args<'a>> + use<'a> {
        self.repeats().map_while(move |mut args| (args.next() == Some(key)).then_some(args))
    }

    /// Room for this pop of one message from `key`, and for the same pops right after it.
    pub fn run_of_pops(&self, key: &'a [u8]) -> Budget {
        let count = 1 + self.repeats_on(key).take_while(Args::is_done).count();
        Budget::count(count).at_most(count, BATCH_BYTES as u64)
    }

    /// Answers as many of a `run` of pops as got a message, or all if none did.
    pub fn answer_pops<T>(&mut self, run: Budget, popped: &[T], write: impl Fn(&mut Out, &[T])) {
        let answered = if popped.is_empty() { run.messages } else { popped.len() };
        (0..answered).for_each(|at| write(self.out, popped.get(at..=at).unwrap_or_default()));
        self.joined = answered - 1;
    }

    /// Tries `attempt`, and if it finds nothing, waits up to `timeout` where waiting is possible.
    pub fn attempt(
        &mut self,
        txn: &mut Txn,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Txn, &mut Out) -> Outcome<bool> + Send + 'static,
    ) -> Outcome {
        if !attempt(txn, self.out)? {
            match timeout.filter(|_| self.pipeline.is_some()) {
                Some(timeout) => {
                    self.blocked = Some(Blocked { attempt: Box::new(attempt), timeout })
                }
                None => self.out.null_array(),
            }
        }
        Ok(())
    }
}

/// A reply may be as large as a request. It is the replies of a transaction that can add up.
impl Out {
    pub fn check_size(&self, txn: &Txn) -> Outcome {
        if self.size() - self.earlier_bytes <= txn.limits().request_bytes {
            Ok(())
        } else {
            too_large(txn)
        }
    }

    /// Room for up to `count` messages, shared equally between so many `sources`.
    pub fn budget(&self, txn: &Txn, count: usize, sources: usize) -> Outcome<Budget> {
        self.check_size(txn)?;
        Ok(Budget::count(count).at_most(count, (txn.limits().request_bytes / sources) as u64))
    }
}

pub fn too_large<T>(txn: &Txn) -> Outcome<T> {
    refuse(format!(
        "LIMIT_EXCEEDED the reply would take more than {}; ask for less at once or raise --max-request",
        ByteSize(txn.limits().request_bytes as u64)
    ))
}
