//! `worker KEY [GROUP]`: does jobs such as `{"name": "a", "work_ms": 100}`, one at a time.
//!
//! It outlasts broker restarts. Ctrl-C or SIGTERM lets the job in hand finish.

mod connection;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use connection::{connect, forever, persist};
use stowq::proto::{
    AckRequest, ConsumeRequest, DeleteConsumerRequest, Delivery, NackRequest, Source,
    delivery_service_client::DeliveryServiceClient, message::Body,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Mutex,
};
use tonic::{Status, transport::Channel};

#[derive(serde::Deserialize)]
struct Job {
    name: String,
    work_ms: u64,
}

/// Your work goes here. It can run twice for one message, and an error asks for a retry.
async fn handle(delivery: Delivery) -> Result<()> {
    let Some(Body::Data(body)) = delivery.message.and_then(|it| it.body) else { bail!("no body") };
    let job: Job = serde_json::from_slice(&body)?;
    println!("started {} attempt {}", job.name, delivery.attempt);
    tokio::time::sleep(Duration::from_millis(job.work_ms)).await;
    println!("done {}", job.name);
    Ok(())
}

async fn settle(
    broker: &mut DeliveryServiceClient<Channel>,
    delivery: Delivery,
) -> Result<(), Status> {
    let receipts = vec![delivery.receipt.clone()];
    if let Err(error) = handle(delivery).await {
        let request = NackRequest { receipts, reason: error.to_string(), action: None };
        return persist(async || broker.nack(request.clone()).await).await.map(drop);
    }
    let request = AckRequest { receipts };
    persist(async || broker.ack(request.clone()).await).await.map(drop)
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let key = args.next().context("give a key")?;
    let source = Some(Source { key, group: args.next().unwrap_or_default() });
    let consumer = uuid::Uuid::new_v4().to_string();
    let leave = DeleteConsumerRequest { source: source.clone(), consumer: consumer.clone() };
    let request = ConsumeRequest { source, consumer, max_in_flight: 1, ..Default::default() };
    let mut broker = DeliveryServiceClient::new(connect()?);
    let busy = Mutex::new(());

    let consuming = forever(async || {
        // Gives back a delivery that was lost with the last connection.
        broker.delete_consumer(leave.clone()).await?;
        // The open stream keeps the lease alive while a job runs.
        let mut replies = broker.consume(request.clone()).await?.into_inner();
        while let Some(reply) = replies.message().await? {
            for delivery in reply.deliveries {
                let _busy = busy.lock().await;
                settle(&mut broker, delivery).await?;
            }
        }
        Ok(())
    });
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stopped = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        busy.lock().await
    };
    tokio::select! {
        refusal = consuming => bail!(refusal),
        _ = stopped => {}
    }
    // Gives back what it has not begun. If the broker is away, the lease runs out instead.
    broker.delete_consumer(leave).await.ok();
    Ok(())
}
