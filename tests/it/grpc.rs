//! The gRPC API from the outside.

use stowq::proto::*;
use tonic::Code;

use crate::harness::{Broker, failure, messages, millis, source, text};

#[tokio::test(flavor = "multi_thread")]
async fn what_was_not_acked_survives_a_kill_a_stop_and_the_loss_of_the_index() {
    let mut broker = Broker::start();
    let push = PushRequest {
        key: "jobs".into(),
        messages: messages(["a", "b", "c"]),
        ..Default::default()
    };
    assert_eq!(broker.client().list().push(push).await.unwrap().get_ref().length, 3);
    let receive = ReceiveRequest {
        source: source("jobs", ""),
        max: 2,
        lease: millis(100),
        wait: millis(5_000),
        ..Default::default()
    };
    let leased =
        broker.client().delivery().receive(receive.clone()).await.unwrap().into_inner().deliveries;
    let ack = AckRequest { receipts: vec![leased[0].receipt.clone()] };
    assert!(broker.client().delivery().ack(ack).await.unwrap().get_ref().stale.is_empty());

    broker.restart();
    broker.stop();
    broker.restart();
    broker.kill();
    std::fs::remove_dir_all(broker.data_dir.join("index")).unwrap();
    broker.restart();

    let (client, mut left) = (broker.client(), Vec::new());
    while left.len() < 2 {
        let receive = ReceiveRequest { lease: None, ..receive.clone() };
        let deliveries = client.delivery().receive(receive).await.unwrap().into_inner().deliveries;
        assert!(!deliveries.is_empty());
        left.extend(
            deliveries
                .into_iter()
                .map(|delivery| (text(&delivery.message.unwrap()), delivery.attempt)),
        );
    }
    left.sort();
    assert_eq!(left, [("b".into(), 2), ("c".into(), 1)]);
    let append =
        AppendRequest { key: "jobs".into(), messages: messages(["x"]), ..Default::default() };
    assert_eq!(
        failure(client.stream().append(append).await),
        (Code::FailedPrecondition, "WRONG_TYPE".into())
    );
}
