//! Arguments that several commands share.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use prost_types::{Duration, Timestamp};

use super::{client, output};
use crate::proto;

/// Parses `90s` or `2h 30m`.
pub fn duration(text: &str) -> Result<Duration> {
    Ok(humantime::parse_duration(text)?.try_into()?)
}

/// Parses RFC 3339.
pub fn timestamp(text: &str) -> Result<Timestamp> {
    text.parse().ok().context("give a time such as 2030-01-31T09:00:00Z or …T09:00:00+01:00")
}

/// Parses `4096` or `64MiB`.
pub fn size(text: &str) -> Result<u64, String> {
    text.parse().map(|size: bytesize::ByteSize| size.0)
}

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum End {
    Left,
    Right,
}

impl End {
    /// The value of an `End` field.
    pub fn field(end: Option<Self>) -> i32 {
        let end = match end {
            None => proto::End::Unspecified,
            Some(Self::Left) => proto::End::Left,
            Some(Self::Right) => proto::End::Right,
        };
        end.into()
    }
}

#[derive(clap::Args, Clone)]
pub struct Source {
    /// A list, a delayed set, or a stream (with --group)
    pub key: String,
    /// The stream's group
    #[arg(short, long)]
    pub group: Option<String>,
}

impl Source {
    pub fn field(&self) -> Option<proto::Source> {
        Some(self.with_key(&self.key))
    }

    fn with_key(&self, key: &str) -> proto::Source {
        proto::Source { key: key.to_owned(), group: self.group.clone().unwrap_or_default() }
    }
}

/// Who receives from where.
#[derive(clap::Args)]
pub struct Receiver {
    #[command(flatten)]
    pub source: Source,
    /// A key to take from while those before it have nothing, with the same --group
    #[arg(long, value_name = "KEY")]
    fallback: Vec<String>,
    /// A name that no other consumer has [default: a unique one]
    #[arg(long, value_name = "NAME")]
    pub consumer: Option<String>,
    /// How long a lease lasts [default: the policy's]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub lease: Option<Duration>,
}

impl Receiver {
    pub fn fallbacks(&self) -> Vec<proto::Source> {
        self.fallback.iter().map(|key| self.source.with_key(key)).collect()
    }
}

/// How much of a listing to print.
#[derive(clap::Args)]
pub struct Limit {
    /// Print at most this many [default: all]
    #[arg(short = 'n', long, value_name = "N")]
    pub max: Option<u64>,
}

/// How much to pop.
#[derive(clap::Args)]
pub struct Take {
    /// Take up to this many
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    max: u64,
    /// Take all that is there
    #[arg(long, conflicts_with = "max")]
    all: bool,
    /// Wait this long for the first message
    #[arg(short, long, value_name = "DURATION", value_parser = duration)]
    wait: Option<Duration>,
}

impl Take {
    /// Calls `pop` with a `max` and a `wait` until it has enough or gets nothing.
    pub async fn run(
        mut self,
        mut pop: impl AsyncFnMut(u32, Option<Duration>) -> Result<usize>,
    ) -> Result<()> {
        client::pages((!self.all).then_some(self.max), async |max, ()| {
            let count = pop(max, self.wait.take()).await?;
            Ok((count, (count > 0).then_some(())))
        })
        .await
    }
}

/// The guard on a command that destroys messages.
#[derive(clap::Args)]
pub struct Confirm {
    /// Do not ask first
    #[arg(short, long)]
    force: bool,
}

impl Confirm {
    /// Fails unless the user agrees to `action`.
    pub fn ask(&self, action: impl std::fmt::Display) -> Result<()> {
        if self.force {
            return Ok(());
        }
        ensure!(io::stdin().is_terminal(), "this would {action}; add --force to do so");
        eprint!("Really {}? [y/N] ", output::escape(action.to_string().as_bytes()));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was changed");
        Ok(())
    }
}
