//! What an operator can set. The same struct is the arguments of `stowq serve`.

use std::{net::SocketAddr, path::PathBuf};

use bytesize::ByteSize;

use crate::{
    broker::{self, SpaceConfig},
    model::Limits,
};

/// How to run a broker.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Config {
    /// Where the log and the index are kept
    #[arg(long, env = "STOWQ_DATA_DIR", value_name = "DIR", default_value = "stowq-data")]
    pub data_dir: PathBuf,
    /// The address for gRPC; port 0 picks a free one
    #[arg(long, env = "STOWQ_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7470")]
    pub listen: SocketAddr,

    /// Refuse producers when the data directory would pass this size [default: the disk's]
    #[arg(long, env = "STOWQ_MAX_DISK", value_name = "SIZE", help_heading = "Limits", value_parser = size(4 << 20, u64::MAX))]
    pub max_disk: Option<u64>,
    /// The size of the log's files [default: 32MiB, or less on a small disk]
    #[arg(long, env = "STOWQ_SEGMENT_SIZE", value_name = "SIZE", help_heading = "Limits", value_parser = size(64 << 10, 1 << 30))]
    pub segment_size: Option<u64>,
    /// The largest message [default: 3MiB]
    #[arg(long, env = "STOWQ_MAX_MESSAGE", value_name = "SIZE", help_heading = "Limits", value_parser = size(1, 512 << 20))]
    pub max_message: Option<u64>,
    /// The largest request [default: 64MiB]
    #[arg(long, env = "STOWQ_MAX_REQUEST", value_name = "SIZE", help_heading = "Limits", value_parser = size(4 << 10, 1 << 30))]
    pub max_request: Option<u64>,
    /// The memory for idempotency keys [default: 256MiB]
    #[arg(long, env = "STOWQ_IDEMPOTENCY_MEMORY", value_name = "SIZE", help_heading = "Limits", value_parser = size(1, u64::MAX))]
    pub idempotency_memory: Option<u64>,
}

/// Parses a size such as `64MiB` that must lie from `min` to `max`.
fn size(min: u64, max: u64) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| match text.parse::<ByteSize>()?.0 {
        size if size < min => Err(format!("the least is {}", ByteSize(min))),
        size if size > max => Err(format!("the most is {}", ByteSize(max))),
        size => Ok(size),
    }
}

impl Config {
    /// The defaults, with the data in `data_dir` and gRPC on a free loopback port.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            data_dir: data_dir.into(),
            listen: ([127, 0, 0, 1], 0).into(),
            max_disk: None,
            segment_size: None,
            max_message: None,
            max_request: None,
            idempotency_memory: None,
        }
    }

    pub(super) fn broker(&self) -> broker::Config {
        let (default, or) = (Limits::default(), |size: Option<u64>, default| {
            size.map_or(default, |size| size as usize)
        });
        let limits = Limits {
            message_bytes: or(self.max_message, default.message_bytes),
            request_bytes: or(self.max_request, default.request_bytes),
            idempotency_bytes: or(self.idempotency_memory, default.idempotency_bytes),
            ..default
        };
        let space = SpaceConfig {
            max_bytes: self.max_disk,
            segment_bytes: self.segment_size.map(|size| size as u32),
        };
        broker::Config { limits, space }
    }
}
