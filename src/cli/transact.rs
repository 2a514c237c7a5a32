//! `stowq transact`.

use anyhow::{Context, Result};
use prost_reflect::DynamicMessage;

use super::{
    client::Client,
    input::{read_stdin, skip_byte_order_mark},
    output::{Output, descriptor},
};
use crate::proto::{Operation, TransactRequest};

#[derive(clap::Args)]
#[command(after_help = r#"Each line is an Operation of the gRPC API, in protobuf's JSON:
  {"ack": {"receipts": ["…"]}}
  {"append": {"key": "done", "messages": [{"text": "a"}]}}"#)]
pub struct Args {
    /// A repeat with this key within 5 minutes does nothing
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

impl Args {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let mut input = &*read_stdin()?;
        skip_byte_order_mark(&mut input)?;
        let input = str::from_utf8(input).context("stdin is not UTF-8")?;
        let lines = (1..).zip(input.lines()).filter(|(_, line)| !line.trim().is_empty());
        let operations = lines
            .map(|(number, line)| {
                parse(line).with_context(|| format!("line {number} is no operation"))
            })
            .collect::<Result<_>>()?;
        let idempotency_key = self.idempotency_key.unwrap_or_default();
        let reply =
            client.batch().transact(TransactRequest { operations, idempotency_key }).await?;
        reply.get_ref().results.iter().try_for_each(|result| out.json_line(result))
    }
}

fn parse(line: &str) -> Result<Operation> {
    let mut json = serde_json::Deserializer::from_str(line);
    let operation = DynamicMessage::deserialize(descriptor::<Operation>(), &mut json)?;
    json.end()?;
    Ok(operation.transcode_to()?)
}
