//! `stowq group`.

use anyhow::{Result, ensure};

use super::{args::Confirm, client::Client};
use crate::proto::{CreateGroupRequest, DeleteGroupRequest, SeekRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a group, and its stream if needed
    Create {
        key: String,
        group: String,
        /// Start after this id, or $ for the present end [default: the beginning]
        #[arg(long, value_name = "ID")]
        after: Option<String>,
    },
    /// Move a group's cursor
    Seek {
        key: String,
        group: String,
        /// Go on after this id: 0 for the beginning, or $ for the present end
        #[arg(long, value_name = "ID")]
        after: String,
    },
    /// Remove a group with its deliveries and dead letters
    Delete {
        key: String,
        group: String,
        #[command(flatten)]
        confirm: Confirm,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut streams = client.stream();
        match self {
            Self::Create { key, group, after } => {
                let after = after.unwrap_or_default();
                streams.create_group(CreateGroupRequest { key, group, after }).await?;
            }
            Self::Seek { key, group, after } => {
                streams.seek(SeekRequest { key, group, after }).await?;
            }
            Self::Delete { key, group, confirm } => {
                let name = format!("group {group:?} of {key:?}");
                confirm.ask(format_args!("delete the {name} with its dead letters"))?;
                let reply = streams.delete_group(DeleteGroupRequest { key, group }).await?;
                ensure!(reply.get_ref().deleted, "there is no {name}");
            }
        }
        Ok(())
    }
}
