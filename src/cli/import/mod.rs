//! `stowq import`: copies keys from a running Redis.
//!
//! A key is copied into a draft, which is read back and compared with a second reading of Redis,
//! and only then gets its name. So a key that changes while it is read is never imported torn.

mod digest;
mod source;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tonic::{Code, Status};

use self::{
    digest::Digest,
    source::{Found, Redis},
};
use super::{
    args::End,
    client::{Client, explain},
    output::{Output, escape, note},
};
use crate::proto::{ExportRequest, FinishRequest, StageRequest, stage_request::Target};

/// How often a key that keeps changing is copied before the import gives up on it.
const TRIES: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The Redis to read: redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]
    #[arg(env = "STOWQ_IMPORT_URL", hide_env_values = true)]
    url: String,
    /// Only the keys that match this glob
    #[arg(long, value_name = "GLOB", default_value = "*")]
    pattern: String,
    /// Where the lists' producers push, which Redis does not record: left for LPUSH, right for RPUSH
    #[arg(long, value_name = "END", default_value = "left")]
    in_end: End,
    /// Say what would and would not come across, and write nothing
    #[arg(long)]
    dry_run: bool,
}

/// What became of a key.
enum Outcome {
    /// With the digest of what stowq now has.
    Copied(u128),
    Present(u128),
    WouldCopy,
    Skipped(&'static str),
    Failed(String),
}

struct Import<'a> {
    args: &'a Args,
    client: &'a Client,
    redis: Redis,
    progress: ProgressBar,
}

impl Args {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let mut redis = Redis::connect(&self.url)?;
        let keys = redis.scan(&self.pattern)?;
        for database in redis.other_databases() {
            note(format_args!(
                "{database} also has keys; end the URL with its number to copy them"
            ));
        }
        let style =
            ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} keys  {wide_msg}")?;
        let progress = ProgressBar::new(keys.len() as u64).with_style(style);
        let progress = progress.with_finish(ProgressFinish::AndClear);
        let mut import = Import { args: &self, client, redis, progress };

        let mut outcomes = BTreeMap::new();
        for found in keys {
            let outcome = import.key(&found).await.or_else(refusal)?;
            import.progress.suspend(|| report(out, &found, &outcome))?;
            import.progress.inc(1);
            outcomes.insert(found.key.clone(), (found, outcome));
        }
        if !self.dry_run {
            import.compare_again(&mut outcomes, out)?;
        }
        drop(import);
        self.sum_up(outcomes.values())
    }

    fn sum_up<'a>(&self, outcomes: impl Iterator<Item = &'a (Found, Outcome)>) -> Result<()> {
        let (mut counts, mut has_lists) = (BTreeMap::new(), false);
        for (found, outcome) in outcomes {
            *counts.entry(outcome.name()).or_insert(0) += 1;
            has_lists |=
                found.kind == "list" && matches!(outcome, Outcome::Copied(_) | Outcome::WouldCopy);
        }
        if has_lists && matches!(self.in_end, End::Left) {
            note(
                "lists count as filled by LPUSH; for one filled by RPUSH, set `policy KEY --in-end right`",
            );
        }
        let summary: Vec<_> =
            counts.iter().map(|(name, count)| format!("{count} {name}")).collect();
        let summary = if counts.is_empty() { "no key matches".into() } else { summary.join(", ") };
        ensure!(!counts.contains_key("failed"), summary);
        note(summary);
        Ok(())
    }
}

impl Import<'_> {
    async fn key(&mut self, found: &Found) -> Result<Outcome> {
        if !found.is_offered() {
            return Ok(Outcome::Skipped("stowq has no such type"));
        }
        let key = &found.key;
        if let Some(ours) = self.stored(key, None).await? {
            return Ok(match self.source(found)? == ours {
                true => Outcome::Present(ours),
                false => Outcome::taken(),
            });
        }
        let outcome = self.copy(found).await;
        if !self.args.dry_run && !matches!(outcome, Ok(Outcome::Copied(_))) {
            self.finish(key, None).await?;
        }
        outcome
    }

    async fn copy(&mut self, found: &Found) -> Result<Outcome> {
        for _ in 0..TRIES {
            let Some(draft) = self.stage(found).await? else {
                return Ok(Outcome::Skipped("it is gone from Redis"));
            };
            if self.args.dry_run {
                return Ok(Outcome::WouldCopy);
            }
            let theirs = self.source(found)?;
            if self.stored(&found.key, Some(draft)).await? == Some(theirs) {
                let named = self.finish(&found.key, Some(draft)).await?;
                return Ok(if named { Outcome::Copied(theirs) } else { Outcome::taken() });
            }
        }
        Ok(Outcome::Failed("it keeps changing in Redis; stop its clients and run again".into()))
    }

    /// Sends the key to a new draft, or in a dry run only to be checked.
    async fn stage(&mut self, found: &Found) -> Result<Option<u64>> {
        let mut reader = self.redis.open(found, End::field(Some(self.args.in_end)))?;
        let (mut draft, mut sent) = (None, 0);
        loop {
            let items = reader.page()?;
            // A stream exists even with nothing in it.
            if items.is_empty() && (draft.is_some() || found.kind != "stream") {
                return Ok(draft);
            }
            sent += items.len();
            let target = draft.map_or_else(|| Target::Begin(reader.head.clone()), Target::Draft);
            let target = (!self.args.dry_run).then_some(target);
            let request = StageRequest { key: found.key.clone(), target, items };
            draft = Some(self.client.import().stage(request).await?.get_ref().draft);
            let length = reader.length;
            self.progress.set_message(format!(
                "{} {}/{length}",
                escape(&found.key),
                length.min(sent)
            ));
        }
    }

    async fn finish(&self, key: &Bytes, draft: Option<u64>) -> Result<bool> {
        let request = FinishRequest { key: key.clone(), draft };
        Ok(self.client.import().finish(request).await?.get_ref().named)
    }

    /// The digest of the key in Redis.
    fn source(&mut self, found: &Found) -> Result<u128> {
        let mut reader = self.redis.open(found, 0)?;
        let mut digest = Digest::new(reader.head.clone());
        loop {
            match reader.page()? {
                items if items.is_empty() => return Ok(digest.finish()),
                items => digest.add(items),
            }
        }
    }

    /// The digest of the key in stowq, or of its `draft`, if there is one.
    async fn stored(&self, key: &Bytes, draft: Option<u64>) -> Result<Option<u128>> {
        let request = ExportRequest { key: key.clone(), draft };
        let mut replies = match self.client.import().export(request).await {
            Err(status) if status.code() == Code::NotFound => return Ok(None),
            replies => replies?.into_inner(),
        };
        let head = replies.message().await?.and_then(|first| first.head);
        let mut digest = Digest::new(head.unwrap_or_default());
        while let Some(reply) = replies.message().await? {
            digest.add(reply.items);
        }
        Ok(Some(digest.finish()))
    }

    /// The final comparison, which finds what Redis's clients did while other keys were copied.
    fn compare_again(
        &mut self,
        outcomes: &mut BTreeMap<Bytes, (Found, Outcome)>,
        out: &mut Output,
    ) -> Result<()> {
        for found in self.redis.scan(&self.args.pattern)? {
            if found.is_offered() && !outcomes.contains_key(&found.key) {
                let outcome = Outcome::Failed("it is new in Redis; run again".into());
                self.progress.suspend(|| report(out, &found, &outcome))?;
                outcomes.insert(found.key.clone(), (found, outcome));
            }
        }
        self.progress.reset();
        self.progress.set_message("comparing");
        for (found, outcome) in outcomes.values_mut() {
            self.progress.inc(1);
            let (Outcome::Copied(ours) | Outcome::Present(ours)) = *outcome else { continue };
            *outcome = match self.source(found) {
                Ok(theirs) if theirs == ours => continue,
                Ok(_) => Outcome::Failed(
                    "it has since changed in Redis; stop its clients, delete the copy, run again"
                        .into(),
                ),
                Err(error) => refusal(error)?,
            };
            self.progress.suspend(|| report(out, found, outcome))?;
        }
        Ok(())
    }
}

/// A refusal of one key does not stop the others. Any other error, such as an outage, does.
fn refusal(error: anyhow::Error) -> Result<Outcome> {
    let by_stowq = error.downcast_ref().is_some_and(|status: &Status| {
        matches!(status.code(), Code::InvalidArgument | Code::OutOfRange | Code::PermissionDenied)
    });
    let by_redis = error.downcast_ref().is_some_and(|it: &redis::RedisError| it.code().is_some());
    if by_stowq || by_redis { Ok(Outcome::Failed(explain(&error))) } else { Err(error) }
}

impl Outcome {
    fn taken() -> Self {
        Self::Failed("stowq has a different key of this name, which was left alone".into())
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Copied(_) => "copied",
            Self::Present(_) => "present",
            Self::WouldCopy => "to copy",
            Self::Skipped(_) => "skipped",
            Self::Failed(_) => "failed",
        }
    }
}

fn report(out: &mut Output, found: &Found, outcome: &Outcome) -> Result<()> {
    let note = match outcome {
        Outcome::Skipped(why) => why,
        Outcome::Failed(why) => &**why,
        _ if found.expires => "without its expiry",
        _ => "",
    };
    let (outcome, kind, key) = (outcome.name(), escape(found.kind.as_bytes()), escape(&found.key));
    if out.is_json() {
        out.line(serde_json::json!({"outcome": outcome, "type": kind, "key": key, "note": note}))
    } else {
        out.line([outcome, &kind, &key, &escape(note.as_bytes())].join("\t").trim_end_matches('\t'))
    }
}
