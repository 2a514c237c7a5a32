//! `stowq key`.

use anyhow::{Result, ensure};

use super::{
    args::{Confirm, Limit},
    client::{Client, next_page, pages},
    output::Output,
};
use crate::proto::{DeleteKeyRequest, DescribeKeyRequest, ListKeysRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print keys with their types and lengths
    List {
        /// A glob [default: all]
        pattern: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Count a key's messages in each state, with its policies, groups and consumers
    Describe { key: String },
    /// Remove a key with its messages in every state
    Delete {
        key: String,
        #[command(flatten)]
        confirm: Confirm,
    },
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let mut admin = client.admin();
        match self {
            Self::List { pattern, limit } => {
                pages(limit.max, async |max, page_token| {
                    let pattern = pattern.clone().unwrap_or_default();
                    let request = ListKeysRequest { pattern, max, page_token };
                    let reply = admin.list_keys(request).await?.into_inner();
                    out.table(&reply.keys)?;
                    Ok((reply.keys.len(), next_page(reply.next_page_token)))
                })
                .await
            }
            Self::Describe { key } => {
                out.details(admin.describe_key(DescribeKeyRequest { key }).await?.get_ref())
            }
            Self::Delete { key, confirm } => {
                confirm.ask(format_args!("delete {key:?} with all its messages"))?;
                let reply = admin.delete_key(DeleteKeyRequest { key: key.clone() }).await?;
                ensure!(reply.get_ref().deleted, "there is no key {key:?}");
                out.result(reply.get_ref(), "")
            }
        }
    }
}
