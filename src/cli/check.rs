//! `stowq check`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::output::{Output, note};
use crate::broker::check::{Damage, Inspection, Report, Salvaged};

#[derive(clap::Args)]
pub struct Args {
    /// A data directory or a backup, which no broker is using
    dir: PathBuf,
    /// Also write what can be saved to this new directory
    #[arg(long, value_name = "NEW_DIR")]
    salvage: Option<PathBuf>,
    /// Print every frame and its effects instead
    #[arg(long, conflicts_with_all = ["salvage", "json"])]
    dump: bool,
}

impl Args {
    pub fn run(self, mut out: Output) -> Result<()> {
        super::serve::raise_file_limit()?;
        let (inspection, _lock) = Inspection::of_dir(&self.dir)?;
        if self.dump {
            return inspection.dump(|frame| out.line(frame));
        }
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style);
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let outcome = match &self.salvage {
            Some(dir) => inspection.salvage_to_dir(dir, &progress).map(|(a, b)| (a, Some(b))),
            None => inspection.verify(&progress).map(|report| (report, None)),
        };
        bar.finish_and_clear();
        let (report, salvaged) = outcome?;
        if out.is_json() {
            out.line(json!({ "check": report, "salvage": salvaged }))?;
        } else {
            print(&report, salvaged.as_ref(), &mut out)?;
        }
        ensure!(
            report.damage.is_empty() || salvaged.is_some(),
            "{} is damaged; restore a backup, or save the rest with --salvage NEW_DIR",
            self.dir.display()
        );
        Ok(())
    }
}

fn print(report: &Report, salvaged: Option<&Salvaged>, out: &mut Output) -> Result<()> {
    report.notes.iter().for_each(note);
    for Damage { damage, messages, keys_nearby, .. } in &report.damage {
        out.line(damage)?;
        for (key, id) in messages {
            let which = id.as_ref().map_or("a message".into(), |id| format!("message {id:?}"));
            out.line(format_args!("  it is {which} of the key {key:?}"))?;
        }
        if !keys_nearby.is_empty() {
            let keys = Vec::from_iter(keys_nearby);
            out.line(format_args!("  any key may be affected; those written around it: {keys:?}"))?;
        }
    }
    let Report { segments, frames, payloads, damage, .. } = report;
    let verdict = match damage.len() {
        0 => "no damage".into(),
        places => format!("damaged places: {places}"),
    };
    out.line(format_args!(
        "segments: {segments}, frames: {frames}, payloads: {payloads}, {verdict}"
    ))?;
    let Some(Salvaged { messages, renamed_keys }) = salvaged else { return Ok(()) };
    for key in renamed_keys {
        out.line(format_args!("messages whose key was lost are now under {key:?}"))?;
    }
    out.line(format_args!("messages saved: {messages}"))
}
