//! The messages, clients and service traits generated from `proto/stowq/v1`.

tonic::include_proto!("stowq.v1");

/// The encoded descriptors of those files, as gRPC reflection serves them.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// For code that goes by the API's descriptors, whatever the message.
pub(crate) mod reflect {
    use std::sync::LazyLock;

    use prost_reflect::{DescriptorPool, SerializeOptions};

    pub static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(super::DESCRIPTORS).expect("the build made them"));

    /// JSON with the API's own field names, every field present, and numbers as numbers.
    pub const JSON_STYLE: SerializeOptions = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
}
