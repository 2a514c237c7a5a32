//! The messages, clients and service traits generated from `proto/stowq/v1`.

tonic::include_proto!("stowq.v1");

/// The encoded descriptors of those files, as gRPC reflection serves them.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
