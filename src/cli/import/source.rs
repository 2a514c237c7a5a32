//! Reads a running Redis, a page at a time, with commands that change nothing.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use prost::Message;
use redis::{Cmd, Connection, FromRedisValue, InfoDict, Value, cmd};

use crate::proto::{
    KeyHead, KeyItem,
    key_head::{self, Kind as HeadKind},
    key_item::{self, Kind},
};

const TIMEOUT: Duration = Duration::from_secs(60);
const PAGE_ITEMS: usize = 1_000;
const PAGE_BYTES: usize = 1 << 20;

pub struct Redis(Connection);

/// A key that `SCAN` found.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Found {
    pub key: Bytes,
    /// As `TYPE` names it.
    pub kind: String,
    pub expires: bool,
}

impl Found {
    pub fn is_offered(&self) -> bool {
        matches!(&*self.kind, "list" | "zset" | "stream")
    }
}

/// What is left to read of a key.
enum Section {
    Elements { from: usize, length: usize },
    Members { from: usize, length: usize },
    Entries { from: String, last_id: String },
    Known(Kind),
    Pending { group: Bytes, from: String },
}

/// One reading of one key. Its end is fixed when it begins, so a busy key cannot prolong it.
pub struct Reader<'a> {
    redis: &'a mut Redis,
    key: &'a [u8],
    pub head: KeyHead,
    /// Its elements, members or entries.
    pub length: usize,
    /// The next is the last.
    sections: Vec<Section>,
    /// Adapts to the items' size, since Redis pages by count alone.
    page_items: usize,
}

/// A reply of names and values.
struct Record(HashMap<String, Value>);

impl Record {
    /// A field that older servers lack reads as nil.
    fn take<T: FromRedisValue>(&mut self, name: &str) -> Result<T> {
        T::from_redis_value(self.0.remove(name).unwrap_or(Value::Nil))
            .with_context(|| format!("Redis sent no usable {name}"))
    }

    fn records(&mut self, name: &str) -> Result<impl Iterator<Item = Self> + use<>> {
        Ok(self.take::<Vec<_>>(name)?.into_iter().map(Self))
    }
}

impl Redis {
    /// The URL may hold a password, so no error repeats it.
    pub fn connect(url: &str) -> Result<Self> {
        let client = redis::Client::open(url)
            .context("give the source as redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]")?;
        let address = client.get_connection_info().addr();
        let connection = client
            .get_connection_with_timeout(TIMEOUT)
            .with_context(|| format!("cannot use the Redis at {address}"))?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self(connection))
    }

    fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        command.query(&mut self.0).context("cannot read from Redis")
    }

    /// The other databases that hold keys, if the user may ask.
    pub fn other_databases(&mut self) -> BTreeSet<String> {
        let own = format!("db{}", redis::ConnectionLike::get_db(&self.0));
        let info = self.query::<InfoDict>(cmd("INFO").arg("keyspace"));
        info.iter().flat_map(|info| info.keys()).filter(|name| **name != own).cloned().collect()
    }

    pub fn scan(&mut self, pattern: &str) -> Result<BTreeSet<Found>> {
        let (mut found, mut cursor) = (BTreeSet::new(), 0u64);
        loop {
            let keys: Vec<Bytes>;
            (cursor, keys) =
                self.query(cmd("SCAN").arg((cursor, "MATCH", pattern, "COUNT", PAGE_ITEMS)))?;
            let mut questions = redis::pipe();
            for key in &keys {
                questions.cmd("TYPE").arg(&**key).cmd("PTTL").arg(&**key);
            }
            let answers: Vec<(String, i64)> = match keys.is_empty() {
                true => Vec::new(),
                false => questions.query(&mut self.0).context("cannot read from Redis")?,
            };
            let present = keys.into_iter().zip(answers).filter(|(_, (kind, _))| kind != "none");
            found.extend(present.map(|(key, (kind, ttl))| Found { key, kind, expires: ttl >= 0 }));
            if cursor == 0 {
                return Ok(found);
            }
        }
    }

    /// Begins to read a key whose type is offered.
    pub fn open<'a>(&'a mut self, found: &'a Found, in_end: i32) -> Result<Reader<'a>> {
        let key = &*found.key;
        let (kind, length, mut sections) = match &*found.kind {
            "list" => {
                let length = self.query(cmd("LLEN").arg(key))?;
                let sections = vec![Section::Elements { from: 0, length }];
                (HeadKind::List(key_head::List { in_end }), length, sections)
            }
            "zset" => {
                let length = self.query(cmd("ZCARD").arg(key))?;
                let sections = vec![Section::Members { from: 0, length }];
                (HeadKind::SortedSet(key_head::SortedSet {}), length, sections)
            }
            _ => self.open_stream(key)?,
        };
        sections.reverse();
        let head = KeyHead { kind: Some(kind) };
        Ok(Reader { redis: self, key, head, length, sections, page_items: 8 })
    }

    fn open_stream(&mut self, key: &[u8]) -> Result<(HeadKind, usize, Vec<Section>)> {
        let mut info = Record(self.query(cmd("XINFO").arg(("STREAM", key, "FULL", "COUNT", 1)))?);
        let length: usize = info.take("length")?;
        let head = key_head::Stream {
            last_id: info.take("last-generated-id")?,
            entries_added: info.take::<Option<_>>("entries-added")?.unwrap_or(length as u64),
            max_deleted_id: info.take::<Option<_>>("max-deleted-entry-id")?.unwrap_or("0-0".into()),
        };
        let mut sections =
            vec![Section::Entries { from: "-".into(), last_id: head.last_id.clone() }];
        for mut info in info.records("groups")? {
            let group: Bytes = info.take("name")?;
            sections.push(Section::Known(Kind::Group(key_item::Group {
                name: group.clone(),
                last_delivered_id: info.take("last-delivered-id")?,
                entries_read: info.take("entries-read")?,
            })));
            for mut info in info.records("consumers")? {
                let active_ms: Option<i64> = info.take("active-time")?;
                sections.push(Section::Known(Kind::Consumer(key_item::Consumer {
                    group: group.clone(),
                    name: info.take("name")?,
                    seen_ms: info.take("seen-time")?,
                    active_ms: active_ms.and_then(|ms| ms.try_into().ok()),
                })));
            }
            sections.push(Section::Pending { group, from: "-".into() });
        }
        Ok((HeadKind::Stream(head), length, sections))
    }
}

impl Reader<'_> {
    /// The next items, of about `PAGE_BYTES` in all, or none at the end.
    pub fn page(&mut self) -> Result<Vec<KeyItem>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while page.len() < PAGE_ITEMS
            && bytes < PAGE_BYTES
            && let Some(section) = self.sections.pop()
        {
            if let Section::Known(kind) = section {
                let item = KeyItem { kind: Some(kind) };
                bytes += item.encoded_len();
                page.push(item);
                continue;
            }
            let (items, rest) = self.fetch(section)?;
            self.sections.extend(rest.filter(|_| items.len() == self.page_items));
            let largest = items.iter().map(Kind::encoded_len).max().unwrap_or(1);
            self.page_items = (PAGE_BYTES / largest).clamp(1, PAGE_ITEMS.min(4 * self.page_items));
            self.sections.extend(items.into_iter().rev().map(Section::Known));
        }
        Ok(page)
    }

    /// The first items of `section`, and what would follow them.
    fn fetch(&mut self, section: Section) -> Result<(Vec<Kind>, Option<Section>)> {
        let (key, count) = (self.key, self.page_items);
        // Redis refuses a range that begins after the highest id.
        let after =
            |id: &String| Some(format!("({id}")).filter(|_| *id != format!("{0}-{0}", u64::MAX));
        Ok(match section {
            Section::Known(kind) => (vec![kind], None),
            Section::Elements { from, length } => {
                let to = from + count;
                let bodies: Vec<Bytes> =
                    self.redis.query(cmd("LRANGE").arg((key, from, to - 1)))?;
                let items = bodies.into_iter().map(Kind::Element).collect();
                (items, (to < length).then_some(Section::Elements { from: to, length }))
            }
            Section::Members { from, length } => {
                let to = from + count;
                let members: Vec<(Bytes, f64)> =
                    self.redis.query(cmd("ZRANGE").arg((key, from, to - 1, "WITHSCORES")))?;
                let items = members.into_iter().map(|(name, score)| {
                    Kind::Member(key_item::Member { name, score: Some(score) })
                });
                (items.collect(), (to < length).then_some(Section::Members { from: to, length }))
            }
            Section::Entries { from, last_id } => {
                let entries: Vec<(String, Vec<Bytes>)> =
                    self.redis.query(cmd("XRANGE").arg((key, from, &last_id, "COUNT", count)))?;
                let from = entries.last().and_then(|(id, _)| after(id));
                let items = entries
                    .into_iter()
                    .map(|(id, fields)| Kind::Entry(key_item::Entry { id, fields }));
                (items.collect(), from.map(|from| Section::Entries { from, last_id }))
            }
            Section::Pending { group, from } => {
                // Redis's clock stands still within a transaction, so idle times give exact times.
                let mut both = redis::pipe();
                both.atomic().cmd("TIME").cmd("XPENDING").arg((key, &*group, from, "+", count));
                type Row = (String, Option<Bytes>, i64, u64);
                let ((seconds, micros), rows): ((u64, u64), Vec<Row>) =
                    both.query(&mut self.redis.0).context("cannot read from Redis")?;
                let now_ms = seconds * 1000 + micros / 1000;
                let from = rows.last().and_then(|(id, ..)| after(id));
                let items = rows.into_iter().map(|(id, consumer, idle_ms, attempts)| {
                    // After XNACK an entry has no consumer, and is idle for -1.
                    let idle_ms = u64::try_from(idle_ms).ok();
                    Kind::Pending(key_item::Pending {
                        group: group.clone(),
                        id,
                        consumer: idle_ms.and(consumer),
                        attempts: attempts.try_into().unwrap_or(u32::MAX),
                        delivered_ms: idle_ms.map_or(0, |idle_ms| now_ms.saturating_sub(idle_ms)),
                    })
                });
                (items.collect(), from.map(|from| Section::Pending { group, from }))
            }
        })
    }
}
