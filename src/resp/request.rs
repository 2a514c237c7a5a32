//! Requests as words in one buffer, and the parser that finds them as bytes arrive.

use std::ops::Range;

/// The longest inline request.
const MAX_LINE_BYTES: usize = 64 << 10;
/// The longest line that gives a length.
const MAX_HEADER_BYTES: usize = 24;
const MAX_WORDS: usize = 1 << 20;
/// The most requests that are found, and so run, at a time. Then others get their turn at the lock.
const MAX_REQUESTS: usize = if cfg!(test) { 3 } else { 2048 };

/// Whole requests, which share their storage, and after them perhaps the start of another.
#[derive(Default)]
pub struct Requests {
    pub bytes: Vec<u8>,
    words: Vec<Range<u32>>,
    /// For each whole request, how many words there are through its last.
    ends: Vec<u32>,
}

/// What is left of one request's words.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    bytes: &'a [u8],
    words: &'a [Range<u32>],
}

impl Requests {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// The requests from the one at `first` on.
    pub fn from(&self, first: usize) -> impl Iterator<Item = Args<'_>> {
        (first..self.len()).map(|at| self.get(at))
    }

    pub fn get(&self, at: usize) -> Args<'_> {
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        Args { bytes: &self.bytes, words: &self.words[start as usize..self.ends[at] as usize] }
    }

    pub fn push(&mut self, request: Args) {
        for word in request {
            let start = self.bytes.len() as u32;
            self.bytes.extend_from_slice(word);
            self.words.push(start..self.bytes.len() as u32);
        }
        self.ends.push(self.words.len() as u32);
    }

    /// About what it takes in RAM.
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.words) + size_of_val(&*self.ends)
    }
}

impl<'a> Args<'a> {
    pub fn get(&self, at: usize) -> Option<&'a [u8]> {
        self.words.get(at).map(|word| &self.bytes[word.start as usize..word.end as usize])
    }

    pub fn is_done(&self) -> bool {
        self.words.is_empty()
    }

    /// Takes the next `count` words, if there are so many.
    pub fn split_off(&mut self, count: usize) -> Option<Self> {
        Some(Self { words: self.words.split_off(..count)?, ..*self })
    }
}

impl<'a> Iterator for Args<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        self.split_off(1)?.get(0)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.words.len(), Some(self.words.len()))
    }
}

impl ExactSizeIterator for Args<'_> {}

/// Why nothing more can be read from a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// It completes the sentence "Protocol error: …".
    Protocol(String),
    /// A web page may be making a browser send commands in a request's body.
    Http,
}

fn malformed<T>(what: impl Into<String>) -> Result<T, Malformed> {
    Err(Malformed::Protocol(what.into()))
}

/// It goes on from where it stopped, so a request that trickles in is read once, and it allocates
/// only for words that have arrived, whatever lengths are announced.
#[derive(Default)]
pub struct Parser {
    pub requests: Requests,
    /// Where the unfinished request begins, and how far it has been understood.
    start: usize,
    at: usize,
    /// How many words it lacks, if it is an array.
    missing: usize,
}

impl Parser {
    /// Finds the requests that have become whole, each of up to `max_bytes`. Those before a
    /// malformed one are kept, and the next call meets it again.
    pub fn parse(&mut self, max_bytes: usize) -> Result<(), Malformed> {
        while self.requests.len() < MAX_REQUESTS
            && let Some(&first) = self.requests.bytes.get(self.start)
        {
            let is_whole =
                if first == b'*' { self.array(max_bytes)? } else { self.inline(max_bytes)? };
            if !is_whole {
                break;
            }
            let Requests { words, ends, .. } = &mut self.requests;
            if words.len() as u32 > ends.last().copied().unwrap_or(0) {
                ends.push(words.len() as u32);
            }
            self.start = self.at;
        }
        Ok(())
    }

    /// Drops the whole requests. A long backlog is not moved up for each few that leave it.
    pub fn discard(&mut self) {
        let (Requests { bytes, words, ends }, gone) = (&mut self.requests, self.start as u32);
        let is_backlog = ends.len() == MAX_REQUESTS && self.start < bytes.len() / 2;
        words.drain(..ends.last().copied().unwrap_or(0) as usize);
        ends.clear();
        if gone > 0 && !is_backlog {
            bytes.drain(..self.start);
            words.iter_mut().for_each(|word| *word = word.start - gone..word.end - gone);
            (self.start, self.at) = (0, self.at - self.start);
        }
    }

    fn array(&mut self, max_bytes: usize) -> Result<bool, Malformed> {
        let Requests { bytes, words, .. } = &mut self.requests;
        if self.at == self.start {
            let Some((count, next)) = header(bytes, self.at, "multibulk")? else {
                return Ok(false);
            };
            if count > MAX_WORDS as i64 {
                return malformed("invalid multibulk length");
            }
            (self.missing, self.at) = (count.max(0) as usize, next);
        }
        while self.missing > 0 {
            match bytes.get(self.at) {
                None => return Ok(false),
                Some(b'$') => {}
                Some(other) => {
                    return malformed(format!("expected '$', got '{}'", other.escape_ascii()));
                }
            }
            let Some((len, start)) = header(bytes, self.at, "bulk")? else { return Ok(false) };
            let Ok(len) = usize::try_from(len) else { return malformed("invalid bulk length") };
            if len.saturating_add(start + 2 - self.start) > max_bytes {
                return malformed(format!(
                    "invalid bulk length: this connection's requests are limited to {max_bytes} bytes"
                ));
            }
            match bytes.get(start + len..start + len + 2) {
                None => return Ok(false),
                Some(b"\r\n") => words.push(start as u32..(start + len) as u32),
                Some(_) => return malformed("a bulk string is not of the length given"),
            }
            (self.missing, self.at) = (self.missing - 1, start + len + 2);
        }
        Ok(true)
    }

    fn inline(&mut self, max_bytes: usize) -> Result<bool, Malformed> {
        let Requests { bytes, words, .. } = &mut self.requests;
        let newline = bytes[self.at..].iter().position(|byte| *byte == b'\n');
        self.at = newline.map_or(bytes.len(), |ahead| self.at + ahead);
        if self.at - self.start >= MAX_LINE_BYTES.min(max_bytes) {
            return malformed("too big inline request");
        }
        if newline.is_none() {
            return Ok(false);
        }
        let line = split_line(&bytes[self.start..self.at])?;
        if is_http(&line) {
            return Err(Malformed::Http);
        }
        // No word is longer than it was with its quotes and escapes.
        let mut end = self.start;
        for word in line {
            bytes[end..][..word.len()].copy_from_slice(&word);
            words.push(end as u32..(end + word.len()) as u32);
            end += word.len();
        }
        self.at += 1;
        Ok(true)
    }
}

/// The number on the line that begins at `at`, and where the next line begins.
#[inline]
fn header(bytes: &[u8], at: usize, what: &str) -> Result<Option<(i64, usize)>, Malformed> {
    let line = &bytes[at + 1..bytes.len().min(at + MAX_HEADER_BYTES)];
    match line.iter().position(|byte| *byte == b'\n') {
        None if line.len() + 1 < MAX_HEADER_BYTES => Ok(None),
        end => match end.and_then(|end| Some((integer(line[..end].strip_suffix(b"\r")?)?, end))) {
            Some((number, end)) => Ok(Some((number, at + end + 2))),
            None => malformed(format!("invalid {what} length")),
        },
    }
}

/// Reads a number that is written as Redis would write it.
#[inline]
pub fn integer(text: &[u8]) -> Option<i64> {
    let (digits, sign) = text.strip_prefix(b"-").map_or((text, 1), |digits| (digits, -1));
    if text != b"0" && !matches!(digits, [b'1'..=b'9', ..]) {
        return None;
    }
    digits.iter().try_fold(0i64, |number, digit| {
        let digit = digit.is_ascii_digit().then(|| i64::from(digit - b'0'))?;
        number.checked_mul(10)?.checked_add(sign * digit)
    })
}

fn is_http(line: &[Vec<u8>]) -> bool {
    const METHODS: [&str; 9] =
        ["GET", "HEAD", "PUT", "DELETE", "OPTIONS", "PATCH", "TRACE", "CONNECT", "PRI"];
    let begins =
        |word: &str| line.first().is_some_and(|first| first.eq_ignore_ascii_case(word.as_bytes()));
    let has_version = line.last().is_some_and(|last| last.starts_with(b"HTTP/"));
    begins("POST") || begins("Host:") || (has_version && METHODS.into_iter().any(begins))
}

/// The words of an inline request, where quotes work as they do in redis-cli.
fn split_line(mut line: &[u8]) -> Result<Vec<Vec<u8>>, Malformed> {
    let hex = |digits: [u8; 2]| {
        let [high, low] = digits.map(|digit| char::from(digit).to_digit(16));
        Some((high? * 16 + low?) as u8)
    };
    let mut words = Vec::new();
    while let rest @ [_, ..] = line.trim_ascii_start() {
        let (mut word, mut quote) = (Vec::new(), None);
        line = rest;
        while quote.is_some() || line.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
            let byte;
            (byte, line) = match (quote, line) {
                (None, [open @ (b'"' | b'\''), rest @ ..]) => {
                    quote = Some(*open);
                    (None, rest)
                }
                (Some(b'"'), [b'\\', b'x', high, low, rest @ ..])
                    if hex([*high, *low]).is_some() =>
                {
                    (hex([*high, *low]), rest)
                }
                (Some(b'"'), [b'\\', letter, rest @ ..]) => {
                    let known = b"nrtba".iter().position(|known| known == letter);
                    (Some(known.map_or(*letter, |at| b"\n\r\t\x08\x07"[at])), rest)
                }
                (Some(b'\''), [b'\\', b'\'', rest @ ..]) => (Some(b'\''), rest),
                (Some(open), [close, rest @ ..])
                    if open == *close && rest.first().is_none_or(u8::is_ascii_whitespace) =>
                {
                    quote = None;
                    (None, rest)
                }
                (_, [byte, rest @ ..]) if quote != Some(*byte) => (Some(*byte), rest),
                _ => return malformed("unbalanced quotes in request"),
            };
            word.extend(byte);
        }
        words.push(word);
    }
    Ok(words)
}

/// Every request in `input`, given to a parser `piece` bytes at a time, and how it ended.
#[cfg(any(test, fuzzing))]
pub fn parse_all(
    input: &[u8],
    piece: usize,
    max_bytes: usize,
) -> (Vec<Vec<Vec<u8>>>, Result<(), Malformed>) {
    let (mut parser, mut requests) = (Parser::default(), Vec::new());
    let end = input.chunks(piece).try_for_each(|piece| {
        parser.requests.bytes.extend_from_slice(piece);
        loop {
            let (parsed, found) = (parser.parse(max_bytes), parser.requests.len());
            requests.extend(parser.requests.from(0).map(|args| args.map(<[u8]>::to_vec).collect()));
            parser.discard();
            if found == 0 {
                return parsed;
            }
        }
    });
    (requests, end)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The requests with their words joined by `|`, then the error. Any split must give the same.
    fn parsed(input: &str) -> Vec<String> {
        let (requests, end) = parse_all(input.as_bytes(), usize::MAX, 64);
        for piece in 1..input.len() {
            assert_eq!(parse_all(input.as_bytes(), piece, 64), (requests.clone(), end.clone()));
        }
        let requests = requests.iter().map(|words| String::from_utf8(words.join(&b'|')).unwrap());
        requests.chain(end.err().map(|error| format!("{error:?}"))).collect()
    }

    #[test]
    fn arrays_and_lines_mix_and_empty_ones_are_passed_over() {
        let input = "*2\r\n$1\r\na\r\n$4\r\n\r\n*1\r\n\r\n*0\r\n*-1\r\nb  c\n*1\r\n$0\r\n\r\n*1\r\n$5\r\nha";
        assert_eq!(parsed(input), ["a|\r\n*1", "b|c", ""]);
    }

    #[test]
    fn a_backlog_comes_out_whole_and_in_order() {
        let requests = Vec::from_iter((0..20).map(|n| n.to_string()));
        assert_eq!(parsed(&(requests.join("\n") + "\n")), requests);
    }

    #[test]
    fn quotes_and_escapes_work_in_a_line() {
        let line = r#"a "b \x41\n\"\xZ" 'c\'\n' "" d"e f""#;
        assert_eq!(parsed(&format!("{line}\r\n")), ["a|b A\n\"xZ|c'\\n||de f"]);
    }

    #[test]
    fn what_is_malformed_is_named_after_the_requests_before_it() {
        for (input, what) in [
            ("*x\r\n", "invalid multibulk length"),
            ("*1048577\r\n", "invalid multibulk length"),
            ("*111111111111111111111111111", "invalid multibulk length"),
            ("*1\r\n+a\r\n", "expected '$', got '+'"),
            ("*1\r\n$-1\r\n", "invalid bulk length"),
            ("*1\r\n$1\na\r\n", "invalid bulk length"),
            ("*1\r\n$9223372036854775807\r\n", "limited to 64 bytes"),
            ("*1\r\n$1\r\nab\r\n", "not of the length given"),
            ("a \"b\n", "unbalanced quotes"),
            ("a 'b'c\n", "unbalanced quotes"),
            (&"a".repeat(64), "too big inline request"),
            ("GET / HTTP/1.1\r\nping\r\n", "Http"),
            ("POST /\r\nping\r\n", "Http"),
        ] {
            let parsed = parsed(&format!("ping\r\n{input}"));
            assert!(parsed.len() == 2 && parsed[1].contains(what), "{input:?} gave {parsed:?}");
        }
    }

    #[test]
    fn a_request_may_be_exactly_as_long_as_the_limit() {
        let request = |len| format!("*1\r\n${len}\r\n{}\r\n", "a".repeat(len));
        assert_eq!(request(53).len(), 64);
        assert_eq!(parsed(&request(53).repeat(2)), ["a".repeat(53), "a".repeat(53)]);
        assert!(parsed(&request(54))[0].contains("limited to 64 bytes"));
    }
}
