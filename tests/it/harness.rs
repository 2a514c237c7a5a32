//! Runs the real binary on a temporary directory.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use stowq::proto::{
    self, admin_service_client::AdminServiceClient, batch_service_client::BatchServiceClient,
    delay_service_client::DelayServiceClient, delivery_service_client::DeliveryServiceClient,
    list_service_client::ListServiceClient, pub_sub_service_client::PubSubServiceClient,
    stream_service_client::StreamServiceClient,
};
use tempfile::TempDir;
use tonic::transport::Channel;
use tonic_types::StatusExt;

/// The `stowq` command, deaf to any `STOWQ_*` variable of whoever runs the tests.
pub fn stowq() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stowq"));
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"STOWQ_"))
    {
        command.env_remove(name);
    }
    command
}

/// A `stowq serve` process, killed when this is dropped. It keeps its ports across restarts.
pub struct Broker {
    process: Option<Child>,
    scratch: TempDir,
    pub data_dir: PathBuf,
    pub args: Vec<String>,
    /// From the ready line, such as `("grpc", 127.0.0.1:40123)`.
    listeners: Vec<(String, SocketAddr)>,
}

impl Broker {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// `args` go to `stowq serve`.
    pub fn start_with(args: &[&str]) -> Self {
        let mut broker = Self::stopped(args);
        broker.restart();
        broker
    }

    /// A broker that `restart` will start for the first time.
    pub fn stopped(args: &[&str]) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let (data_dir, args) =
            (scratch.path().join("data"), args.iter().map(ToString::to_string).collect());
        Self { process: None, scratch, data_dir, args, listeners: Vec::new() }
    }

    /// Kills the broker if it is running, and starts it again.
    pub fn restart(&mut self) {
        self.try_restart().unwrap_or_else(|log| panic!("the broker did not start:\n{log}"));
    }

    /// Like `restart`, but a refusal to start gives the log.
    pub fn try_restart(&mut self) -> Result<(), String> {
        self.kill();
        let mut command = stowq();
        command.arg("serve").arg("--data-dir").arg(&self.data_dir).args(&self.args);
        // Connections then race each other on a machine of any size.
        command.env("STOWQ_WORKERS", "3");
        // A loopback address of its own keeps others from taking its ports while it is down.
        let host = self.listeners.first().map_or_else(
            || [127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)].into(),
            |(_, address)| address.ip(),
        );
        for (name, variable) in [
            ("grpc", "STOWQ_LISTEN"),
            ("redis", "STOWQ_REDIS_LISTEN"),
            ("http", "STOWQ_HTTP_LISTEN"),
        ] {
            let known = self.listeners.iter().find(|(known, _)| known == name);
            command.env(
                variable,
                known.map_or(SocketAddr::new(host, 0), |(_, address)| *address).to_string(),
            );
        }
        let log = fs::File::create(self.scratch().join("stderr")).unwrap();
        let process =
            self.process.insert(command.stdout(Stdio::piped()).stderr(log).spawn().unwrap());
        let mut ready = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut ready).unwrap();
        let Some(listeners) = ready.strip_prefix("stowq ready ") else {
            assert!(!self.wait().success(), "it ended without an error");
            return Err(self.log());
        };
        let listeners = listeners.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        self.listeners =
            listeners.map(|(name, address)| (name.into(), address.parse().unwrap())).collect();
        Ok(())
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        if let Some(process) = &mut self.process {
            process.kill().unwrap();
            self.wait();
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("it is running").id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().expect("it is running")), signal)
            .unwrap();
    }

    /// Waits for the process to end.
    pub fn wait(&mut self) -> ExitStatus {
        self.process.take().expect("it is running").wait().unwrap()
    }

    /// SIGTERM, which must end it cleanly.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success(), "{}", self.log());
    }

    /// What it has written to stderr since it last started.
    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch().join("stderr")).unwrap()
    }

    /// A directory for the test's own files.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// The address of the listener `grpc`, `redis` or `http`.
    pub fn address(&self, listener: &str) -> SocketAddr {
        self.listeners.iter().find(|(name, _)| name == listener).expect("it has that listener").1
    }

    /// A new connection, made at its first call and again after a restart.
    pub fn client(&self) -> Client {
        Client(
            Channel::from_shared(format!("http://{}", self.address("grpc")))
                .unwrap()
                .connect_lazy(),
        )
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Every service's stock client, on one connection.
#[derive(Clone)]
pub struct Client(pub Channel);

macro_rules! services {
    ($($name:ident: $client:ident),*) => {
        impl Client {$(
            pub fn $name(&self) -> $client<Channel> {
                $client::new(self.0.clone())
            }
        )*}
    };
}

services!(admin: AdminServiceClient, batch: BatchServiceClient, delay: DelayServiceClient);
services!(delivery: DeliveryServiceClient, list: ListServiceClient, pubsub: PubSubServiceClient);
services!(stream: StreamServiceClient);

pub fn message(body: impl AsRef<[u8]>) -> proto::Message {
    proto::Message {
        body: Some(proto::message::Body::Data(body.as_ref().to_vec().into())),
        fields: Vec::new(),
    }
}

pub fn messages(bodies: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<proto::Message> {
    bodies.into_iter().map(message).collect()
}

/// The body, which must be UTF-8.
pub fn text(message: &proto::Message) -> String {
    match message.body.clone().expect("a reply's message has a body") {
        proto::message::Body::Data(data) => String::from_utf8(data.into()).unwrap(),
        proto::message::Body::Text(text) => text,
    }
}

pub fn source(key: &str, group: &str) -> Option<proto::Source> {
    Some(proto::Source { key: key.into(), group: group.into() })
}

pub fn millis(ms: u64) -> Option<prost_types::Duration> {
    Some(std::time::Duration::from_millis(ms).try_into().unwrap())
}

/// The code and the stable reason of a call that must have failed.
pub fn failure<T: std::fmt::Debug>(result: Result<T, tonic::Status>) -> (tonic::Code, String) {
    let status = result.unwrap_err();
    (status.code(), status.get_details_error_info().map(|info| info.reason).unwrap_or_default())
}
