//! A durable message broker: lists, delayed sets, streams and pub/sub.
//!
//! The library gives Rust programs the gRPC clients in [`proto`], and a [`Server`] to run in their
//! own process, as in a test.

mod broker;
#[doc(hidden)]
pub mod cli;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grpc;
mod http;
mod model;
pub mod proto;
mod resp;
mod server;
#[cfg(test)]
mod sim;
#[cfg(all(fuzzing, not(test)))]
#[allow(dead_code)]
#[path = "sim/disk.rs"]
mod sim;
mod state;
mod storage;

pub use model::{Error, Reason};
pub use server::{Config, Server};

/// For the benchmark, which puts a delay into the disk through [`Server::start_on`].
#[doc(hidden)]
pub mod disk {
    pub use crate::storage::{Disk, File, Table};
}
