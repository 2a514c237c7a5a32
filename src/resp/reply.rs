//! Replies, written straight into one buffer. Stored messages are left as holes, to be filled
//! outside the lock.

use super::args::Refusal;
use crate::{
    model::{Location, Name, Position, Source},
    state::{Entry, Handed, Moved},
};

/// About what a message takes beside its payload, from being found to being sent.
const MESSAGE_OVERHEAD_BYTES: usize = 160;

/// The replies to a batch of requests.
#[derive(Default)]
pub struct Out {
    pub text: Vec<u8>,
    pub resp3: bool,
    pub(super) holes: Vec<Hole>,
    /// What the holes need, in order.
    pub(super) locations: Vec<Location>,
    pub(super) entries: Vec<Handed>,
    hole_bytes: usize,
    /// Its size before the reply that is being written.
    pub earlier_bytes: usize,
}

pub(super) struct Hole {
    /// Where in the text it is.
    pub at: usize,
    pub count: usize,
    pub shape: Shape,
    pub origin: Origin,
    pub resp3: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Body,
    /// An array of the key that it was popped from, and a body.
    KeyAndBody,
    Bodies,
    Entry,
    Entries,
    /// Entries, each with how long it was idle and how often it was delivered.
    Deliveries,
}

/// How messages were come by, which decides what becomes of one that is found damaged.
pub enum Origin {
    Read,
    Popped(Name),
    /// Into the list of this name.
    Moved(Name, Box<Moved>),
    Group(Source),
}

/// A point that replies can be taken back to.
#[derive(Clone, Copy)]
pub struct Mark([usize; 5]);

impl Out {
    pub fn new(resp3: bool) -> Self {
        Self { resp3, ..Self::default() }
    }

    /// About what it takes once its holes are filled.
    pub fn size(&self) -> usize {
        self.text.len() + self.hole_bytes
    }

    pub fn mark(&self) -> Mark {
        let Self { text, holes, locations, entries, hole_bytes, .. } = self;
        Mark([text.len(), holes.len(), locations.len(), entries.len(), *hole_bytes])
    }

    /// Replaces whatever follows `mark` by an error.
    pub fn refuse_from(
        &mut self,
        Mark([text, holes, locations, entries, bytes]): Mark,
        refusal: Refusal,
    ) {
        self.text.truncate(text);
        self.holes.truncate(holes);
        self.locations.truncate(locations);
        self.entries.truncate(entries);
        self.hole_bytes = bytes;
        self.error(refusal);
    }

    /// A line break in a word that it quotes must not end it early.
    pub fn error(&mut self, Refusal(text): Refusal) {
        self.line(b'-', text.replace(['\r', '\n'], " ").as_bytes());
    }

    #[inline]
    fn line(&mut self, kind: u8, content: &[u8]) {
        self.text.reserve(content.len() + 3);
        self.text.push(kind);
        self.text.extend_from_slice(content);
        self.text.extend_from_slice(b"\r\n");
    }

    #[inline]
    fn header(&mut self, kind: u8, number: impl itoa::Integer) {
        self.line(kind, itoa::Buffer::new().format(number).as_bytes());
    }

    pub fn status(&mut self, status: &str) {
        self.line(b'+', status.as_bytes());
    }

    pub fn ok(&mut self) {
        self.status("OK");
    }

    pub fn int(&mut self, number: impl itoa::Integer) {
        self.header(b':', number);
    }

    #[inline]
    pub fn bulk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.header(b'$', bytes.len());
        self.text.extend_from_slice(bytes);
        self.text.extend_from_slice(b"\r\n");
    }

    pub fn bulks(
        &mut self,
        items: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
    ) {
        let items = items.into_iter();
        self.array(items.len());
        items.for_each(|item| self.bulk(item));
    }

    /// Text for people to read.
    pub fn verbatim(&mut self, text: &str) {
        if !self.resp3 {
            return self.bulk(text);
        }
        self.header(b'=', text.len() + 4);
        self.text.extend_from_slice(format!("txt:{text}\r\n").as_bytes());
    }

    pub fn id(&mut self, id: Position) {
        let (mut ms, mut seq) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (ms, seq) = (ms.format(id.ms), seq.format(id.seq));
        self.header(b'$', ms.len() + 1 + seq.len());
        self.text.extend_from_slice(ms.as_bytes());
        self.line(b'-', seq.as_bytes());
    }

    pub fn ids(&mut self, ids: impl ExactSizeIterator<Item = Position>) {
        self.array(ids.len());
        ids.for_each(|id| self.id(id));
    }

    pub fn score(&mut self, score: f64) {
        with_score_text(score, |text| {
            if self.resp3 { self.line(b',', text.as_bytes()) } else { self.bulk(text) }
        });
    }

    pub fn null(&mut self) {
        self.text.extend_from_slice(if self.resp3 { b"_\r\n" } else { b"$-1\r\n" });
    }

    pub fn null_array(&mut self) {
        self.text.extend_from_slice(if self.resp3 { b"_\r\n" } else { b"*-1\r\n" });
    }

    /// Writes `value`, or a null if there is none.
    pub fn maybe<T>(&mut self, value: Option<T>, write: impl FnOnce(&mut Self, T)) {
        match value {
            Some(value) => write(self, value),
            None => self.null(),
        }
    }

    pub fn array(&mut self, len: usize) {
        self.header(b'*', len);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.resp3 { self.header(b'%', pairs) } else { self.array(2 * pairs) }
    }

    /// A name in a map. Its value is written next.
    pub fn field(&mut self, name: &str) -> &mut Self {
        self.bulk(name);
        self
    }

    pub fn set(&mut self, len: usize) {
        self.header(if self.resp3 { b'~' } else { b'*' }, len);
    }

    pub fn push(&mut self, len: usize) {
        self.header(if self.resp3 { b'>' } else { b'*' }, len);
    }

    fn hole(&mut self, shape: Shape, origin: Origin, count: usize) {
        self.holes.push(Hole { at: self.text.len(), count, shape, origin, resp3: self.resp3 });
    }

    fn need(&mut self, payload: Location) {
        self.hole_bytes += MESSAGE_OVERHEAD_BYTES + payload.len as usize;
        self.locations.push(payload);
    }

    /// Messages of a list.
    pub fn bodies(&mut self, shape: Shape, origin: Origin, payloads: &[Location]) {
        self.hole(shape, origin, payloads.len());
        payloads.iter().for_each(|payload| self.need(*payload));
    }

    /// Entries of a stream, on their way to a consumer.
    pub fn handed(
        &mut self,
        shape: Shape,
        origin: Origin,
        entries: impl ExactSizeIterator<Item = Handed>,
    ) {
        self.hole(shape, origin, entries.len());
        self.entries.reserve(entries.len());
        for entry in entries {
            entry.payload.into_iter().for_each(|payload| self.need(payload));
            self.entries.push(entry);
        }
    }

    /// Entries of a stream that were only looked at.
    pub fn entries(&mut self, shape: Shape, entries: &[Entry]) {
        self.handed(
            shape,
            Origin::Read,
            entries.iter().map(|entry| Handed::new(entry.position, entry.payload)),
        );
    }
}

/// Gives `use_text` the fewest digits that read back as `score`, laid out as Redis lays them out.
pub fn with_score_text(score: f64, use_text: impl FnOnce(&str)) {
    if score.fract() == 0.0 && score.abs() <= (i64::MAX / 2) as f64 {
        return use_text(itoa::Buffer::new().format(score as i64));
    }
    let scientific = format!("{score:e}");
    let Some((digits, exponent)) = scientific.split_once('e') else { return use_text(&scientific) };
    let exponent: i32 = exponent.parse().expect("it was just written");
    let decimals = digits.bytes().filter(u8::is_ascii_digit).count() as i32 - 1 - exponent;
    match (-7..7).contains(&decimals) || (decimals > 0 && exponent.abs() < 4) {
        true => use_text(&score.to_string()),
        false => use_text(&format!("{digits}e{exponent:+}")),
    }
}
