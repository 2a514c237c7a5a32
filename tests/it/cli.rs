//! The command line against a real broker.

mod work;

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::harness::{Broker, stowq};

/// A broker, and `stowq` commands aimed at it. A command is given as words with spaces between.
struct Cli {
    broker: Broker,
}

impl Cli {
    fn start() -> Self {
        Self { broker: Broker::start() }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = stowq();
        command.args(words.split(' ')).env("STOWQ_SERVER", self.broker.address("grpc").to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, words: &str, input: &[u8]) -> Output {
        let mut child = self.command(words).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A command that fails stops reading.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        })
    }

    #[track_caller]
    fn pipe(&self, words: &str, input: &[u8]) -> Vec<u8> {
        let output = self.run(words, input);
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[track_caller]
    fn ok(&self, words: &str) -> String {
        String::from_utf8(self.pipe(words, b"")).unwrap()
    }

    #[track_caller]
    fn json(&self, words: &str) -> Vec<Value> {
        let text = self.ok(&format!("--json {words}"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn fails(&self, words: &str, input: &[u8], expected: &str) {
        let output = self.run(words, input);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(expected), "{words}: {said}");
    }

    /// How many of the key's messages are in `state`.
    fn count(&self, key: &str, state: &str) -> Value {
        self.json(&format!("key describe {key}"))[0]["sources"][0]["counts"][state].clone()
    }
}

/// A command in the background, killed when dropped.
struct Running(Child);

impl Running {
    /// Reads stderr through the first line that holds `text`, and returns that line.
    fn says(&mut self, text: &str) -> String {
        let stderr = BufReader::with_capacity(1, self.0.stderr.as_mut().unwrap());
        let line = stderr.lines().map(Result::unwrap).find(|line| line.contains(text));
        line.unwrap_or_else(|| panic!("it ended without saying {text:?}"))
    }

    #[track_caller]
    fn prints(&mut self, expected: &str) {
        let mut text = vec![0; expected.len()];
        self.0.stdout.as_mut().unwrap().read_exact(&mut text).unwrap();
        assert_eq!(String::from_utf8_lossy(&text), expected);
    }

    fn exit_code(&mut self) -> Option<i32> {
        until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The project's own source, over and over, with each line that is not empty numbered.
fn source_lines(count: usize) -> Vec<u8> {
    let source = [
        include_str!("cli.rs"),
        include_str!("../../docs/cli.md"),
        include_str!("../../Cargo.lock"),
    ]
    .concat();
    let lines = source.lines().cycle().take(count).enumerate().map(|(number, line)| match line {
        "" => "\n".to_owned(),
        line => format!("{number} {line}\n"),
    });
    lines.collect::<String>().into_bytes()
}

#[test]
fn a_large_file_survives_a_kill_and_the_loss_of_the_index() {
    let (mut cli, file) = (Cli::start(), source_lines(200_000));
    cli.pipe("list push list --lines", &file);
    cli.pipe("stream append stream --lines", &file);

    cli.broker.kill();
    cli.broker.restart();
    assert!(cli.pipe("list range list", b"") == file);
    assert!(cli.pipe("stream range stream", b"") == file);

    cli.broker.kill();
    fs::remove_dir_all(cli.broker.data_dir.join("index")).unwrap();
    cli.broker.restart();
    assert!(cli.pipe("consume list --max 200000", b"") == file);
    assert!(cli.pipe("stream range stream", b"") == file);
    assert_eq!(cli.ok("key list"), "stream\tstream\t200000\n");
}

#[test]
fn after_a_kill_only_what_was_unfinished_and_stored_comes() {
    for delete_index in [false, true] {
        let mut cli = Cli::start();
        cli.ok("list push jobs acked unacked");
        cli.ok("group create events billing");
        cli.ok("stream append events acked unacked");
        let sources = ["jobs", "events --group billing"];
        for source in sources {
            assert_eq!(cli.ok(&format!("consume {source} --max 1")), "acked\n");
            assert!(cli.ok(&format!("receive {source} --lease 500ms")).ends_with("\tunacked\n"));
        }
        cli.ok("delay schedule later timer --in 500ms");
        cli.ok("publish news before");

        cli.broker.kill();
        if delete_index {
            fs::remove_dir_all(cli.broker.data_dir.join("index")).unwrap();
        }
        cli.broker.restart();
        for source in sources {
            let again = cli.json(&format!("receive {source} --max 10 --wait 20s"));
            assert_eq!(again.len(), 1);
            assert_eq!(again[0]["message"]["text"], "unacked");
            assert_eq!(again[0]["attempt"], 2);
        }
        assert_eq!(cli.ok("delay pop later --wait 20s"), "timer\n");
        let mut subscriber = Running(cli.command("subscribe news --max 1").spawn().unwrap());
        subscriber.says("subscribed");
        cli.ok("publish news after");
        subscriber.prints("after\n");
    }
}

#[test]
fn bodies_keep_their_bytes() {
    let cli = Cli::start();
    let bytes: Vec<u8> = (0..=255).chain(*b"\r\n").collect();
    cli.pipe("list push whole", &bytes);
    assert_eq!(cli.pipe("list pop whole --raw", b""), bytes);

    cli.pipe("list push lines --lines --field k=a=b", b"crlf\r\n\n\r\n\xff\x00\ta\rb\nlast");
    let messages = cli.json("list range lines");
    assert_eq!(messages[0], json!({"text": "crlf", "fields": [{"name": "k", "text": "a=b"}]}));
    assert_eq!(messages[3]["data"], "/wAJYQ1i");
    assert_eq!(cli.pipe("list pop lines --all", b""), b"crlf\n\n\n\xff\x00\ta\rb\nlast\n");

    cli.pipe("list push nothing --lines", b"");
    assert_eq!(cli.ok("key list"), "");
}

#[test]
fn a_byte_order_mark_is_no_part_of_the_first_line() {
    let cli = Cli::start();
    cli.pipe("list push jobs --lines", "\u{feff}a\r\n\u{feff}b".as_bytes());
    let push = r#"{"push": {"key": "jobs", "messages": [{"text": "c"}]}}"#;
    cli.pipe("transact", format!("\u{feff}{push}\r\n").as_bytes());
    cli.pipe("list push jobs", "\u{feff}whole".as_bytes());
    for command in ["list push jobs --lines", "transact"] {
        cli.fails(command, b"\xff\xfea\0\n\0b\0", "stdin is UTF-16");
    }
    assert_eq!(cli.ok("list range jobs"), "a\n\u{feff}b\nc\n\u{feff}whole\n");
}

#[test]
fn lines_are_sent_as_they_arrive() {
    let cli = Cli::start();
    let mut producer = Running(cli.command("list push log --lines").spawn().unwrap());
    producer.0.stdin.as_mut().unwrap().write_all(b"first\nhalf").unwrap();
    assert_eq!(cli.ok("list pop log --all --wait 20s"), "first\n");
}

#[test]
fn a_refused_line_is_named_and_nothing_after_it_is_stored() {
    let cli = Cli::start();
    let input = [b"a\nb\n", &vec![b'x'; 4 << 20][..], b"\nc\n"].concat();
    cli.fails("list push jobs --lines", &input, "2 lines were sent; line 3 failed");
    assert_eq!(cli.ok("list range jobs"), "a\nb\n");
    cli.fails("stream append jobs a", b"", "(WRONG_TYPE)");
}

#[test]
fn consume_acks_nothing_that_it_could_not_write() {
    let cli = Cli::start();
    cli.ok("list push jobs a b c");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut consumer = Running(cli.command("consume jobs").stdout(writer).spawn().unwrap());
    assert_eq!(consumer.exit_code(), Some(141));

    let deliveries = cli.json("consume jobs --max 2");
    assert_eq!(
        (&deliveries[0]["message"]["text"], &deliveries[0]["attempt"]),
        (&json!("a"), &json!(1))
    );
    assert_eq!(cli.ok("consume jobs --idle 300ms"), "c\n");
}

#[test]
fn destructive_commands_need_force() {
    let cli = Cli::start();
    cli.ok("stream append events --id 1-0 a b c d");
    cli.ok("group create events billing --after $");
    for (command, printed, left) in [
        ("stream delete events 1-1", "1\n", "a\nc\nd\n"),
        ("stream trim events --max-length 2", "1\n", "c\nd\n"),
        ("stream retention events --max-length 1", "1\n", "d\n"),
        ("dead purge events --group billing --all", "0\n", "d\n"),
        ("group delete events billing", "", "d\n"),
        ("key delete events", "", ""),
    ] {
        let before = cli.ok("stream range events");
        cli.fails(command, b"y\n", "add --force");
        assert_eq!(cli.ok("stream range events"), before);
        assert_eq!(cli.ok(&format!("{command} --force")), printed);
        assert_eq!(cli.ok("stream range events"), left);
    }
    cli.fails("key delete events --force", b"", "there is no key");
}

#[test]
fn a_delivery_can_be_taken_through_its_life_step_by_step() {
    let cli = Cli::start();
    let receipt = |words: &str| cli.ok(words).split_once('\t').unwrap().0.to_owned();
    assert!(cli.ok("policy jobs --max-attempts 2 --lease 90s").contains("lease: 1m 30s\n"));
    assert_eq!(cli.ok("list push jobs a --idempotency-key once"), "1\n");
    assert_eq!(cli.ok("list push jobs a --idempotency-key once"), "1\n");

    let first = receipt("receive jobs --consumer w1");
    cli.ok(&format!("extend {first} --lease 1h"));
    assert!(cli.ok("pending jobs").contains("\tleased\tw1\t1\t"));
    let second = receipt("claim jobs --consumer w2");
    cli.fails(&format!("ack {first}"), b"", "stale");
    cli.ok(&format!("nack {second} --reason broken"));
    assert_eq!(cli.json("dead list jobs")[0]["reason"], "broken");
    assert_eq!(cli.ok("dead redrive jobs --all"), "1\n");
    receipt("receive jobs --consumer w3");
    assert_eq!(cli.ok("delete-consumer jobs w3"), "1\n");

    let ack = json!({"ack": {"receipts": [receipt("receive other --fallback jobs")]}});
    let step =
        format!("{ack}\r\n\n{}", json!({"push": {"key": "done", "messages": [{"text": "a"}]}}));
    cli.fails("transact", format!("{step}\n{{\"pusj\": {{}}}}").as_bytes(), "line 4");
    assert!(cli.pipe("transact", step.as_bytes()).ends_with(b"{\"push\":{\"length\":1}}\n"));
    cli.fails("transact", step.as_bytes(), "(STALE_RECEIPT)");
    assert_eq!(cli.ok("key list"), "done\tlist\t1\n");
    assert_eq!(cli.json("status")[0]["keys"], 1);
}

#[test]
fn delayed_messages_are_rescheduled_and_cancelled_by_id() {
    let cli = Cli::start();
    assert_eq!(cli.ok("delay schedule later a --id a --at 2999-01-01T01:00:00+01:00"), "a\n");
    cli.ok("delay schedule later b --id b --in 1h");
    assert_eq!(cli.ok("delay range later"), "b\na\n");
    assert_eq!(
        cli.json("delay range later --from 2999-01-01T00:00:00Z")[0]["deliver_at"],
        "2999-01-01T00:00:00Z"
    );
    cli.ok("delay schedule later sooner --id a --in 0s");
    assert_eq!(cli.ok("delay pop later --all --wait 20s"), "sooner\n");
    assert_eq!(cli.ok("delay cancel later a b"), "b\tscheduled\n");
}

#[test]
fn streams_and_channels_are_followed_live() {
    let cli = Cli::start();
    assert_eq!(cli.ok("stream append events --id 5-0 a b"), "5-0\n5-1\n");
    assert_eq!(cli.ok("stream range events --reverse --max 1"), "b\n");
    assert_eq!(cli.json("stream read events --max 1")[0]["cursor"]["after"], "5-0");
    cli.ok("group create events billing --after $");
    cli.ok("group seek events billing --after 0");
    assert_eq!(cli.count("events", "ready"), 2);
    let mut tail = Running(cli.command("stream tail events --after 5-0").spawn().unwrap());
    tail.prints("b\n");
    cli.ok("stream append events c");
    tail.prints("c\n");

    let mut subscriber = Running(cli.command("subscribe --pattern t[ea]st -n 2").spawn().unwrap());
    let id = subscriber.says("subscribed").rsplit(' ').next().unwrap().to_owned();
    assert_eq!(cli.ok(&format!("resubscribe {id} --add news")), "2\n");
    assert_eq!(cli.ok("channels"), "news\t1\n");
    assert_eq!(cli.ok("publish test x") + &cli.ok("publish news y"), "1\n1\n");
    subscriber.prints("x\ny\n");
    assert_eq!(subscriber.exit_code(), Some(0));
}

#[test]
fn bench_checks_its_messages_and_leaves_nothing_behind() {
    let cli = Cli::start();
    for workload in ["list", "delay --pipeline", "group", "flow --rate 1000", "pubsub"] {
        let steps = cli.json(&format!("bench {workload} --clients 2 --batch 10 --duration 50ms"));
        assert!(steps[0]["messages"].as_u64().unwrap() > 0, "{workload}");
    }
    assert_eq!(cli.ok("key list"), "");
}

#[test]
fn a_missing_broker_is_named() {
    let mut cli = Cli::start();
    cli.broker.kill();
    cli.fails("status", b"", &format!("no broker answers at {}", cli.broker.address("grpc")));
}
