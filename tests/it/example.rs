//! `examples/fire_and_forget.rs`.

use std::{path::Path, process::Command};

#[test]
fn the_channel_misses_what_the_group_keeps_as_the_manual_shows() {
    let example = Path::new(env!("CARGO_BIN_EXE_stowq")).with_file_name("examples/fire_and_forget");
    let output = Command::new(example).output().expect("`cargo build --examples` builds it");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.ends_with("channel: 1 2 5 6\nThrough the group:   1 2 3 4 5 6\n"), "{printed}");
    assert!(include_str!("../../docs/guarantees.md").contains(&printed));
}
