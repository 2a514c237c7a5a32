//! `stowq dead`.

use anyhow::Result;

use super::{
    args::{Confirm, Limit, Source},
    client::{Client, next_page, pages},
    output::{Output, note},
};
use crate::proto::{ListDeadRequest, PurgeDeadRequest, RedriveRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a source's dead letters
    List {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        limit: Limit,
    },
    /// Make dead letters ready again, and print how many
    Redrive {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        which: Which,
    },
    /// Remove dead letters, and print how many
    Purge {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        confirm: Confirm,
    },
}

#[derive(clap::Args)]
pub struct Which {
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// Every dead letter of the source
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let (mut deliveries, as_text) = (client.delivery(), out.is_json());
        match self {
            Self::List { source, limit } => {
                pages(limit.max, async |max, page_token| {
                    let request =
                        ListDeadRequest { source: source.field(), max, page_token, as_text };
                    let reply = deliveries.list_dead(request).await?.into_inner();
                    for letter in reply.letters.iter().filter(|letter| letter.damaged) {
                        note(format_args!("{} is damaged, so its body is left out", letter.id));
                    }
                    out.messages(&reply.letters)?;
                    Ok((reply.letters.len(), next_page(reply.next_page_token)))
                })
                .await
            }
            Self::Redrive { source, which: Which { ids, all } } => {
                let request = RedriveRequest { source: source.field(), ids, all };
                let reply = deliveries.redrive(request).await?.into_inner();
                out.result(&reply, reply.redriven)
            }
            Self::Purge { source, which: Which { ids, all }, confirm } => {
                let count = if all { "all".to_owned() } else { ids.len().to_string() };
                confirm.ask(format_args!("purge {count} dead letters of {:?}", source.key))?;
                let request = PurgeDeadRequest { source: source.field(), ids, all };
                let reply = deliveries.purge_dead(request).await?.into_inner();
                out.result(&reply, reply.purged)
            }
        }
    }
}
