//! The gRPC API from the outside. Rules that need a clock or a crash are in `src/sim/scenarios`.

mod bad_input;
mod calls;
pub mod dynamic;
mod exactly_once;
mod field_reports;
mod transport;

use serde_json::{Value, json};

pub use self::{calls::damage, dynamic::each};
use crate::harness::{Broker, Client};

fn start() -> (Broker, Client) {
    let broker = Broker::start();
    let client = broker.client();
    (broker, client)
}

fn texts(words: &str) -> Vec<Value> {
    words.split_whitespace().map(|text| json!({"text": text})).collect()
}

/// The text bodies of entries, deliveries or the like.
fn bodies(items: &Value) -> Vec<Value> {
    each(items, "/message/text")
}

/// A source of each type, under a key named after it.
#[derive(Clone, Copy, Debug)]
enum Kind {
    List,
    Delay,
    Stream,
}

impl Kind {
    const ALL: [Self; 3] = [Self::List, Self::Delay, Self::Stream];

    fn key(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn source(self) -> Value {
        json!({"key": self.key(), "group": if let Self::Stream = self { "workers" } else { "" }})
    }

    async fn create(self, client: &Client) -> Value {
        if let Self::Stream = self {
            client.ok("Stream/CreateGroup", self.source()).await;
        }
        self.source()
    }

    /// The call that makes `messages` ready, and its request.
    fn write(self, messages: Vec<Value>) -> (&'static str, Value) {
        match self {
            Self::List => ("List/Push", json!({"key": self.key(), "messages": messages})),
            Self::Stream => ("Stream/Append", json!({"key": self.key(), "messages": messages})),
            Self::Delay => {
                let items = messages.into_iter().map(|message| json!({"message": message}));
                ("Delay/Schedule", json!({"key": self.key(), "items": Value::from_iter(items)}))
            }
        }
    }

    /// The same, as an `Operation`.
    fn operation(self, messages: Vec<Value>) -> Value {
        let (method, request) = self.write(messages);
        json!({method.split_once('/').unwrap().1.to_lowercase(): request})
    }

    async fn produce(self, client: &Client, messages: Vec<Value>) -> Value {
        let (method, request) = self.write(messages);
        client.ok(method, request).await
    }

    async fn receive(self, client: &Client, max: u32) -> Value {
        let request =
            json!({"source": self.source(), "consumer": "w", "max": max, "as_text": true});
        client.ok("Delivery/Receive", request).await["deliveries"].take()
    }

    /// How many messages are ready, leased, waiting and dead.
    async fn counts(self, client: &Client) -> [u64; 4] {
        let details = match client.call("Admin/DescribeKey", json!({"key": self.key()})).await {
            Err(status) if status.code() == tonic::Code::NotFound => return [0; 4],
            details => details.unwrap(),
        };
        let counts = &details["sources"][0]["counts"];
        ["ready", "leased", "waiting", "dead"].map(|state| counts[state].as_u64().unwrap())
    }
}

fn receipts(deliveries: &Value) -> Value {
    json!({"receipts": each(deliveries, "/receipt")})
}
