//! The Redis protocol from the outside. `tests/interop` compares each command with Redis itself.

mod bad_input;
mod both_protocols;
mod connection;
mod field_reports;

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use crate::harness::Broker;

/// A connection that sends inline commands, and gives replies as text, such as `[a, 1, nil]`.
pub struct Redis<S = TcpStream>(pub BufReader<S>);

impl Broker {
    pub fn redis(&self) -> Redis {
        let stream = TcpStream::connect(self.address("redis")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        Redis(BufReader::new(stream))
    }

    /// A connection whose `command` has become the broker's `nth` waiter.
    fn blocked(&self, command: &str, nth: usize) -> Redis {
        let mut redis = self.redis();
        redis.send(command);
        self.redis().until("INFO clients", &format!("blocked_clients:{nth}\r"));
        redis
    }
}

impl<S: Read + Write> Redis<S> {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Sends commands with `; ` between them, all in one write.
    pub fn send(&mut self, commands: &str) {
        self.write(commands.replace("; ", "\r\n") + "\r\n");
    }

    /// An error begins with `-`, and the end of the connection is `closed`.
    pub fn reply(&mut self) -> String {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => panic!("no reply came"),
            Ok(0) | Err(_) => return "closed".into(),
            Ok(_) => {}
        }
        let line = line.strip_suffix("\r\n").unwrap();
        match (&line[..1], line[1..].parse::<usize>()) {
            ("$" | "=", Ok(len)) => {
                let mut bytes = vec![0; len + 2];
                self.0.read_exact(&mut bytes).unwrap();
                String::from_utf8_lossy(&bytes[..len]).into()
            }
            (kind @ ("*" | "~" | ">" | "%"), Ok(len)) => {
                let len = if kind == "%" { 2 * len } else { len };
                format!("[{}]", Vec::from_iter((0..len).map(|_| self.reply())).join(", "))
            }
            ("$" | "*" | "_", _) => "nil".into(),
            ("-", _) => line.into(),
            _ => line[1..].into(),
        }
    }

    /// The replies to `commands`, with `; ` between them too.
    pub fn ask(&mut self, commands: &str) -> String {
        self.send(commands);
        Vec::from_iter(commands.split("; ").map(|_| self.reply())).join("; ")
    }

    /// Like `ask`, where `*` in what is `expected` stands for any text.
    #[track_caller]
    pub fn expect(&mut self, commands: &str, expected: &str) {
        assert_like(&self.ask(commands), expected);
    }

    /// Repeats `command` until its reply has `part`.
    fn until(&mut self, command: &str, part: &str) {
        let began = Instant::now();
        while !self.ask(command).contains(part) {
            assert!(began.elapsed() < Duration::from_secs(60), "{command} never gave {part}");
            thread::sleep(Duration::from_millis(5));
        }
    }
}

#[track_caller]
pub fn assert_like(text: &str, pattern: &str) {
    let mut parts = pattern.split('*');
    let rest = text.strip_prefix(parts.next().unwrap());
    let rest = parts.fold(rest, |rest, part| Some(rest?.split_once(part)?.1));
    assert!(
        rest.is_some_and(|rest| rest.is_empty() || pattern.ends_with('*')),
        "{text}\nis not\n{pattern}"
    );
}

/// A request of any size.
pub fn request(words: &[&str]) -> String {
    let bulks = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
    format!("*{}\r\n{}", words.len(), bulks.collect::<String>())
}
