//! The offline tools: verifying a log, showing it, and saving what damage has left of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use serde::Serialize;

use super::recovery::{self, Recovered};
use crate::{
    model::{Error, Location, MAX_TIME_MS, Name, Reason, Result},
    state::{Effect, Store},
    storage::{Disk, Found, Frame, Journal, OsDisk, Reserve, SpaceConfig, place},
};

/// A salvage writes frames of about this size.
const FRAME_BYTES: usize = if cfg!(test) { 2 << 10 } else { 4 << 20 };

/// Told how many of how many bytes a pass over the log has done.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

#[derive(Debug, Default, Serialize)]
pub struct Damage {
    /// Begins with the file and the offset.
    pub damage: String,
    /// For a payload, the keys that hold it, each with the message's id if it has one.
    pub messages: Vec<(String, Option<String>)>,
    /// For lost frames, which no longer say what they changed: what their neighbours did.
    pub keys_nearby: BTreeSet<String>,
    /// The nearest frames with effects on either side.
    #[serde(skip)]
    neighbours: [Option<u64>; 2],
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub segments: usize,
    pub frames: u64,
    pub payloads: u64,
    /// What a crash leaves, and the next start puts right.
    pub notes: Vec<String>,
    pub damage: Vec<Damage>,
    /// Which of `damage` each damaged payload is, by segment and offset.
    #[serde(skip)]
    payload_damage: BTreeMap<(u32, u32), usize>,
}

#[derive(Debug, Default, Serialize)]
pub struct Salvaged {
    pub messages: u64,
    /// The keys that were made up for messages whose own was lost.
    pub renamed_keys: Vec<String>,
}

/// A log, opened to be read past any damage. Nothing in its directory is changed.
pub struct Inspection {
    found: Found,
    /// Of whole files.
    damage: Vec<Error>,
}

impl Report {
    fn add(&mut self, damage: impl ToString, before: Option<u64>) {
        let (damage, neighbours) = (damage.to_string(), [before, None]);
        self.damage.push(Damage { damage, neighbours, ..Damage::default() });
    }

    fn damage_at(&self, at: &Location) -> Option<usize> {
        self.payload_damage.get(&(at.segment, at.offset)).copied()
    }
}

impl Inspection {
    /// Also returns the lock that keeps a broker out of `dir`.
    pub fn of_dir(dir: &Path) -> Result<(Self, impl Sized + use<>)> {
        let disk = OsDisk::open_to_read(dir)?;
        Ok((Self::of(&disk)?, disk))
    }

    pub fn of(disk: &dyn Disk) -> Result<Self> {
        let mut damage = Vec::new();
        let found = Found::open_past_damage(disk, |error| {
            damage.push(error);
            Ok(())
        })?;
        if found.store().is_none() && damage.is_empty() {
            damage.push(Reason::Corrupt.because("log/ has no manifest and no segment"));
        }
        found.segments().iter().try_for_each(|segment| segment.file.forget_cache())?;
        Ok(Self { found, damage })
    }

    /// Shows `each` every frame, and every gap. Returns the size of the torn frame at the end.
    fn walk<E>(
        &self,
        progress: Progress,
        mut each: impl FnMut(Result<Frame>) -> Result<(), E>,
    ) -> Result<u32, E> {
        let mut frames = self.found.frames(0);
        let total = frames.bytes_left();
        while let Some(frame) = frames.read_past_damage() {
            each(frame)?;
            progress(total - frames.bytes_left(), total);
        }
        Ok(frames.end().torn_bytes)
    }

    /// Verifies every checksum. Only if it finds damage does it replay the log, to name the keys.
    pub fn verify(&self, progress: Progress) -> Result<Report> {
        let mut report = self.find_damage(progress)?;
        if !report.damage.is_empty() {
            self.replay(&mut report, progress)?;
        }
        Ok(report)
    }

    fn find_damage(&self, progress: Progress) -> Result<Report> {
        let mut report = Report { segments: self.found.segments().len(), ..Report::default() };
        self.damage.iter().for_each(|error| report.add(error, None));
        let (mut last_change, mut gaps) = (None, Vec::new());
        let torn_bytes = self.walk(progress, |frame| {
            let frame = frame.and_then(|frame| {
                Effect::of(&frame)
                    .try_for_each(|it| it.map(drop))
                    .map_err(|it| frame.corrupt(it))?;
                Ok(frame)
            });
            let Ok(frame) = frame.map_err(|error| report.add(error, last_change)) else {
                gaps.push(report.damage.len() - 1);
                return Ok::<_, Error>(());
            };
            if !frame.effects.is_empty() {
                last_change = Some(frame.id.index);
                gaps.drain(..).for_each(|gap| report.damage[gap].neighbours[1] = last_change);
            }
            report.frames += 1;
            report.payloads += frame.payloads.len() as u64;
            for at in self.found.damaged_payloads(&frame) {
                report.payload_damage.insert((at.segment, at.offset), report.damage.len());
                let place = place(at.segment, at.offset);
                report.add(format_args!("{place}: a payload fails its checksum"), None);
            }
            Ok(())
        })?;
        if torn_bytes > 0 {
            report.notes.push("the log ends in a torn frame, which no reply depended on".into());
        }
        if self.found.has_one_manifest_copy() {
            report.notes.push("one of the two copies in log/manifest fails its checksum".into());
        }
        Ok(report)
    }

    /// Replays what can be read, and adds to `report` the keys that its damage concerns.
    fn replay(&self, report: &mut Report, progress: Progress) -> Result<Store> {
        let mut gaps_beside = BTreeMap::<_, Vec<_>>::new();
        for (gap, damage) in report.damage.iter().enumerate() {
            let neighbours = damage.neighbours.into_iter().flatten();
            neighbours.for_each(|frame| gaps_beside.entry(frame).or_default().push(gap));
        }
        let mut store = Store::new(None);
        self.walk(progress, |frame| {
            // What is wrong with a frame has been reported already.
            if let Ok(frame) = frame {
                for gap in gaps_beside.get(&frame.id.index).into_iter().flatten() {
                    let keys = store.keys_changed_by(&frame);
                    report.damage[*gap].keys_nearby.extend(keys.iter().map(Name::to_text));
                }
                let _ = store.replay(&frame);
            }
            Ok::<_, Error>(())
        })?;
        for (at, key, id) in store.messages_at(|at| report.damage_at(at).is_some()) {
            let damage = report.damage_at(&at).expect("it was asked for");
            report.damage[damage].messages.push((key.to_text(), id));
        }
        Ok(store)
    }

    /// Shows `show` each frame as text: a line for itself, and one for each effect.
    pub fn dump<E>(&self, mut show: impl FnMut(String) -> Result<(), E>) -> Result<(), E> {
        let describe = |frame: Frame| {
            let time = UNIX_EPOCH + Duration::from_millis(frame.time_ms.min(MAX_TIME_MS));
            let (id, time) = (frame.id, humantime::format_rfc3339_millis(time));
            let mut text = format!("{}: frame {}, {time}", place(id.segment, id.offset), id.index);
            for effect in Effect::of(&frame) {
                text += &match effect {
                    Ok((effect, [])) => format!("\n  {effect:?}"),
                    Ok((effect, all @ [first, ..])) => {
                        let bytes: u32 = all.iter().map(|at| at.len).sum();
                        format!("\n  {effect:?} with {bytes} bytes at offset {}", first.offset)
                    }
                    Err(error) => format!("\n  {error}"),
                };
            }
            text
        };
        self.walk(&|_, _| {}, |frame| show(frame.map_or_else(|gap| gap.message, describe)))
            .map(drop)
    }

    /// Like `salvage`, into the new directory `dir`, which appears only once it is whole.
    pub fn salvage_to_dir(&self, dir: &Path, progress: Progress) -> Result<(Report, Salvaged)> {
        let dir = std::path::absolute(dir)?;
        let partial = dir.with_added_extension("partial");
        if let Some(taken) = [&dir, &partial].into_iter().find(|path| path.exists()) {
            return Err(Reason::InvalidArgument
                .because(format!("{} exists; remove it or choose another name", taken.display())));
        }
        let disk = Arc::new(OsDisk::open(&partial)?);
        let outcome = self.salvage(disk, SpaceConfig::default(), progress)?;
        fs::rename(&partial, &dir).map_err(Error::in_file(dir.display()))?;
        fs::File::open(dir.join(".."))?.sync_all()?;
        Ok(outcome)
    }

    /// Writes what can be saved, as a new log, to the empty `disk`.
    pub fn salvage(
        &self,
        disk: Arc<dyn Disk>,
        space: SpaceConfig,
        progress: Progress,
    ) -> Result<(Report, Salvaged)> {
        let mut report = self.find_damage(progress)?;
        let mut store = self.replay(&mut report, progress)?;
        let now_ms = super::engine::Clock::now_ms(&super::SystemClock);
        let Recovered { log, mut tail, .. } =
            recovery::recover(&disk, space, fastrand::u64(..), now_ms)?;
        let (mut durable, mut messages, total) = (0, 0, store.live_bytes());
        let mut write_all = |tail: &mut crate::storage::Tail| {
            while let Some(frame) = tail.next_to_write(durable, now_ms) {
                log.write(&frame).map_err(Error::in_file("writing the new log"))?;
                durable = frame.id.index;
            }
            progress(tail.written_bytes.min(total), total);
            Ok::<_, Error>(durable)
        };
        let is_sound = |at: &Location| report.damage_at(at).is_none();
        let renamed = store.salvage(is_sound, |effect, payload| {
            let bytes = payload.map(|at| self.found.read(at)).transpose()?;
            tail.claim(Reserve::Producer, bytes.as_ref().map_or(0, Vec::len), now_ms)?;
            if let Some((at, bytes)) = payload.zip(bytes) {
                tail.frame().add_payload(Some(at.checksum), |out| out.extend(bytes));
                messages += 1;
            }
            effect.encode(&mut tail.frame().effects);
            tail.end_transaction(now_ms);
            if tail.pending_bytes() >= FRAME_BYTES {
                write_all(&mut tail)?;
            }
            Ok(())
        })?;
        log.advance(0, write_all(&mut tail)?)?;
        let renamed_keys = renamed.iter().map(Name::to_text).collect();
        Ok((report, Salvaged { messages, renamed_keys }))
    }
}
