//! The `stowq` command. Each file is one family of commands.

mod args;
mod backup;
#[doc(hidden)]
pub mod bench;
mod check;
mod client;
mod consume;
mod dead;
mod delay;
mod delivery;
mod feed;
mod group;
mod import;
mod input;
mod key;
mod list;
mod output;
mod policy;
mod pubsub;
mod serve;
mod status;
mod stream;
mod transact;
mod work;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::{client::Client, output::Output};

/// A durable message broker: lists, delayed sets, streams and pub/sub.
#[derive(Parser)]
#[command(name = "stowq", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: client::Options,
    #[command(flatten)]
    output: output::Options,
}

/// Commands listed here start whatever runtime they need.
#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(Box<serve::Args>),
    #[command(flatten)]
    Remote(Box<Remote>),
    /// Verify a data directory offline, show its log, or salvage it
    Check(check::Args),
    /// Measure a broker under load
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// The commands that are given one connection to a broker.
#[derive(Subcommand)]
enum Remote {
    /// Push to, pop from and read lists
    #[command(subcommand)]
    List(list::Command),
    /// Schedule messages for later
    #[command(subcommand)]
    Delay(delay::Command),
    /// Append to, read and trim streams
    #[command(subcommand)]
    Stream(stream::Command),
    /// Manage a stream's consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// Read, redrive and purge dead letters
    #[command(subcommand)]
    Dead(dead::Command),
    /// List, describe and delete keys
    #[command(subcommand)]
    Key(key::Command),
    #[command(flatten)]
    PubSub(pubsub::Command),
    /// Print a source's messages, and ack each once it is written out
    Consume(consume::Args),
    /// Run a command for each message: exit 0 acks it, anything else nacks it
    Work(work::Args),
    #[command(flatten)]
    Delivery(delivery::Command),
    /// Change how a source delivers and retries
    Policy(policy::Args),
    /// Run the operations on stdin, one JSON object a line, all or none
    Transact(transact::Args),
    /// Copy lists, sorted sets and streams from a running Redis
    Import(import::Args),
    /// Show the broker at a glance
    Status,
    /// Copy a running broker's data into a new data directory
    Backup(backup::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::from(output::Closed::EXIT_CODE),
        Err(error) => {
            output::note(format_args!("error: {}", client::explain(&error)));
            ExitCode::FAILURE
        }
    }
}

impl Cli {
    fn run(self) -> Result<()> {
        let json = self.output.json;
        let mut out = Output::new(self.output);
        match self.command {
            Command::Serve(args) => args.run(json),
            Command::Remote(command) => {
                // The connection has a thread of its own, so it stays alive while this one is
                // blocked on stdin or stdout.
                let mut runtime = tokio::runtime::Builder::new_multi_thread();
                let runtime = runtime.worker_threads(1).enable_all().build()?;
                runtime.block_on(async { command.run(&self.client.connect().await?, out).await })
            }
            Command::Check(args) => args.run(out),
            Command::Bench(args) => args.run(self.client, out),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "stowq", &mut script);
                out.line(String::from_utf8(script)?)
            }
        }
    }
}

impl Remote {
    async fn run(self, client: &Client, mut out: Output) -> Result<()> {
        let out = &mut out;
        match self {
            Self::List(command) => command.run(client, out).await,
            Self::Delay(command) => command.run(client, out).await,
            Self::Stream(command) => command.run(client, out).await,
            Self::Group(command) => command.run(client).await,
            Self::Dead(command) => command.run(client, out).await,
            Self::Key(command) => command.run(client, out).await,
            Self::PubSub(command) => command.run(client, out).await,
            Self::Consume(args) => args.run(client, out).await,
            Self::Work(args) => args.run(client).await,
            Self::Delivery(command) => command.run(client, out).await,
            Self::Policy(args) => args.run(client, out).await,
            Self::Transact(args) => args.run(client, out).await,
            Self::Import(args) => args.run(client, out).await,
            Self::Status => status::run(client, out).await,
            Self::Backup(args) => args.run(client).await,
        }
    }
}

#[test]
fn the_arguments_are_consistent() {
    Cli::command().debug_assert();
}
