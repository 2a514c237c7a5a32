//! What an operator can set. The same struct is the arguments of `stowq serve`.

use std::{net::SocketAddr, num::NonZeroU8, path::PathBuf, time::Duration};

use bytesize::ByteSize;

use crate::{
    broker::{self, SpaceConfig, gate},
    model::{Limits, Reason, Result},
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
    /// The address for the Redis protocol, such as 127.0.0.1:6379 [default: none]
    #[arg(long, env = "STOWQ_REDIS_LISTEN", value_name = "ADDR")]
    pub redis_listen: Option<SocketAddr>,
    /// The address for the console, metrics and probes [default: none]
    #[arg(long, env = "STOWQ_HTTP_LISTEN", value_name = "ADDR")]
    pub http_listen: Option<SocketAddr>,
    /// The threads that serve connections [default: one for each core but one, up to 16]
    #[arg(long, env = "STOWQ_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroU8>,

    /// Require a token from this file, whose lines are like `TOKEN produce:orders read,consume:jobs.*`
    #[arg(long, env = "STOWQ_TOKENS", value_name = "FILE", help_heading = "Access")]
    pub tokens: Option<PathBuf>,
    /// Use TLS on every listener, with this certificate chain in PEM
    #[arg(long, env = "STOWQ_TLS_CERT", value_name = "FILE", help_heading = "Access")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key in PEM
    #[arg(long, env = "STOWQ_TLS_KEY", value_name = "FILE", help_heading = "Access")]
    pub tls_key: Option<PathBuf>,
    /// Require of clients a certificate that one of these authorities signed
    #[arg(long, env = "STOWQ_TLS_CLIENT_CA", value_name = "FILE", help_heading = "Access")]
    pub tls_client_ca: Option<PathBuf>,
    /// Listen beyond loopback even without TLS or without tokens
    #[arg(long, env = "STOWQ_INSECURE", help_heading = "Access", value_parser = clap::builder::BoolishValueParser::new())]
    pub insecure: bool,
    /// A host name that HTTP answers to even without tokens, beside addresses and localhost
    #[arg(
        long,
        env = "STOWQ_HTTP_HOST",
        value_name = "NAME",
        help_heading = "Access",
        value_delimiter = ','
    )]
    pub http_host: Vec<String>,
    /// Close a connection that has not authenticated after this long [default: 10s]
    #[arg(long, env = "STOWQ_AUTH_TIMEOUT", value_name = "DURATION", help_heading = "Access", value_parser = timeout)]
    pub auth_timeout: Option<Duration>,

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
    /// The memory for requests, replies and subscribers' backlogs [default: 2GiB]
    #[arg(long, env = "STOWQ_MAX_MEMORY", value_name = "SIZE", help_heading = "Limits", value_parser = size(16 << 20, 1 << 48))]
    pub max_memory: Option<u64>,
    /// The largest publish [default: 4MiB]
    #[arg(long, env = "STOWQ_MAX_PUBLISH", value_name = "SIZE", help_heading = "Limits", value_parser = size(1, 1 << 30))]
    pub max_publish: Option<u64>,
    /// How far a subscriber may fall behind [default: 32MiB]
    #[arg(long, env = "STOWQ_MAX_BACKLOG", value_name = "SIZE", help_heading = "Limits", value_parser = size(64 << 10, 1 << 48))]
    pub max_backlog: Option<u64>,
    /// The most connections [default: 10000]
    #[arg(long, env = "STOWQ_MAX_CONNECTIONS", value_name = "N", help_heading = "Limits", value_parser = count())]
    pub max_connections: Option<u64>,
    /// The most gRPC calls that may be open at once [default: 50000]
    #[arg(long, env = "STOWQ_MAX_CALLS", value_name = "N", help_heading = "Limits", value_parser = count())]
    pub max_calls: Option<u64>,
    /// The most messages, ids or receipts in a gRPC call [default: 10000]
    #[arg(long, env = "STOWQ_MAX_CALL_ITEMS", value_name = "N", help_heading = "Limits", value_parser = count())]
    pub max_call_items: Option<u64>,
    /// The most channels and patterns of one subscriber [default: 100000]
    #[arg(long, env = "STOWQ_MAX_SUBSCRIPTIONS", value_name = "N", help_heading = "Limits", value_parser = count())]
    pub max_subscriptions: Option<u64>,
    /// Cut off a client that sits this long on memory that others wait for [default: 5s]
    #[arg(long, env = "STOWQ_STALL_TIMEOUT", value_name = "DURATION", help_heading = "Limits", value_parser = timeout)]
    pub stall_timeout: Option<Duration>,
}

/// Parses a size such as `64MiB` that must lie from `min` to `max`.
fn size(min: u64, max: u64) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| match text.parse::<ByteSize>()?.0 {
        size if size < min => Err(format!("the least is {}", ByteSize(min))),
        size if size > max => Err(format!("the most is {}", ByteSize(max))),
        size => Ok(size),
    }
}

fn count() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=10_000_000)
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let range = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
    range.contains(&timeout).then_some(timeout).ok_or("it must be from 1ms to 24h".into())
}

fn or(setting: Option<u64>, default: usize) -> usize {
    setting.map_or(default, |setting| setting as usize)
}

impl Config {
    /// The defaults, with the data in `data_dir` and gRPC on a free loopback port.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            data_dir: data_dir.into(),
            listen: ([127, 0, 0, 1], 0).into(),
            redis_listen: None,
            http_listen: None,
            workers: None,
            tokens: None,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            insecure: false,
            http_host: Vec::new(),
            auth_timeout: None,
            max_disk: None,
            segment_size: None,
            max_message: None,
            max_request: None,
            idempotency_memory: None,
            max_memory: None,
            max_publish: None,
            max_backlog: None,
            max_connections: None,
            max_calls: None,
            max_call_items: None,
            max_subscriptions: None,
            stall_timeout: None,
        }
    }

    /// Refuses to let other machines reach a listener that anyone could use or overhear.
    pub(super) fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        let missing = match (&self.tls_cert, &self.tokens) {
            _ if self.insecure || address.ip().to_canonical().is_loopback() => return Ok(()),
            (Some(_), Some(_)) => return Ok(()),
            (Some(_), None) => "--tokens",
            (None, Some(_)) => "--tls-cert and --tls-key",
            (None, None) => "--tokens, --tls-cert and --tls-key",
        };
        Err(Reason::InvalidArgument.because(format!(
            "other machines can reach {address}, so it needs TLS and tokens; give {missing}, or \
             --insecure if the network is trusted"
        )))
    }

    pub(super) fn connections(&self) -> (usize, Duration) {
        (or(self.max_connections, 10_000), self.auth_timeout.unwrap_or(Duration::from_secs(10)))
    }

    pub(super) fn gate(&self) -> gate::Config {
        gate::Config {
            requires_tokens: self.tokens.is_some(),
            // The other half is for the allocator, which keeps freed memory for a while.
            memory_bytes: or(self.max_memory, 2 << 30) / 2,
            max_calls: or(self.max_calls, 50_000),
            stall: self.stall_timeout.unwrap_or(Duration::from_secs(5)),
        }
    }

    pub(super) fn broker(&self) -> broker::Config {
        let default = Limits::default();
        let limits = Limits {
            message_bytes: or(self.max_message, default.message_bytes),
            request_bytes: or(self.max_request, default.request_bytes),
            idempotency_bytes: or(self.idempotency_memory, default.idempotency_bytes),
            call_messages: or(self.max_call_items, default.call_messages),
            publish_bytes: or(self.max_publish, default.publish_bytes),
            subscriptions: or(self.max_subscriptions, default.subscriptions),
            backlog_bytes: or(self.max_backlog, default.backlog_bytes),
            all_backlogs_bytes: self.gate().memory_bytes / 4,
        };
        let space = SpaceConfig {
            max_bytes: self.max_disk,
            segment_bytes: self.segment_size.map(|size| size as u32),
        };
        broker::Config { limits, space }
    }
}

#[test]
fn loopback_or_tls_with_tokens_or_insecure_may_listen() {
    let (plain, file) = (Config::new("data"), Some(PathBuf::from("file")));
    let secure = Config { tokens: file.clone(), tls_cert: file, ..plain.clone() };
    let insecure = Config { insecure: true, ..plain.clone() };
    for (address, is_loopback) in [("127.1.2.3:1", true), ("[::1]:1", true), ("[::]:1", false)] {
        let may = [&plain, &secure, &insecure]
            .map(|it| it.check_exposure(address.parse().unwrap()).is_ok());
        assert_eq!(may, [is_loopback, true, true]);
    }
}
