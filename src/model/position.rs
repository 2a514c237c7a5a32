//! Places in a sequence.

use std::{fmt, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

/// A 128-bit place in a sequence. In a stream it is the entry's id, `ms-seq`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub ms: u64,
    pub seq: u64,
}

/// The positions between two bounds. It is empty if they are the wrong way round.
pub type Span = RangeInclusive<Position>;

impl Position {
    pub const MIN: Self = Self::new(0, 0);
    pub const MAX: Self = Self::new(u64::MAX, u64::MAX);
    pub const ALL: Span = Self::MIN..=Self::MAX;
    pub const NONE: Span = Self::MAX..=Self::MIN;

    pub const fn new(ms: u64, seq: u64) -> Self {
        Self { ms, seq }
    }

    /// The position `steps` away, if there is one.
    pub fn step(self, steps: i64) -> Option<Self> {
        let whole =
            (u128::from(self.ms) << 64 | u128::from(self.seq)).checked_add_signed(steps.into())?;
        Some(Self::new((whole >> 64) as u64, whole as u64))
    }

    pub fn only(self) -> Span {
        self..=self
    }

    pub fn above(self) -> Span {
        self.step(1).map_or(Self::NONE, |next| next..=Self::MAX)
    }

    pub fn below(self) -> Span {
        self.step(-1).map_or(Self::NONE, |previous| Self::MIN..=previous)
    }

    /// Reads `ms-seq`, or a bare `ms` with `default_seq`.
    pub fn parse(text: &str, default_seq: u64) -> Option<Self> {
        Some(match text.split_once('-') {
            Some((ms, seq)) => Self::new(ms.parse().ok()?, seq.parse().ok()?),
            None => Self::new(text.parse().ok()?, default_seq),
        })
    }

    /// `ms-seq`, made without the formatting machinery, since every appended entry needs one.
    pub fn to_text(self) -> String {
        let (mut ms, mut seq) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (ms, seq) = (ms.format(self.ms), seq.format(self.seq));
        String::with_capacity(ms.len() + 1 + seq.len()) + ms + "-" + seq
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_text())
    }
}
