//! Reading a command's arguments, and refusing them in Redis's words.

use std::{borrow::Cow, time::Duration};

use super::request::{Args, integer};
use crate::model::{End, Error, Glob, Limits, Position, Reason};

/// The text of an error reply, which begins with its code.
#[derive(Clone, Debug)]
pub struct Refusal(pub Cow<'static, str>);

pub type Outcome<T = ()> = Result<T, Refusal>;

pub const SYNTAX: Refusal = Refusal::new("ERR syntax error");
pub const NO_KEY: Refusal = Refusal::new("ERR no such key");
const NOT_INTEGER: Refusal = Refusal::new("ERR value is not an integer or out of range");
pub const NOT_ID: Refusal =
    Refusal::new("ERR Invalid stream ID specified as stream command argument");

impl Refusal {
    pub const fn new(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }

    pub fn arity(command: &str) -> Self {
        format!("ERR wrong number of arguments for '{command}' command").into()
    }
}

pub fn refuse<T>(text: impl Into<Cow<'static, str>>) -> Outcome<T> {
    Err(Refusal(text.into()))
}

impl From<String> for Refusal {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

/// Where Redis has the same error, clients may compare its whole text.
impl From<Error> for Refusal {
    fn from(Error { reason, message }: Error) -> Self {
        let code = match reason {
            Reason::WrongType => {
                return Self::new(
                    "WRONGTYPE Operation against a key holding the wrong kind of value",
                );
            }
            Reason::GroupExists => {
                return Self::new("BUSYGROUP Consumer Group name already exists");
            }
            Reason::GroupNotFound => "NOGROUP",
            Reason::Unauthenticated => "NOAUTH",
            Reason::PermissionDenied => "NOPERM",
            Reason::InvalidArgument | Reason::KeyNotFound | Reason::OutOfRange => "ERR",
            other => other.as_str(),
        };
        format!("{code} {message}").into()
    }
}

/// A user's word, as an error may quote it.
pub fn shown(word: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&word[..word.len().min(128)])
}

pub fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

pub fn int(word: &[u8]) -> Outcome<i64> {
    integer(word).ok_or(NOT_INTEGER)
}

pub fn glob(word: &[u8]) -> Outcome<Glob<'_>> {
    Limits::check_name("pattern", word)?;
    Ok(Glob(word))
}

/// Any float but NaN. One too large or too small to hold becomes infinity or zero.
pub fn lenient_float(word: &[u8]) -> Option<f64> {
    str::from_utf8(word).ok()?.parse().ok().filter(|number: &f64| !number.is_nan())
}

/// A float that is held without becoming infinity or zero.
pub fn float(word: &[u8]) -> Outcome<f64> {
    let mut digits = word.iter().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e'));
    let is_held = |number: &f64| {
        (number.is_finite() && *number != 0.0) || !digits.any(|byte| (b'1'..=b'9').contains(byte))
    };
    lenient_float(word).filter(is_held).ok_or(Refusal::new("ERR value is not a valid float"))
}

/// `ms-seq`, or a bare `ms` with `default_seq`.
pub fn id_or(word: &[u8], default_seq: u64) -> Outcome<Position> {
    str::from_utf8(word).ok().and_then(|text| Position::parse(text, default_seq)).ok_or(NOT_ID)
}

pub fn id(word: &[u8]) -> Outcome<Position> {
    id_or(word, 0)
}

/// Like [`id_or`], where `-` and `+` are the lowest and the highest.
pub fn extreme_or_id(word: &[u8], default_seq: u64) -> Outcome<Position> {
    match word {
        b"-" => Ok(Position::MIN),
        b"+" => Ok(Position::MAX),
        _ => id_or(word, default_seq),
    }
}

/// The id at one `end` of a range, which `(` leaves out.
pub fn id_bound(word: &[u8], end: End) -> Outcome<Position> {
    let (seq, step, name) = if end == End::Left { (0, 1, "start") } else { (u64::MAX, -1, "end") };
    let Some(excluded) = word.strip_prefix(b"(") else { return extreme_or_id(word, seq) };
    let next = id_or(excluded, seq)?.step(step);
    next.ok_or_else(|| format!("ERR invalid {name} ID for the interval").into())
}

/// No time at all stands for no limit.
fn timeout(ms: i64, now_ms: u64) -> Outcome<Duration> {
    match ms {
        ..0 => refuse("ERR timeout is negative"),
        0 => Ok(Duration::MAX),
        _ if ms.checked_add_unsigned(now_ms).is_none() => refuse("ERR timeout is out of range"),
        _ => Ok(Duration::from_millis(ms as u64)),
    }
}

pub fn timeout_in_seconds(word: &[u8], now_ms: u64) -> Outcome<Duration> {
    let seconds =
        lenient_float(word).ok_or(Refusal::new("ERR timeout is not a float or out of range"))?;
    timeout((seconds * 1000.0).ceil() as i64, now_ms)
}

/// Each of these takes what it reads. A word that is not there is a syntax error.
impl<'a> Args<'a> {
    pub fn word(&mut self) -> Outcome<&'a [u8]> {
        self.next().ok_or(SYNTAX)
    }

    pub fn words<const N: usize>(&mut self) -> Outcome<[&'a [u8]; N]> {
        let words = self.split_off(N).ok_or(SYNTAX)?;
        Ok(std::array::from_fn(|at| words.get(at).unwrap_or_default()))
    }

    /// Takes the next word if it is `keyword`.
    pub fn flag(&mut self, keyword: &str) -> bool {
        self.option(keyword, 0)
    }

    /// Takes the next word if it is `keyword` and at least `values` words follow it.
    pub fn option(&mut self, keyword: &str, values: usize) -> bool {
        self.len() > values
            && self.get(0).is_some_and(|word| is(word, keyword))
            && self.next().is_some()
    }

    /// Takes the next word if it is one of the keywords.
    pub fn choice<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|(keyword, _)| self.flag(keyword)).map(|(_, value)| *value)
    }

    pub fn int(&mut self) -> Outcome<i64> {
        int(self.word()?)
    }

    /// A number of at least `min`. Anything else gets the `refusal`.
    pub fn int_from(&mut self, min: i64, refusal: &'static str) -> Outcome<i64> {
        integer(self.word()?).filter(|number| *number >= min).ok_or(Refusal::new(refusal))
    }

    /// A number, where only one below zero gets the `refusal`.
    pub fn unsigned(&mut self, refusal: &'static str) -> Outcome<u64> {
        self.int()?.try_into().or(refuse(refusal))
    }

    /// A number that can be negated.
    pub fn signed(&mut self) -> Outcome<i64> {
        match self.int()? {
            i64::MIN => refuse(format!(
                "ERR value is out of range, value must between {} and {}",
                -i64::MAX,
                i64::MAX
            )),
            number => Ok(number),
        }
    }

    /// The count that may follow a pop's key.
    pub fn pop_count(&mut self) -> Outcome<Option<usize>> {
        let count = (!self.is_done())
            .then(|| self.int_from(0, "ERR value is out of range, must be positive"));
        Ok(count.transpose()?.map(|count| count as usize))
    }

    pub fn timeout_in_ms(&mut self, now_ms: u64) -> Outcome<Duration> {
        timeout(self.int_from(i64::MIN, "ERR timeout is not an integer or out of range")?, now_ms)
    }

    /// Refuses any words that are left.
    pub fn finish(&self) -> Outcome {
        if self.is_done() { Ok(()) } else { Err(SYNTAX) }
    }
}
