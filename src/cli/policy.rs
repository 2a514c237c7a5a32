//! `stowq policy`.

use anyhow::{Result, ensure};
use prost_types::Duration;

use super::{
    args::{self, End, Source},
    client::Client,
    output::Output,
};
use crate::proto::{Policy, SetPolicyRequest};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// How long a delivery is leased for
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    lease: Option<Duration>,
    /// The longest that a connected consumer keeps one lease alive
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    max_lease: Option<Duration>,
    /// The wait after a first nack, which doubles with each attempt
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    backoff: Option<Duration>,
    /// The longest wait after a nack
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    max_backoff: Option<Duration>,
    /// A message is dead after this many attempts; 0 is unlimited
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// No first deliveries while this many are leased or waiting; 1 gives strict order
    #[arg(long, value_name = "N")]
    max_pending: Option<u64>,
    /// Forget a consumer that has held nothing for this long
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    consumer_expiry: Option<Duration>,
    /// A push past this length of a list waits or fails; 0 is unlimited
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,
    /// The end of a list where producers push
    #[arg(long, value_name = "END")]
    in_end: Option<End>,
    /// Start from the defaults
    #[arg(long)]
    reset: bool,
}

impl Args {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let policy = Policy {
            lease: self.lease,
            max_lease: self.max_lease,
            backoff: self.backoff,
            max_backoff: self.max_backoff,
            max_attempts: self.max_attempts,
            max_pending: self.max_pending,
            consumer_expiry: self.consumer_expiry,
            max_length: self.max_length,
            in_end: self.in_end.map(|end| End::field(Some(end))),
        };
        let policy = Some(policy).filter(|policy| *policy != Policy::default());
        // Even an empty policy changes a group that Redis clients read, so looking sets none.
        ensure!(
            policy.is_some() || self.reset,
            "give a setting to change; `stowq key describe` shows the policy in force"
        );
        let request = SetPolicyRequest { source: self.source.field(), policy, reset: self.reset };
        let reply = client.delivery().set_policy(request).await?.into_inner();
        out.details(&reply.policy.unwrap_or_default())
    }
}
