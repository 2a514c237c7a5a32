//! Where the messages of a write come from: arguments, all of stdin, or its lines.

use std::{
    collections::VecDeque,
    ffi::OsString,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    os::unix::ffi::OsStringExt,
    thread,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use prost::{Message as _, Name};
use tokio::sync::mpsc;
use tonic::{Response, Status};

use super::{
    client::{self, MAX_BATCH},
    output::{self, Output},
};
use crate::proto::{Field, Message, field, message};

/// No request can be larger, so reading further would only use memory.
const MAX_REQUEST_BYTES: u64 = 64 << 20;
/// A batch stops here. A larger line travels alone, so a refusal names it.
const BATCH_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Input {
    /// One message each [default: all of stdin, as one message]
    #[arg(value_name = "BODY")]
    pub bodies: Vec<OsString>,
    /// Send each line of stdin as a message
    #[arg(short, long, conflicts_with = "bodies")]
    lines: bool,
    /// With --lines, the most messages in one call
    #[arg(long, value_name = "N", default_value_t = MAX_BATCH, requires = "lines")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_BATCH)))]
    batch: u32,
    /// A field for every message
    #[arg(long = "field", value_name = "NAME=VALUE", value_parser = field)]
    fields: Vec<Field>,
}

#[derive(clap::Args)]
pub struct Idempotency {
    /// A repeat with this key within 5 minutes stores nothing
    #[arg(long, value_name = "KEY", conflicts_with = "lines")]
    idempotency_key: Option<String>,
}

impl Idempotency {
    pub fn field(&self) -> String {
        self.idempotency_key.clone().unwrap_or_default()
    }
}

fn field(text: &str) -> Result<Field> {
    let (name, value) = text.split_once('=').context("give NAME=VALUE")?;
    Ok(Field { name: name.to_owned(), value: Some(field::Value::Text(value.to_owned())) })
}

impl Input {
    /// Sends the messages through `call`, and prints `result` of the reply to a single call.
    pub async fn send<R: Name>(
        mut self,
        out: &mut Output,
        mut call: impl AsyncFnMut(Vec<Message>) -> Result<Response<R>, Status>,
        result: impl Fn(&R) -> String,
    ) -> Result<()> {
        if self.lines {
            return self.send_lines(out, call).await;
        }
        let mut bodies: Vec<_> = self.bodies.drain(..).map(OsString::into_vec).collect();
        if bodies.is_empty() {
            bodies.push(read_stdin()?);
        }
        let reply =
            call(bodies.into_iter().map(|body| self.message(body.into())).collect()).await?;
        out.result(reply.get_ref(), result(reply.get_ref()))
    }

    /// The next batch is read while one is in flight, but is sent only once that has succeeded.
    /// So what is stored is always a prefix of the input.
    async fn send_lines<R: Name>(
        &self,
        out: &mut Output,
        mut call: impl AsyncFnMut(Vec<Message>) -> Result<Response<R>, Status>,
    ) -> Result<()> {
        let style = ProgressStyle::with_template("{spinner} {human_pos} lines sent in {elapsed}")?;
        let progress = ProgressBar::new_spinner().with_style(style);
        let mut lines = Lines::spawn(io::stdin());
        let overhead_bytes = self.message(Bytes::new()).encoded_len();
        loop {
            let sent = progress.position();
            let batch = lines.batch(self.batch as usize, overhead_bytes).await;
            let batch = batch.with_context(|| format!("{sent} lines were sent, but no more"))?;
            let count = batch.len() as u64;
            if count == 0 {
                progress.finish();
                return Ok(());
            }
            let reply = call(batch.into_iter().map(|line| self.message(line)).collect()).await;
            let reply = reply.map_err(|status| {
                let which = match count {
                    1 => format!("line {}", sent + 1),
                    _ => format!("lines {} to {}", sent + 1, sent + count),
                };
                let fate = if client::is_outage(&status) { "had no answer" } else { "failed" };
                anyhow::Error::new(status)
                    .context(format!("{sent} lines were sent; {which} {fate}"))
            })?;
            out.result(reply.get_ref(), "")?;
            progress.inc(count);
        }
    }

    fn message(&self, body: Bytes) -> Message {
        Message { body: Some(message::Body::Data(body)), fields: self.fields.clone() }
    }
}

/// All of stdin, if one request can hold it.
pub fn read_stdin() -> Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        output::note("reading from the terminal; end with Ctrl-D");
    }
    let mut bytes = Vec::new();
    io::stdin().take(MAX_REQUEST_BYTES + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    ensure!(bytes.len() as u64 <= MAX_REQUEST_BYTES, "stdin is over the 64 MiB limit on a request");
    Ok(bytes)
}

/// Passes over the byte order mark that some editors put before the first line.
pub fn skip_byte_order_mark(input: &mut impl BufRead) -> Result<()> {
    match input.fill_buf().context("cannot read stdin")? {
        [0xef, 0xbb, 0xbf, ..] => input.consume(3),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            bail!("stdin is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`")
        }
        _ => {}
    }
    Ok(())
}

/// Lines that a thread reads ahead, without their LF or CRLF.
struct Lines {
    chunks: mpsc::Receiver<Result<Vec<Bytes>>>,
    ready: VecDeque<Bytes>,
    failure: Option<anyhow::Error>,
}

impl Lines {
    fn spawn(input: impl Read + Send + 'static) -> Self {
        let (sender, chunks) = mpsc::channel(16);
        thread::spawn(move || {
            let mut input = BufReader::with_capacity(256 << 10, input);
            if let Err(error) = skip_byte_order_mark(&mut input) {
                return drop(sender.blocking_send(Err(error)));
            }
            while let Some(chunk) = read_chunk(&mut input).transpose() {
                let failed = chunk.is_err();
                if sender.blocking_send(chunk).is_err() || failed {
                    break;
                }
            }
        });
        Self { chunks, ready: VecDeque::new(), failure: None }
    }

    /// Waits for one line and adds those that have already arrived. Empty at the end.
    async fn batch(&mut self, max: usize, overhead_bytes: usize) -> Result<Vec<Bytes>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < max {
            if let Some(line) = self.ready.front() {
                bytes += line.len() + overhead_bytes;
                if bytes > BATCH_BYTES && !batch.is_empty() {
                    break;
                }
                batch.extend(self.ready.pop_front());
                continue;
            }
            let wait = batch.is_empty();
            match if wait { self.chunks.recv().await } else { self.chunks.try_recv().ok() } {
                Some(Ok(lines)) => self.ready = lines.into(),
                Some(Err(error)) => self.failure = Some(error),
                None => break,
            }
        }
        self.failure.take_if(|_| batch.is_empty()).map_or(Ok(batch), Err)
    }
}

/// Reads one line and the whole ones buffered after it, into one allocation.
fn read_chunk(input: &mut BufReader<impl Read>) -> Result<Option<Vec<Bytes>>> {
    let (mut text, mut ends) = (Vec::new(), Vec::new());
    while ends.is_empty() || input.buffer().contains(&b'\n') {
        let read = input.take(MAX_REQUEST_BYTES).read_until(b'\n', &mut text);
        match read.context("cannot read stdin")? as u64 {
            0 => return Ok(None),
            MAX_REQUEST_BYTES => bail!("the next is over the 64 MiB limit on a request"),
            _ => ends.push(text.len()),
        }
    }
    let (text, mut start) = (Bytes::from(text), 0);
    let lines = ends.into_iter().map(|end| {
        let line = &text[std::mem::replace(&mut start, end)..end];
        text.slice_ref(line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line))
    });
    Ok(Some(lines.collect()))
}
