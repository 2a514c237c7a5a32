//! Sends the same messages to a channel and to a consumer group, while the consumer goes away and
//! the broker is killed, and prints what each side received.
//!
//! Run it with `cargo run --example fire_and_forget`.

use std::{
    env,
    path::Path,
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result};
use stowq::proto::{
    delivery_service_client::DeliveryServiceClient, pub_sub_service_client::PubSubServiceClient,
    stream_service_client::StreamServiceClient, *,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};
use tonic::{Streaming, transport::Channel};

const NAME: &str = "orders";
const GROUP: &str = "billing";

fn main() -> Result<ExitCode> {
    // The broker is this same program, started again with the arguments of `stowq serve`.
    if env::args().nth(1).as_deref() == Some("serve") {
        return Ok(stowq::cli::main());
    }
    tokio::runtime::Runtime::new()?.block_on(story())?;
    Ok(ExitCode::SUCCESS)
}

async fn story() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (mut from_channel, mut from_group) = (Vec::new(), Vec::new());

    let mut broker = Broker::start(dir.path()).await?;
    broker.create_group().await?;
    println!("The consumer is connected. Sending 1 and 2.");
    let mut subscription = broker.subscribe().await?;
    broker.send(&["1", "2"]).await?;
    from_channel.extend(read_until(&mut subscription, "2").await?);
    from_group.extend(broker.receive_and_ack().await?);

    println!("The consumer goes away. Sending 3 and 4.");
    drop(subscription);
    broker.send(&["3", "4"]).await?;

    println!("The broker is killed with SIGKILL, and started again.");
    broker.process.kill().await?;
    let mut broker = Broker::start(dir.path()).await?;

    println!("The consumer is back. Sending 5 and 6.");
    let mut subscription = broker.subscribe().await?;
    broker.send(&["5", "6"]).await?;
    from_channel.extend(read_until(&mut subscription, "6").await?);
    from_group.extend(broker.receive_and_ack().await?);

    println!("\nThrough the channel: {}", from_channel.join(" "));
    println!("Through the group:   {}", from_group.join(" "));
    Ok(broker.process.kill().await?)
}

struct Broker {
    process: Child,
    connection: Channel,
}

impl Broker {
    async fn start(dir: &Path) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .args(["serve", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(dir)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let stdout = process.stdout.as_mut().context("no stdout")?;
        let ready = BufReader::new(stdout).lines().next_line().await?.unwrap_or_default();
        let address = ready.split(' ').find_map(|word| word.strip_prefix("grpc="));
        let uri = format!("http://{}", address.context("the broker did not start")?);
        Ok(Self { process, connection: Channel::from_shared(uri)?.connect().await? })
    }

    async fn create_group(&self) -> Result<()> {
        let request =
            CreateGroupRequest { key: NAME.into(), group: GROUP.into(), after: "".into() };
        StreamServiceClient::new(self.connection.clone()).create_group(request).await?;
        Ok(())
    }

    /// Publishes the texts to the channel, and appends them to the stream.
    async fn send(&self, texts: &[&str]) -> Result<()> {
        let bodies = texts.iter().map(|&text| Some(message::Body::Text(text.into())));
        let messages: Vec<_> = bodies.map(|body| Message { body, fields: vec![] }).collect();
        let publish = PublishRequest { channel: NAME.into(), messages: messages.clone() };
        PubSubServiceClient::new(self.connection.clone()).publish(publish).await?;
        let append = AppendRequest { key: NAME.into(), messages, ..Default::default() };
        StreamServiceClient::new(self.connection.clone()).append(append).await?;
        Ok(())
    }

    async fn subscribe(&self) -> Result<Streaming<SubscribeResponse>> {
        let request =
            SubscribeRequest { channels: vec![NAME.into()], patterns: vec![], as_text: true };
        let mut client = PubSubServiceClient::new(self.connection.clone());
        let mut subscription = client.subscribe(request).await?.into_inner();
        // The first reply confirms: nothing published after it is missed.
        subscription.message().await?;
        Ok(subscription)
    }

    async fn receive_and_ack(&self) -> Result<Vec<String>> {
        let source = Some(Source { key: NAME.into(), group: GROUP.into() });
        let request = ReceiveRequest { source, max: 100, as_text: true, ..Default::default() };
        let mut client = DeliveryServiceClient::new(self.connection.clone());
        let deliveries = client.receive(request).await?.into_inner().deliveries;
        let (receipts, texts) = deliveries
            .into_iter()
            .map(|delivery| (delivery.receipt, text(delivery.message)))
            .unzip();
        client.ack(AckRequest { receipts }).await?;
        Ok(texts)
    }
}

/// All that the subscription brings, up to the text `last`.
async fn read_until(
    subscription: &mut Streaming<SubscribeResponse>,
    last: &str,
) -> Result<Vec<String>> {
    let mut texts: Vec<String> = Vec::new();
    while texts.last().is_none_or(|text| text != last) {
        let reply = subscription.message().await?.context("the subscription ended")?;
        texts.extend(reply.messages.into_iter().map(|copy| text(copy.message)));
    }
    Ok(texts)
}

fn text(message: Option<Message>) -> String {
    match message.and_then(|message| message.body) {
        Some(message::Body::Text(text)) => text,
        _ => String::new(),
    }
}
