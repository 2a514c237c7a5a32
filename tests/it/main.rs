//! Tests of the real binary, through its interfaces. They share one executable and one harness.

mod architecture;
mod cli;
mod crash;
mod example;
mod grpc;
mod harness;
mod operating;
mod redis;
