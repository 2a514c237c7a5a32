//! A durable message broker.

pub mod cli;
pub mod proto;
