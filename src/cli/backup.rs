//! `stowq backup`.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};

use super::{client::Client, output::note};
use crate::proto::BackupRequest;

/// The last file to come. A broker refuses a log whose manifest it cannot read.
const MANIFEST: &str = "manifest";

#[derive(clap::Args)]
pub struct Args {
    /// The data directory to create. Until it is whole, it is DIR.partial
    dir: PathBuf,
}

impl Args {
    pub async fn run(self, client: &Client) -> Result<()> {
        let dir = std::path::absolute(self.dir.components().as_path())?;
        ensure!(!dir.exists(), "{} exists; name a new directory", dir.display());
        let (partial, parent) = (dir.with_added_extension("partial"), dir.parent().unwrap_or(&dir));
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        create_private(&partial).with_context(|| format!("cannot create {}", partial.display()))?;
        let received = tokio::select! {
            biased;
            _ = interrupt.recv() => Err(anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow!("terminated")),
            received = receive(client, &partial) => received,
        };
        let bytes = received
            .inspect_err(|_| drop(fs::remove_dir_all(&partial)))
            .context("no backup was made")?;
        fs::rename(&partial, &dir)?;
        File::open(parent)?.sync_all()?;
        note(format_args!("copied {} to {}", ByteSize(bytes), dir.display()));
        Ok(())
    }
}

fn create_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(dir)
}

/// Fills `dir` durably, and returns how many bytes came.
async fn receive(client: &Client, dir: &Path) -> Result<u64> {
    let log = dir.join("log");
    create_private(&log)?;
    // So that even under another name, what a killed backup leaves is no empty data directory.
    let mut file = Incoming::create(&log, MANIFEST, 0)?;
    file.write(b"This backup is not whole.\n")?;

    let mut replies = client.admin().backup(BackupRequest {}).await?.into_inner();
    let total_bytes = replies.message().await?.context("the broker sent nothing")?.total_bytes;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(total_bytes).with_style(style);
    while let Some(piece) = replies.message().await? {
        if piece.file != file.name {
            file.finish()?;
            file = Incoming::create(&log, &piece.file, piece.file_bytes)?;
        }
        file.write(&piece.data)?;
        progress.inc(piece.data.len() as u64);
    }
    ensure!(progress.position() == total_bytes, "the broker stopped sending before the end");
    file.finish()?;
    [&log, dir].into_iter().try_for_each(|dir| File::open(dir)?.sync_all())?;
    progress.finish_and_clear();
    Ok(total_bytes)
}

struct Incoming {
    name: String,
    file: File,
    left_bytes: u64,
}

impl Incoming {
    fn create(log: &Path, name: &str, size: u64) -> Result<Self> {
        let is_plain = Path::new(name).file_name().is_some_and(|last| last == name);
        ensure!(is_plain, "the broker sent {name:?}, which is not the name of a file");
        let mut options = OpenOptions::new();
        let file =
            options.write(true).create(true).truncate(true).mode(0o600).open(log.join(name))?;
        Ok(Self { name: name.into(), file, left_bytes: size })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.left_bytes = self.left_bytes.saturating_sub(bytes.len() as u64);
        self.file.write_all(bytes)
    }

    /// The zeros are written out, since a broker counts on a segment's space being its own.
    fn finish(mut self) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(self.left_bytes), &mut self.file)?;
        self.file.sync_all()
    }
}
