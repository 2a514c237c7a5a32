//! Starting, watching and killing the servers under test.

use std::{
    env,
    ffi::OsStr,
    fmt, fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use stowq::cli::bench::{Client, Options, driver::Target, resp::Resp};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::sleep,
};

/// A server, and the way it is talked to.
#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    Redis,
    Valkey,
    /// stowq over the Redis protocol
    Resp,
    /// stowq with unary gRPC calls
    Grpc,
    /// stowq over BatchService/Pipeline
    Pipeline,
    /// stowq with unary gRPC calls, and a delay added to each sync
    SlowDisk,
    /// A tonic server that only checksums, writes and syncs
    BareGrpc,
    BarePipeline,
}

impl Contender {
    pub fn is_peer(self) -> bool {
        matches!(self, Self::Redis | Self::Valkey)
    }

    pub fn is_stowq(self) -> bool {
        matches!(self, Self::Resp | Self::Grpc | Self::Pipeline | Self::SlowDisk)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Redis => "Redis",
            Self::Valkey => "Valkey",
            Self::Resp => "stowq, Redis protocol",
            Self::Grpc | Self::SlowDisk => "stowq, gRPC",
            Self::Pipeline => "stowq, gRPC Pipeline",
            Self::BareGrpc => "bare gRPC",
            Self::BarePipeline => "bare gRPC Pipeline",
        })
    }
}

/// Killed, and its files removed, when dropped.
pub struct Server {
    pub contender: Contender,
    address: String,
    process: Option<Child>,
    dir: TempDir,
}

impl Server {
    pub async fn start(contender: Contender, parent: &Path) -> Result<Self> {
        let dir = tempfile::tempdir_in(parent)?;
        // What the last run left unwritten must not slow this one's syncs.
        rustix::fs::syncfs(fs::File::open(dir.path())?)?;
        let mut server = Self { contender, address: String::new(), process: None, dir };
        server.launch().await?;
        Ok(server)
    }

    /// Starts the process on what its directory holds, and returns once it serves.
    pub async fn launch(&mut self) -> Result<()> {
        let mut command = match self.contender {
            Contender::Redis => return self.launch_peer("redis-server").await,
            Contender::Valkey => return self.launch_peer("valkey-server").await,
            Contender::BareGrpc | Contender::BarePipeline => self.own_program("--serve-bare")?,
            Contender::SlowDisk => self.own_program("--serve-slowly")?,
            Contender::Resp | Contender::Grpc | Contender::Pipeline => {
                let mut command = Command::new(env!("CARGO_BIN_EXE_stowq"));
                command
                    .args(["serve", "--listen", "127.0.0.1:0", "--data-dir"])
                    .arg(self.data_dir());
                command
            }
        };
        let mut listener = "grpc=";
        if self.contender == Contender::Resp {
            command.args(["--redis-listen", "127.0.0.1:0"]);
            listener = "redis=";
        }
        let log = self.dir.path().join("stderr");
        let process = command.stdout(Stdio::piped()).stderr(fs::File::create(&log)?).spawn()?;
        let stdout = self.process.insert(process).stdout.as_mut().expect("piped");
        let ready = BufReader::new(stdout).lines().next_line().await?.unwrap_or_default();
        let address = ready.split(' ').find_map(|word| word.strip_prefix(listener));
        let said = || fs::read_to_string(&log).unwrap_or_default();
        self.address = address.with_context(|| format!("it did not start: {}", said()))?.to_owned();
        Ok(())
    }

    fn own_program(&self, role: &str) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(role).arg(self.dir.path());
        Ok(command)
    }

    async fn launch_peer(&mut self, program: &str) -> Result<()> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        self.address = address.to_string();
        let process = Command::new(program)
            .args(["--appendonly", "yes", "--appendfsync", "always", "--save", ""])
            .args(["--bind", "127.0.0.1", "--port", &address.port().to_string()])
            .current_dir(self.dir.path())
            .stdout(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot run {program}; put it on PATH, or give --targets"))?;
        let (process, start) = (self.process.insert(process), Instant::now());
        // It refuses connections at first, and then commands while it loads.
        while async { Resp::connect(&self.address).await?.call("XLEN none").await }.await.is_err() {
            ensure!(process.try_wait()?.is_none(), "{program} exited");
            ensure!(start.elapsed() < Duration::from_secs(300), "{program} never became ready");
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    /// Sends SIGKILL, to a child that is rewriting a peer's log as well, and waits for the end.
    pub fn kill(&mut self) {
        let children = self.proc(&format!("task/{}/children", self.id())).unwrap_or_default();
        let Some(mut process) = self.process.take() else { return };
        for child in children.split(' ').filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
            let _ = kill_process(child, Signal::KILL);
        }
        let _ = process.start_kill();
        while matches!(process.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn target(&self) -> Target {
        let options = Options::new(self.address.clone());
        match self.contender {
            Contender::Redis | Contender::Valkey | Contender::Resp => {
                Target::Resp(self.address.clone())
            }
            Contender::Grpc | Contender::SlowDisk | Contender::BareGrpc => Target::Unary(options),
            Contender::Pipeline | Contender::BarePipeline => Target::Pipeline(options),
        }
    }

    pub async fn grpc(&self) -> Result<Client> {
        Options::new(self.address.clone()).connect().await
    }

    pub async fn resp(&self) -> Result<Resp> {
        Resp::connect(&self.address).await
    }

    /// Runs a command of `stowq` against it.
    pub async fn cli(
        &self,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        stdin: Stdio,
        stdout: Stdio,
    ) -> Result<()> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stowq"));
        command.args(args).env("STOWQ_SERVER", &self.address).kill_on_drop(true);
        let process = command.stdin(stdin).stdout(stdout).stderr(Stdio::piped()).spawn()?;
        let output = process.wait_with_output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    /// Runs `stowq backup` into a directory on the same disk.
    pub async fn back_up(&self) -> Result<()> {
        let args = ["backup".into(), self.scratch().join("backup")];
        self.cli(args, Stdio::null(), Stdio::null()).await
    }

    /// A directory that goes when it does.
    pub fn scratch(&self) -> &Path {
        self.dir.path()
    }

    /// stowq's data directory.
    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn resident_mb(&self) -> Result<f64> {
        let status = self.proc("status")?;
        let line =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
    }

    /// The processor time that its present threads have used.
    pub fn cpu(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for task in fs::read_dir(format!("/proc/{}/task", self.id()))? {
            let stat = fs::read_to_string(task?.path().join("schedstat"))?;
            total += Duration::from_nanos(stat.split(' ').next().unwrap_or_default().parse()?);
        }
        Ok(total)
    }

    fn id(&self) -> u32 {
        self.process.as_ref().and_then(Child::id).unwrap_or_default()
    }

    fn proc(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{file}", self.id()))?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
