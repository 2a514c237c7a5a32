//! Power cuts and full disks, on an ext4 image that the test makes and mounts. These need root.

use std::{
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use tempfile::TempDir;

use super::{SMALL_SEGMENTS, setting, space, survive};
use crate::harness::Broker;

const EXT4_IOC_SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
const NO_LOG_FLUSH: u32 = 2;

/// A file system on a loop device. Declare it before its broker, so that it is dropped after.
struct Volume {
    scratch: TempDir,
    device: String,
}

fn run(program: &str, args: &[&dyn AsRef<std::ffi::OsStr>]) -> String {
    let output = Command::new(program).args(args).output().expect(program);
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

impl Volume {
    fn new(bytes: u64) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let image = scratch.path().join("image");
        fs::File::create(&image).unwrap().set_len(bytes).unwrap();
        run("mkfs.ext4", &[&"-q", &"-b4096", &"-m0", &image]);
        let volume = Self { device: run("losetup", &[&"--find", &"--show", &image]), scratch };
        fs::create_dir(volume.path()).unwrap();
        run("mount", &[&volume.device, &volume.path()]);
        volume
    }

    fn path(&self) -> PathBuf {
        self.scratch.path().join("mount")
    }

    fn broker(&self, args: &[&str]) -> Broker {
        let mut broker = Broker::stopped(args);
        broker.data_dir = self.path().join("data");
        broker.restart();
        broker
    }

    /// Loses whatever has not reached the device, the journal's open transaction included.
    fn cut_power(&self) {
        let mount = fs::File::open(self.path()).unwrap();
        let own = fs::metadata(&self.device).unwrap().rdev();
        assert_eq!(mount.metadata().unwrap().dev(), own, "that is not this test's file system");
        // SAFETY: this request reads one `u32` through its pointer.
        #[allow(unsafe_code)]
        unsafe { ioctl(&mount, Setter::<EXT4_IOC_SHUTDOWN, u32>::new(NO_LOG_FLUSH)) }.unwrap();
        drop(mount);
        run("umount", &[&self.path()]);
        run("mount", &[&self.device, &self.path()]);
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(self.path()).status();
        let _ = Command::new("losetup").args(["--detach", &self.device]).status();
    }
}

/// Takes every free block, as another program might.
fn hog(path: &Path) {
    let mut file = fs::OpenOptions::new().create(true).append(true).open(path).unwrap();
    for _ in 0..2 {
        while file.write_all(&[1; 4096]).is_ok() {}
        file.sync_all().unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_power_cut_loses_what_was_not_synced() {
    let volume = Volume::new(16 << 20);
    let path = volume.path().join("file");
    fs::write(&path, "synced").unwrap();
    fs::File::open(&path).unwrap().sync_all().unwrap();
    fs::OpenOptions::new().write(true).open(&path).unwrap().write_all(b"cached").unwrap();
    volume.cut_power();
    assert_eq!(fs::read_to_string(path).unwrap(), "synced");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root"]
async fn power_cuts_under_load_lose_nothing_and_bring_nothing_back() {
    let volume = Volume::new(256 << 20);
    let mut broker = volume.broker(SMALL_SEGMENTS);
    survive(&mut broker, setting("STOWQ_POWER_CUTS", 15), |_, _| volume.cut_power()).await;
}

/// nats-server issue 7654.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root"]
async fn a_full_file_system_refuses_producers_drains_and_recovers_unaided() {
    let volume = Volume::new(24 << 20);
    let mut broker = volume.broker(&[]);
    let stored = space::fill(&broker).await;
    space::drain(&broker, stored).await;

    let stored = space::fill(&broker).await;
    hog(&volume.path().join("hog"));
    broker.kill();
    volume.cut_power();
    broker.restart();
    hog(&volume.path().join("hog"));
    space::drain(&broker, stored).await;
    space::fill(&broker).await;
    broker.stop();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root"]
async fn power_cuts_on_a_full_file_system_lose_nothing_and_bring_nothing_back() {
    let volume = Volume::new(24 << 20);
    let mut broker = volume.broker(&[]);
    space::fill(&broker).await;
    space::consume(&broker, 768).await;
    survive(&mut broker, setting("STOWQ_POWER_CUTS", 15) / 3, |_, _| volume.cut_power()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root"]
async fn the_index_of_tiny_messages_does_not_keep_a_file_system_full() {
    let volume = Volume::new(16 << 20);
    let mut broker = volume.broker(&[]);
    space::fill_and_drain_tiny_messages(&broker).await;
    space::fill(&broker).await;
    broker.stop();
}
