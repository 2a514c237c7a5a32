//! `producer KEY`: pushes each line of stdin to a list, exactly once.

mod connection;

use anyhow::{Context, Result};
use stowq::proto::{Message, PushRequest, list_service_client::ListServiceClient, message::Body};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

#[tokio::main]
async fn main() -> Result<()> {
    let key = std::env::args().nth(1).context("give a key")?;
    let mut lists = ListServiceClient::new(connection::connect()?);
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(text) = lines.next_line().await? {
        let request = PushRequest {
            key: key.clone(),
            messages: vec![Message { body: Some(Body::Text(text.clone())), fields: vec![] }],
            // Every retry has the same key, so a push whose reply was lost is not stored twice.
            idempotency_key: uuid::Uuid::new_v4().to_string(),
            ..Default::default()
        };
        connection::persist(async || lists.push(request.clone()).await).await?;
        println!("sent {text}");
    }
    Ok(())
}
