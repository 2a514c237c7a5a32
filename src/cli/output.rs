//! What goes to stdout: readable on a terminal, raw in a pipe, or JSON.
//!
//! Every method flushes before it returns. Records are printed from their protobuf descriptors,
//! so the names are those of the API and a new field shows up by itself.

use std::{
    fmt::{self, Display, Write as _},
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use prost::Name;
use prost_reflect::{
    DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, ReflectMessage, Value,
};

use crate::{
    model::Content,
    proto::{
        self, Message,
        reflect::{JSON_STYLE, POOL},
    },
};

#[derive(clap::Args)]
#[command(next_help_heading = "Client options")]
#[group(id = "output")]
pub struct Options {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// In a pipe, print no newline after a body
    #[arg(long, global = true, conflicts_with = "json")]
    raw: bool,
}

/// The reader of stdout has gone, as `head` does. That is no news to the user.
#[derive(Debug)]
pub struct Closed;

impl Closed {
    /// What a shell reports for a program that SIGPIPE ended.
    pub const EXIT_CODE: u8 = 141;
}

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("stdout was closed")
    }
}

/// A record that carries a message.
pub trait Carrier: Name {
    fn message(&self) -> Option<&Message>;
    /// What a terminal shows before the body.
    fn label(&self) -> Vec<String>;
}

macro_rules! carriers {
    ($($record:ident: |$it:ident| $label:expr,)*) => {$(
        impl Carrier for proto::$record {
            fn message(&self) -> Option<&Message> {
                self.message.as_ref()
            }

            fn label(&self) -> Vec<String> {
                let $it = self;
                $label.into()
            }
        }
    )*};
}

carriers! {
    ChannelMessage: |it| [it.channel.clone()],
    DeadLetter: |it| [it.id.clone(), format!("{} attempts", it.attempts), it.reason.clone()],
    DelayedMessage: |it| [it.id.clone(), it.deliver_at.map_or("-".into(), |at| at.to_string())],
    Delivery: |it| [it.id.clone(), format!("attempt {}", it.attempt)],
    Entry: |it| [it.id.clone()],
}

impl Carrier for Message {
    fn message(&self) -> Option<&Message> {
        Some(self)
    }

    fn label(&self) -> Vec<String> {
        Vec::new()
    }
}

pub struct Output {
    options: Options,
    terminal: bool,
    buffer: Vec<u8>,
    /// Of the table being printed, which may come in pages.
    column_widths: Vec<usize>,
}

impl Output {
    pub fn new(options: Options) -> Self {
        let terminal = io::stdout().is_terminal();
        Self { options, terminal, buffer: Vec::new(), column_widths: Vec::new() }
    }

    /// Whether this prints JSON, which is also when requests should say `as_text`.
    pub fn is_json(&self) -> bool {
        self.options.json
    }

    /// Prints the reply to a write: `text`, if there is any, or the whole reply as JSON.
    pub fn result(&mut self, reply: &impl Name, text: impl Display) -> Result<()> {
        if self.is_json() {
            return self.json_line(reply);
        }
        for line in text.to_string().split_terminator('\n') {
            writeln!(self.buffer, "{}", self.text(line))?;
        }
        self.flush()
    }

    /// Prints a line of the program's own text.
    pub fn line(&mut self, text: impl Display) -> Result<()> {
        writeln!(self.buffer, "{text}")?;
        self.flush()
    }

    /// Prints messages. A pipe gets the bodies alone.
    pub fn messages(&mut self, records: &[impl Carrier]) -> Result<()> {
        records.iter().try_for_each(|record| self.message(record))?;
        self.flush()
    }

    /// Prints deliveries that the user is to ack, each after its receipt and a tab.
    pub fn deliveries(&mut self, deliveries: &[proto::Delivery]) -> Result<()> {
        for delivery in deliveries {
            if !self.is_json() {
                write!(self.buffer, "{}\t", self.text(&delivery.receipt))?;
            }
            self.message(delivery)?;
        }
        self.flush()
    }

    fn message(&mut self, record: &impl Carrier) -> Result<()> {
        if self.is_json() {
            return self.json(record);
        }
        let body = record.message().map_or(&[][..], Content::body);
        if !self.terminal {
            self.buffer.extend_from_slice(body);
            self.buffer.extend((!self.options.raw).then_some(b'\n'));
            return Ok(());
        }
        let mut cells: Vec<_> = record.label().iter().map(|cell| self.text(cell)).collect();
        cells.push(escape(body));
        let fields = record.message().into_iter().flat_map(Content::fields);
        cells.extend(fields.map(|(name, value)| format!("{}={}", escape(name), escape(value))));
        Ok(writeln!(self.buffer, "{}", cells.join("  "))?)
    }

    /// Prints flat records: in columns under a heading, or separated by tabs in a pipe.
    pub fn table<R: Name>(&mut self, records: &[R]) -> Result<()> {
        if self.is_json() {
            records.iter().try_for_each(|record| self.json(record))?;
            return self.flush();
        }
        let fields: Vec<_> = descriptor::<R>().fields().collect();
        let mut rows: Vec<Vec<String>> = Vec::new();
        if self.terminal && self.column_widths.is_empty() && !records.is_empty() {
            rows.push(fields.iter().map(|field| field.name().to_uppercase()).collect());
            self.column_widths = vec![0; fields.len()];
        }
        for record in records {
            let record = reflect(record)?;
            rows.push(fields.iter().map(|field| self.cell(&record, field)).collect());
        }
        for row in &rows {
            for (width, cell) in self.column_widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for mut row in rows {
            for (cell, width) in row.iter_mut().zip(&self.column_widths).rev().skip(1) {
                *cell = format!("{cell:width$}");
            }
            writeln!(self.buffer, "{}", row.join(if self.terminal { "  " } else { "\t" }))?;
        }
        self.flush()
    }

    /// Prints one record as indented `name: value` lines.
    pub fn details(&mut self, record: &impl Name) -> Result<()> {
        if self.is_json() {
            return self.json_line(record);
        }
        self.tree(&reflect(record)?, "")?;
        self.flush()
    }

    fn tree(&mut self, record: &DynamicMessage, indent: &str) -> Result<()> {
        for field in record.descriptor().fields() {
            let name = field.name();
            if field
                .kind()
                .as_message()
                .is_none_or(|kind| kind.package_name() != proto::Source::PACKAGE)
            {
                let cell = self.cell(record, &field);
                if !cell.is_empty() {
                    writeln!(self.buffer, "{indent}{name}: {cell}")?;
                }
            } else if record.has_field(&field) {
                let value = record.get_field(&field);
                let children = value.as_list().unwrap_or(std::slice::from_ref(&*value));
                for child in children.iter().filter_map(Value::as_message) {
                    writeln!(self.buffer, "{indent}{name}:")?;
                    self.tree(child, &format!("{indent}  "))?;
                }
            }
        }
        Ok(())
    }

    fn cell(&self, record: &DynamicMessage, field: &FieldDescriptor) -> String {
        if field.supports_presence() && !record.has_field(field) {
            return String::new();
        }
        match (&*record.get_field(field), field.kind()) {
            (Value::String(text), _) => self.text(text),
            (Value::U64(bytes), _) if self.terminal && field.name().ends_with("bytes") => {
                ByteSize(*bytes).to_string()
            }
            // Every enum's zero is its prefix and UNSPECIFIED.
            (Value::EnumNumber(number), Kind::Enum(kind)) => {
                let prefix_len = kind.default_value().name().len() - "UNSPECIFIED".len();
                let value = kind.get_value(*number);
                value.map_or(number.to_string(), |value| value.name()[prefix_len..].to_lowercase())
            }
            (Value::Message(time), Kind::Message(kind)) if kind.name() == "Duration" => {
                let time: prost_types::Duration = time.transcode_to().unwrap_or_default();
                humantime::format_duration(Duration::try_from(time).unwrap_or_default()).to_string()
            }
            (Value::Message(time), Kind::Message(kind)) if kind.name() == "Timestamp" => {
                time.transcode_to::<prost_types::Timestamp>().unwrap_or_default().to_string()
            }
            (value, _) => value.to_string(),
        }
    }

    /// Prints a record as JSON, whether or not that was asked for.
    pub fn json_line(&mut self, record: &impl Name) -> Result<()> {
        self.json(record)?;
        self.flush()
    }

    fn json(&mut self, record: &impl Name) -> Result<()> {
        let mut serializer = serde_json::Serializer::new(&mut self.buffer);
        reflect(record)?.serialize_with_options(&mut serializer, &JSON_STYLE)?;
        Ok(writeln!(self.buffer)?)
    }

    fn text(&self, text: &str) -> String {
        if self.terminal { escape(text.as_bytes()) } else { text.to_owned() }
    }

    fn flush(&mut self) -> Result<()> {
        let mut stdout = io::stdout().lock();
        let written = stdout.write_all(&self.buffer).and_then(|()| stdout.flush());
        self.buffer.clear();
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(error).context(Closed),
            written => written.context("cannot write to stdout"),
        }
    }
}

/// Tells the user something on stderr, if that can be written to.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "stowq: {}", escape(text.to_string().as_bytes()));
}

/// Text that cannot steer a terminal: control characters and stray bytes are spelled out.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

pub fn descriptor<R: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&R::full_name()).expect("generated from these descriptors")
}

fn reflect<R: Name>(record: &R) -> Result<DynamicMessage> {
    Ok(DynamicMessage::decode(descriptor::<R>(), &*record.encode_to_vec())?)
}

#[test]
fn escaping_keeps_text_and_spells_out_the_rest() {
    assert_eq!(escape(b"caf\xc3\xa9 \x1b[2J\r\n\xff\xc2\x9b"), r"café \u{1b}[2J\r\n\xff\u{9b}");
}
