//! A durable message broker.

pub mod proto;
