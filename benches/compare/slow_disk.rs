//! stowq on a disk that syncs as slowly as a cloud volume. More clients must mean more messages.

use std::{io, path::Path, sync::Arc, thread, time::Duration};

use anyhow::Result;
use stowq::{
    Config,
    cli::bench::{
        driver::{Kind, Place},
        workload::{Until, fill},
    },
    disk::{Disk, File, Table},
};

use crate::{
    Bench,
    report::{Goal, Sample},
    server::{Contender, Server},
    throughput::load,
};

const SYNC_DELAY: Duration = Duration::from_millis(3);

pub async fn run(bench: &Bench) {
    let climb = async |server: &mut Server| {
        let mut samples: Vec<Sample> = Vec::new();
        for (clients, batch) in [(1, 1), (8, 1), (64, 1), (512, 1), (64, 100), (512, 100)] {
            let place = Place::new(Kind::Stream, format!("{clients}x{batch}"));
            let until = Until::Elapsed(bench.options.duration);
            let outcome = fill(&server.target(), &place, load(clients, batch), until).await?;
            let row = format!("append with {SYNC_DELAY:?} added to a sync, {clients} × {batch}");
            let fewer_clients = samples.last().map(|sample| Goal::Bound(sample.value));
            samples.push(Sample::rate(row, &outcome).goal(fewer_clients));
        }
        Ok(samples)
    };
    bench.compare("steady/slow-disk", &[Contender::SlowDisk], climb).await;
}

#[tokio::main]
pub async fn serve(dir: &Path) -> Result<()> {
    let server = stowq::Server::start_on(Config::new(dir), |disk| Arc::new(Slow(disk))).await?;
    println!("slow ready grpc={}", server.grpc_address());
    server.halted().await;
    Ok(server.stop().await?)
}

struct Slow<T: ?Sized>(Arc<T>);

/// Passes these methods on unchanged.
macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $result { self.0.$name($($arg),*) })*
    };
}

impl Disk for Slow<dyn Disk> {
    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Slow(self.0.create(name)?)))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Slow(self.0.open(name)?)))
    }

    fn sync_dir(&self) -> io::Result<()> {
        thread::sleep(SYNC_DELAY);
        self.0.sync_dir()
    }

    forward! {
        list() -> io::Result<Vec<String>>;
        rename(from: &str, to: &str) -> io::Result<()>;
        remove(name: &str) -> io::Result<()>;
        free_bytes() -> io::Result<u64>;
        open_table() -> io::Result<Box<dyn Table>>;
        remove_table() -> io::Result<()>;
    }
}

impl File for Slow<dyn File> {
    fn sync(&self) -> io::Result<()> {
        thread::sleep(SYNC_DELAY);
        self.0.sync()
    }

    forward! {
        read_at(buffer: &mut [u8], offset: u64) -> io::Result<()>;
        read_cached_at(buffer: &mut [u8], offset: u64) -> bool;
        write_at(bytes: &[u8], offset: u64) -> io::Result<()>;
        forget_cache() -> io::Result<()>;
        size() -> io::Result<u64>;
        resize(size: u64) -> io::Result<()>;
    }
}
