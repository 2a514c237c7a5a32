//! `subscriber PATTERN`: prints what is published while it is connected.

mod connection;

use anyhow::{Context, Result};
use stowq::proto::{SubscribeRequest, message::Body, pub_sub_service_client::PubSubServiceClient};

#[tokio::main]
async fn main() -> Result<()> {
    let pattern = std::env::args().nth(1).context("give a pattern")?;
    let request = SubscribeRequest { patterns: vec![pattern], ..Default::default() };
    let mut channels = PubSubServiceClient::new(connection::connect()?);
    let refusal = connection::forever(async || {
        let mut replies = channels.subscribe(request.clone()).await?.into_inner();
        while let Some(reply) = replies.message().await? {
            if !reply.subscription_id.is_empty() {
                println!("subscribed");
            }
            for copy in reply.messages {
                if let Some(Body::Data(body)) = copy.message.and_then(|message| message.body) {
                    println!("{} {}", copy.channel, String::from_utf8_lossy(&body));
                }
            }
        }
        Ok(())
    });
    Err(refusal.await.into())
}
