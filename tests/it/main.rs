//! Tests of the real binary, through its interfaces. They share one executable and one harness.

#![allow(dead_code)]

mod cli;
mod grpc;
mod harness;
