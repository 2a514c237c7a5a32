//! Pipelines, transactions, and a connection's life.

use std::net::Shutdown;

use super::*;

#[test]
fn a_transaction_is_whole_or_absent_after_a_crash() {
    const PUSHES: usize = 20;
    let mut broker = Broker::start();
    let (body, mut acknowledged) = ("x".repeat(500), 0);
    let pushes = format!("RPUSH a {body}; RPUSH b x; XADD s * f v; ").repeat(PUSHES);
    let transaction = format!("MULTI; {pushes}EXEC\r\n").replace("; ", "\r\n");
    for round in 1..=6 {
        let mut redis = broker.redis();
        let (mut writer, transaction) =
            (redis.0.get_ref().try_clone().unwrap(), transaction.clone());
        let flood =
            thread::spawn(move || while writer.write_all(transaction.as_bytes()).is_ok() {});
        let executed = std::iter::repeat_with(|| redis.reply())
            .filter(|reply| reply.starts_with(['[', '-', 'c']));
        acknowledged += executed.take(round * 7).inspect(|reply| assert_like(reply, "[*]")).count();
        broker.restart();
        flood.join().unwrap();

        let lengths = broker.redis().ask("LLEN a; LLEN b; XLEN s");
        let length: usize = lengths.split(';').next().unwrap().parse().unwrap();
        assert_eq!(lengths, format!("{length}; {length}; {length}"));
        assert!(length.is_multiple_of(PUSHES) && length >= acknowledged * PUSHES, "{length}");
    }
}

#[test]
fn waiters_and_subscribers_see_only_a_whole_transaction_and_in_order() {
    let broker = Broker::start();
    let (mut waiter, mut subscriber) = (broker.blocked("BLPOP l 0", 1), broker.redis());
    subscriber.ask("SUBSCRIBE c");
    broker.redis().expect(
        "MULTI; RPUSH l gone; DEL l; RPUSH l kept; PUBLISH c 1; EXEC; PUBLISH c 2",
        "OK; QUEUED; QUEUED; QUEUED; QUEUED; [1, 1, 1, 1]; 1",
    );
    assert_eq!(waiter.reply(), "[l, kept]");
    assert_eq!([subscriber.reply(), subscriber.reply()], ["[message, c, 1]", "[message, c, 2]"]);
}

#[tokio::test]
async fn a_watch_notices_any_client_s_change_even_one_that_is_undone() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    redis.expect("WATCH l; MULTI; LLEN l; EXEC; WATCH l", "OK; OK; QUEUED; [0]; OK");
    broker.client().ok("List/Push", json!({"key": "l", "messages": [{}]})).await;
    broker.redis().expect("DEL l", "1");
    redis.expect("MULTI; LPUSH l a; EXEC; LLEN l", "OK; QUEUED; nil; 0");
}

#[test]
fn commands_behind_a_blocked_one_wait_for_it_and_those_before_it_do_not() {
    let broker = Broker::start();
    let mut waiter = broker.blocked("LPUSH first a; BLPOP l 0; LPUSH last a", 1);
    assert_eq!(waiter.reply(), "1");
    broker.redis().expect("EXISTS last; RPUSH l x", "0; 1");
    assert_eq!([waiter.reply(), waiter.reply()], ["[l, x]", "1"]);
}

#[test]
fn requests_that_are_run_together_keep_their_own_outcomes() {
    let broker = Broker::start_with(&["--max-message", "100"]);
    let (mut redis, large) = (broker.redis(), "x".repeat(101));
    redis.expect(
        &format!(
            "XADD s * f 1; XADD s * f {large}; XADD s * f 2; XADD s * f 3 odd; XADD t * f 4; XLEN s"
        ),
        "*-0; -LIMIT_EXCEEDED *; *; -ERR wrong number *; *-0; 2",
    );
    redis.expect(
        &format!("PUBLISH c 1; PUBLISH c {large}; PUBLISH c 2; PUBLISH c"),
        "0; -LIMIT_EXCEEDED *; 0; -ERR *",
    );
}

#[test]
fn pipelined_pushes_and_pops_are_answered_as_if_sent_one_by_one() {
    let broker = Broker::start_with(&["--max-message", "100"]);
    let mut waiters = [1, 2].map(|nth| broker.blocked("BLPOP l 0", nth));
    let pushes =
        ["a", "b", "c", "d", "e", &"x".repeat(101), "f", "g"].map(|body| format!("LPUSH l {body}"));
    let mut redis = broker.redis();
    redis.expect(&pushes.join("; "), "1; 1; 1; 2; 3; -LIMIT_EXCEEDED *; 4; 5");
    assert_eq!(waiters.each_mut().map(Redis::reply), ["[l, a]", "[l, b]"]);
    redis.expect(
        "RPOP l; RPOP l; RPOP l 1; RPOP m; RPOP l; RPOP l; RPOP l",
        "c; d; [e]; nil; f; g; nil",
    );
}

#[test]
fn a_client_may_write_a_long_pipeline_and_close_its_side_before_it_reads() {
    let broker = Broker::start();
    let (mut redis, text) = (broker.redis(), "x".repeat(1_000));
    redis.write(request(&["ECHO", &text]).repeat(30_000) + "LPUSH l a\r\nBLPOP none 0\r\nPING\r\n");
    redis.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!((0..30_000).all(|_| redis.reply() == text));
    assert_eq!([redis.reply(), redis.reply()], ["1", "closed"]);
}

#[test]
fn a_client_that_stops_reading_is_slowed_and_then_gets_every_reply() {
    const ROUNDS: usize = 600;
    let broker = Broker::start_with(&["--max-request", "1MiB"]);
    let (mut redis, mut other) = (broker.redis(), broker.redis());
    redis.write(request(&["RPUSH", "l", &"x".repeat(200_000)]));
    redis.reply();
    redis.send(&["LINDEX l 0; LPUSH done x"; ROUNDS].join("; "));
    other.until("EXISTS done", "1");
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(50));
        assert!(other.ask("LLEN done").parse::<usize>().unwrap() < ROUNDS / 2);
    }
    for done in 1..=ROUNDS {
        assert_eq!((redis.reply().len(), redis.reply()), (200_000, done.to_string()));
    }
}

#[test]
fn a_walk_misses_nothing_that_stays_while_other_things_change() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    redis.ask(
        &Vec::from_iter((0..300).map(|n| format!("ZADD z {n} m{n}; LPUSH m{n} x"))).join("; "),
    );
    for walk in ["SCAN", "ZSCAN z"] {
        let (mut cursor, mut seen, mut pages) = ("0".to_owned(), String::new(), 0);
        while pages == 0 || cursor != "0" {
            let page = redis.ask(&format!("{walk} {cursor}"));
            cursor = page[1..].split(',').next().unwrap().into();
            seen += &page.replace(']', ",");
            pages += 1;
            redis.ask(&format!("DEL m{pages}; ZREM z m{pages}; ZADD z -1 m{}", 299 - pages));
        }
        assert!(pages > 20 && (40..300).all(|n| seen.contains(&format!("m{n},"))), "{seen}");
    }
}

#[test]
fn stopping_ends_waits_and_idle_connections() {
    let mut broker = Broker::start();
    let (mut waiter, mut idle) = (broker.blocked("BLPOP l 0", 1), broker.redis());
    idle.ask("SUBSCRIBE c");
    broker.stop();
    assert_like(&waiter.reply(), "-SHUTTING_DOWN *");
    assert_eq!([waiter.reply(), idle.reply()], ["closed", "closed"]);
}

#[test]
fn a_client_can_be_named_listed_and_killed() {
    let broker = Broker::start();
    let (mut waiter, mut redis) = (
        broker.blocked("CLIENT SETNAME w; CLIENT SETINFO lib-name py; CLIENT ID; BLPOP l 0", 1),
        broker.redis(),
    );
    let id = [(); 3].map(|()| waiter.reply())[2].clone();
    redis.expect(
        &format!("CLIENT LIST ID {id}"),
        &format!("id={id} addr=* name=w * flags=b * lib-name=py *"),
    );
    redis.expect(&format!("CLIENT SETNAME \"a\\nid=1\"; CLIENT KILL ID {id}"), "-ERR *; 1");
    assert_eq!(waiter.reply(), "closed");
    redis.expect("QUIT; PING", "OK; closed");
}

#[test]
fn the_manual_lists_every_command() {
    let manual = include_str!("../../../docs/redis.md");
    let names = Broker::start().redis().ask("COMMAND LIST").to_uppercase();
    for name in names.trim_matches(['[', ']']).split(", ").filter(|name| !name.ends_with("|HELP")) {
        let name = name.replace('|', " ");
        assert!(
            manual.contains(&format!("`{name}`")) || manual.contains(&format!("`{name} ")),
            "{name}"
        );
    }
}
