//! The gRPC front end. Each file translates one service; the rules are in `state`.

mod admin;
mod batch;
mod call;
mod census;
mod convert;
mod copies;
mod dead;
mod delay;
mod delivery;
mod guard;
mod import;
mod intake;
mod list;
mod operation;
mod policy;
mod pubsub;
mod status;
mod stream;

use std::sync::Arc;

use tonic::service::Routes;
use tonic_health::ServingStatus;

pub use self::guard::Service;
use crate::{
    broker::Broker,
    proto::{
        DESCRIPTORS, admin_service_server::AdminServiceServer,
        batch_service_server::BatchServiceServer, delay_service_server::DelayServiceServer,
        delivery_service_server::DeliveryServiceServer, import_service_server::ImportServiceServer,
        list_service_server::ListServiceServer, pub_sub_service_server::PubSubServiceServer,
        stream_service_server::StreamServiceServer,
    },
};

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

/// Implements every service.
#[derive(Clone)]
struct Api {
    broker: Arc<Broker>,
}

/// Every service, with health and reflection.
async fn routes(broker: Arc<Broker>) -> Routes {
    let (health, health_service) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let mut routes = Routes::new(health_service)
        .add_service(reflection().build_v1().expect("the descriptors are well formed"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are well formed"));

    let api = Api { broker: broker.clone() };
    macro_rules! add {
        ($($server:ident),*) => {$(
            routes = routes.add_service($server::new(api.clone()).max_decoding_message_size(broker.limits.request_bytes));
            health.set_serving::<$server<Api>>().await;
        )*};
    }
    add!(AdminServiceServer, BatchServiceServer, DelayServiceServer, DeliveryServiceServer);
    add!(ImportServiceServer, ListServiceServer, PubSubServiceServer, StreamServiceServer);

    tokio::spawn(async move {
        broker.stopping().await;
        health.set_service_status("", ServingStatus::NotServing).await;
    });
    routes.prepare()
}
