//! The handlers, by family. Each reads its arguments in the order that Redis does, so that a
//! request with two faults gets the same error.

pub mod client;
pub mod group;
pub mod inspect;
pub mod keys;
pub mod list;
pub mod pubsub;
pub mod server;
pub mod sorted_set;
pub mod stream;
pub mod transaction;

mod prelude {
    pub use crate::{
        broker::Visit,
        model::{Budget, End, Glob, Name, Position, Right},
        resp::{
            args::*,
            call::{Call, too_large},
            reply::{Origin, Out, Shape},
            request::Args,
            session::Session,
        },
        state::{Kind, Txn},
    };
}
