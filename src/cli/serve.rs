//! `stowq serve`.

use std::io::IsTerminal;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::server::{Config, Server};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: Config,
    /// Which log lines to write to stderr, such as `warn` or `stowq=debug`
    #[arg(long, env = "STOWQ_LOG", value_name = "FILTER", default_value = "warn,stowq=info")]
    log: String,
}

impl Args {
    /// With `json`, each log line is an object.
    pub fn run(self, json: bool) -> Result<()> {
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::try_new(&self.log)?)
            .with_writer(std::io::stderr);
        if json {
            logs.json().init()
        } else {
            logs.with_ansi(std::io::stderr().is_terminal()).init()
        }

        raise_file_limit()?;

        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(serve(self.config))
    }
}

/// Every segment and every connection is an open file.
pub fn raise_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

async fn serve(config: Config) -> Result<()> {
    let data_dir = config.data_dir.clone();
    // Before recovery, which a reload must not end.
    let mut hangup = signal(SignalKind::hangup())?;
    let server = Server::start(config).await?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), ?data_dir, "serving");
    let listeners = [
        ("grpc", Some(server.grpc_address())),
        ("redis", server.redis_address()),
        ("http", server.http_address()),
    ];
    let bound =
        listeners.iter().filter_map(|(name, address)| Some(format!(" {name}={}", (*address)?)));
    println!("stowq ready{}", bound.collect::<String>());
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = server.halted() => break,
            _ = hangup.recv() => match server.reload() {
                Ok(()) => tracing::info!("reloaded the tokens and certificates"),
                Err(error) => tracing::error!(%error, "kept the old tokens and certificates"),
            },
        }
    }
    tracing::info!("stopping");
    Ok(server.stop().await?)
}
