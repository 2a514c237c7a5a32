//! `stowq work`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use super::{Cli, Running, until};

/// Says that it began, and ends once a file is named after its body.
const GATED: &str = r#"body=$(cat); echo "began $body"
while [ -d "$PWD" ] && [ ! -e "$body" ]; do sleep 0.02; done; echo "ended $body""#;

/// A worker that runs a shell script in a directory of its own.
struct Worker {
    process: Running,
    dir: TempDir,
}

impl Worker {
    fn start(cli: &Cli, words: &str, script: &str) -> Self {
        use std::os::unix::process::CommandExt;
        let dir = tempfile::tempdir().unwrap();
        let mut command = cli.command(&format!("work {words} -- sh -c"));
        command.arg(script).current_dir(&dir).process_group(0);
        Self { process: Running(command.spawn().unwrap()), dir }
    }

    fn finish(&mut self, body: &str) {
        fs::write(self.dir.path().join(body), "").unwrap();
        self.process.prints(&format!("ended {body}\n"));
    }

    /// Signals the whole process group, as a terminal does.
    fn ctrl_c(&self) {
        kill_process_group(Pid::from_child(&self.process.0), Signal::INT).unwrap();
    }
}

#[test]
fn success_acks_and_failure_nacks_with_the_end_of_stderr() {
    let cli = Cli::start();
    cli.ok("policy jobs --max-attempts 2 --backoff 1ms --max-pending 1");
    for (second, id) in ["loud", "quiet", "$(good)"].into_iter().enumerate() {
        cli.ok(&format!(
            "delay schedule jobs body-of-{id} --id {id} --at 2020-01-01T00:00:0{second}Z"
        ));
    }
    let script = r#"echo "$STOWQ_KEY $STOWQ_ID $STOWQ_ATTEMPT $(cat)"
case $STOWQ_ID in loud) seq 1000 >&2; echo "no good" >&2; exit 1;; quiet) exit 7;; esac"#;
    let mut worker = Worker::start(&cli, "jobs", script);
    worker.process.prints(
        "jobs loud 1 body-of-loud\njobs loud 2 body-of-loud\njobs quiet 1 body-of-quiet\n\
         jobs quiet 2 body-of-quiet\njobs $(good) 1 body-of-$(good)\n",
    );
    worker.process.says("no good");
    until(|| cli.count("jobs", "leased") == 0);

    let letters = cli.json("dead list jobs");
    let reasons: Vec<_> = letters.iter().map(|letter| letter["reason"].as_str().unwrap()).collect();
    assert!(reasons[0].ends_with("999\n1000\nno good"), "{reasons:?}");
    assert_eq!(reasons[1..], ["exit status: 7"]);
}

#[test]
fn a_command_need_not_read_its_body_and_gets_its_arguments_untouched() {
    let cli = Cli::start();
    cli.pipe("list push jobs", &vec![b'x'; 1 << 20]);
    let mut worker = Running(cli.command("work jobs -- echo $HOME;*").spawn().unwrap());
    worker.prints("$HOME;*\n");
    until(|| cli.ok("key list").is_empty());
    kill_process(Pid::from_child(&worker.0), Signal::TERM).unwrap();
    assert_eq!(worker.exit_code(), Some(0));
}

#[test]
fn a_missing_program_stops_the_worker_and_charges_no_attempt() {
    let cli = Cli::start();
    cli.ok("list push jobs a");
    cli.fails("work jobs -- ./no-such-program", b"", "cannot run");
    assert_eq!(cli.json("receive jobs")[0]["attempt"], 1);
}

#[test]
fn the_first_ctrl_c_lets_running_commands_finish_and_starts_no_more() {
    let cli = Cli::start();
    let mut worker = Worker::start(&cli, "jobs --concurrency 2", GATED);
    cli.ok("list push jobs a");
    worker.process.prints("began a\n");
    cli.ok("list push jobs b c d");
    worker.process.prints("began b\n");
    assert_eq!(cli.ok("list range jobs"), "c\nd\n");
    worker.finish("b");
    worker.process.prints("began c\n");

    worker.ctrl_c();
    worker.process.says("waiting for 2 running");
    worker.finish("a");
    worker.finish("c");
    assert_eq!(worker.process.exit_code(), Some(0));
    let left = cli.json("receive jobs --max 10");
    assert_eq!(left.len(), 1);
    assert_eq!(left[0]["message"]["text"], "d");
    assert_eq!(left[0]["attempt"], 1);
}

#[test]
fn the_second_ctrl_c_kills_the_commands_and_gives_their_messages_back() {
    let cli = Cli::start();
    cli.ok("list push jobs a");
    let mut worker = Worker::start(&cli, "jobs", "(sleep 20; echo survived) & echo began; wait");
    worker.process.prints("began\n");
    worker.ctrl_c();
    worker.process.says("waiting for 1 running");
    worker.ctrl_c();
    assert_eq!(worker.process.exit_code(), Some(1));
    assert_eq!(std::io::read_to_string(worker.process.0.stdout.take().unwrap()).unwrap(), "");
    assert_eq!(cli.json("receive jobs")[0]["attempt"], 1);
}

#[test]
fn a_worker_rides_out_a_restart() {
    let mut cli = Cli::start();
    let mut worker = Worker::start(&cli, "jobs --concurrency 2 --lease 3s", GATED);
    for body in ["long", "short"] {
        cli.ok(&format!("list push jobs {body}"));
        worker.process.prints(&format!("began {body}\n"));
    }
    cli.broker.kill();
    worker.process.says("the broker is away");
    worker.finish("short");
    cli.broker.restart();

    cli.ok("list push jobs new");
    worker.process.prints("began new\n");
    // The long job's lease is the only one that can come to last more than its 3 s.
    until(|| {
        let time =
            |time: &serde_json::Value| humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
        let long = &cli.json("pending jobs")[0];
        assert_eq!(long["attempts"], 1);
        time(&long["until"]) > std::time::SystemTime::now() + std::time::Duration::from_secs(10)
    });
    worker.finish("new");
    worker.finish("long");
    until(|| cli.ok("key list").is_empty());
}

#[test]
fn a_running_command_does_not_count_as_idle() {
    let cli = Cli::start();
    cli.ok("list push jobs a");
    let mut worker = Worker::start(&cli, "jobs --idle 500ms", GATED);
    worker.process.prints("began a\n");
    cli.ok("list push jobs b");
    cli.ok("consume other --idle 600ms");
    worker.finish("a");
    worker.process.prints("began b\n");
    worker.finish("b");
    assert_eq!(worker.process.exit_code(), Some(0));
    assert_eq!(cli.ok("key list"), "");
}

#[test]
fn a_worker_whose_consumer_is_deleted_takes_no_more_and_says_so() {
    let cli = Cli::start();
    cli.ok("list push jobs a");
    let mut worker = Worker::start(&cli, "jobs --consumer w", GATED);
    worker.process.prints("began a\n");
    assert_eq!(cli.ok("delete-consumer jobs w"), "1\n");
    worker.process.says("waiting for 1 running");
    worker.finish("a");
    worker.process.says("the consumer \"w\" was deleted");
    assert_eq!((worker.process.exit_code(), cli.count("jobs", "ready")), (Some(1), 1.into()));
}
