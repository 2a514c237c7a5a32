//! The driver for the Redis protocol (RESP2). It reads replies in place, and builds no values.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::driver::{Driver, GROUP, Kind, Place, Sink, WAIT, random_due_ms};

pub struct Resp {
    socket: TcpStream,
    consumer: String,
    output: Vec<u8>,
    input: Vec<u8>,
    /// How much of `input` has been parsed.
    parsed: usize,
}

enum Token {
    Array(usize),
    Bulk(Range<usize>),
    Integer(u64),
    Other,
}

impl Resp {
    pub async fn connect(address: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).await;
        let socket = socket.with_context(|| format!("no server answers at {address}"))?;
        socket.set_nodelay(true)?;
        let consumer = fastrand::u32(..).to_string();
        Ok(Self { socket, consumer, output: Vec::new(), input: Vec::new(), parsed: 0 })
    }

    /// Queues a command.
    pub fn command(&mut self, words: &[&[u8]]) {
        header(&mut self.output, b'*', words.len());
        words.iter().for_each(|word| bulk(&mut self.output, word));
    }

    /// Sends what is queued and reads so many replies. `sink` sees each bulk string with its place
    /// among those of its reply. Returns the sum of the integers.
    pub async fn replies(
        &mut self,
        count: usize,
        mut sink: impl FnMut(usize, &[u8]),
    ) -> Result<u64> {
        self.socket.write_all(&self.output).await?;
        self.output.clear();
        let mut sum = 0u64;
        for _ in 0..count {
            let (mut tokens, mut place) = (1, 0);
            while tokens > 0 {
                match self.token()? {
                    None => {
                        self.read().await?;
                        continue;
                    }
                    Some(Token::Array(length)) => tokens += length,
                    Some(Token::Bulk(range)) => {
                        sink(place, &self.input[range]);
                        place += 1;
                    }
                    Some(Token::Integer(value)) => sum = sum.wrapping_add(value),
                    Some(Token::Other) => {}
                }
                tokens -= 1;
            }
        }
        Ok(sum)
    }

    /// Runs one command, given as words with spaces between.
    pub async fn call(&mut self, line: &str) -> Result<u64> {
        self.command(&line.split(' ').map(str::as_bytes).collect::<Vec<_>>());
        self.replies(1, |_, _| {}).await
    }

    async fn read(&mut self) -> Result<()> {
        self.input.drain(..std::mem::take(&mut self.parsed));
        self.input.reserve(64 << 10);
        ensure!(
            self.socket.read_buf(&mut self.input).await? > 0,
            "the server closed the connection"
        );
        Ok(())
    }

    /// The next token, if all of it has arrived.
    fn token(&mut self) -> Result<Option<Token>> {
        let input = &self.input[self.parsed..];
        let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
        let mut next = self.parsed + end + 1;
        let number = |digits: &[u8]| {
            digits
                .iter()
                .try_fold(0u64, |number, &digit| {
                    number.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
                })
                .context("the server sent a bad number")
        };
        let token = match input[..end].trim_ascii_end() {
            [b'+', ..] | [b'*' | b'$' | b':', b'-', ..] => Token::Other,
            [b':', digits @ ..] => Token::Integer(number(digits)?),
            [b'*', digits @ ..] => Token::Array(u32::try_from(number(digits)?)? as usize),
            [b'$', digits @ ..] => {
                let range = next..next + u32::try_from(number(digits)?)? as usize;
                next = range.end + 2;
                if next > self.input.len() {
                    return Ok(None);
                }
                Token::Bulk(range)
            }
            line => bail!("the server said {}", line.escape_ascii()),
        };
        self.parsed = next;
        Ok(Some(token))
    }
}

fn header(output: &mut Vec<u8>, kind: u8, length: usize) {
    output.push(kind);
    output.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    output.extend_from_slice(b"\r\n");
}

fn bulk(output: &mut Vec<u8>, word: &[u8]) {
    header(output, b'$', word.len());
    output.extend_from_slice(word);
    output.extend_from_slice(b"\r\n");
}

impl Resp {
    async fn read_group(
        &mut self,
        key: &str,
        max: usize,
        wait: bool,
        sink: Sink<'_>,
    ) -> Result<()> {
        let block = if wait { format!(" BLOCK {}", WAIT.as_millis()) } else { String::new() };
        let read = format!(
            "XREADGROUP GROUP {GROUP} {} COUNT {max}{block} STREAMS {key} >",
            self.consumer
        );
        self.command(&read.split(' ').map(str::as_bytes).collect::<Vec<_>>());
        let (mut ids, mut count) = (Vec::with_capacity(32 * max), 0);
        // The key comes first, then each entry's id, field name and body.
        self.replies(1, |place, word| match place % 3 {
            1 => {
                bulk(&mut ids, word);
                count += 1;
            }
            0 if place > 0 => sink(word),
            _ => {}
        })
        .await?;
        if count > 0 {
            header(&mut self.output, b'*', 3 + count);
            ["XACK", key, GROUP].iter().for_each(|word| bulk(&mut self.output, word.as_bytes()));
            self.output.append(&mut ids);
            self.replies(1, |_, _| {}).await?;
        }
        Ok(())
    }
}

#[tonic::async_trait(?Send)]
impl Driver for Resp {
    async fn send(&mut self, to: &Place, bodies: &[Bytes]) -> Result<()> {
        let (mut name, mut digits) = (to.key.clone(), itoa::Buffer::new());
        for body in bodies {
            if to.keys > 1 {
                to.name(fastrand::u32(..to.keys), &mut name);
            }
            let key = name.as_bytes();
            match to.kind {
                Kind::Stream => self.command(&[b"XADD", key, b"*", b"body", body]),
                Kind::List => self.command(&[b"LPUSH", key, body]),
                Kind::Channel => self.command(&[b"PUBLISH", key, body]),
                Kind::Delayed => {
                    self.command(&[b"ZADD", key, digits.format(random_due_ms()).as_bytes(), body]);
                }
            }
        }
        self.replies(bodies.len(), |_, _| {}).await.map(drop)
    }

    async fn create_group(&mut self, at: &Place) -> Result<()> {
        self.call(&format!("XGROUP CREATE {} {GROUP} 0 MKSTREAM", at.key)).await.map(drop)
    }

    async fn subscribe(&mut self, to: &Place) -> Result<()> {
        self.call(&format!("SUBSCRIBE {}", to.key)).await.map(drop)
    }

    async fn take(&mut self, from: &Place, max: usize, wait: bool, sink: Sink<'_>) -> Result<()> {
        let pop: &[u8] = match from.kind {
            Kind::Stream => return self.read_group(&from.key, max, wait, sink).await,
            Kind::List => b"RPOP",
            Kind::Delayed => b"ZPOPMIN",
            Kind::Channel => {
                for _ in 0..max {
                    // Each is "message", the channel and the body.
                    self.replies(1, |place, word| {
                        if place == 2 {
                            sink(word)
                        }
                    })
                    .await?;
                    if self.parsed == self.input.len() {
                        break;
                    }
                }
                return Ok(());
            }
        };
        (0..max).for_each(|_| self.command(&[pop, from.key.as_bytes()]));
        self.replies(max, |place, word| {
            if place == 0 {
                sink(word)
            }
        })
        .await
        .map(drop)
    }

    async fn length(&mut self, of: &Place) -> Result<u64> {
        let command: &[u8] = match of.kind {
            Kind::Stream => b"XLEN",
            Kind::List => b"LLEN",
            Kind::Delayed => b"ZCARD",
            Kind::Channel => return Ok(0),
        };
        let (mut name, mut length) = (String::new(), 0);
        for first in (0..of.keys).step_by(1000) {
            let indexes = first..of.keys.min(first + 1000);
            for index in indexes.clone() {
                of.name(index, &mut name);
                self.command(&[command, name.as_bytes()]);
            }
            length += self.replies(indexes.len(), |_, _| {}).await?;
        }
        Ok(length)
    }

    async fn trim(&mut self, stream: &Place, max_length: u64) -> Result<()> {
        self.call(&format!("XTRIM {} MAXLEN {max_length}", stream.key)).await.map(drop)
    }

    async fn delete(&mut self, key: &Place) -> Result<()> {
        self.call(&format!("DEL {}", key.key)).await.map(drop)
    }
}
