//! What is malformed, too large, not offered, or not the Redis protocol at all.

use super::*;

#[test]
fn malformed_or_oversized_input_is_refused_after_what_came_before_it() {
    let broker = Broker::start();
    let long_line = "x".repeat(70_000);
    let inputs = [
        "*1\r\n$67108864\r\n",
        "*2000000\r\n",
        "*1\r\n$-2\r\n",
        "*1\r\n:1\r\n",
        "*1\r\n$2\r\nabc\r\n",
        "ECHO \"open\r\n",
        &long_line,
    ];
    for (before, input) in inputs.into_iter().enumerate() {
        let mut redis = broker.redis();
        redis.write(format!("LPUSH l a\r\n{input}LPUSH l b\r\n"));
        assert_eq!(redis.reply(), (before + 1).to_string());
        assert_like(&redis.reply(), "-ERR Protocol error: *");
        assert_eq!(redis.reply(), "closed");
    }
}

#[test]
fn a_web_page_cannot_send_commands() {
    let broker = Broker::start();
    for head in
        ["POST / HTTP/1.1", "PUT /x HTTP/1.0", "GET /?' HTTP/1.1", "PROPFIND / HTTP/1.1\r\nHost: a"]
    {
        let mut redis = broker.redis();
        redis.write(format!("{head}\r\n\r\nLPUSH l a\r\n"));
        assert!((0..3).any(|_| redis.reply() == "closed"));
    }
    broker.redis().expect("DBSIZE", "0");
}

#[test]
fn what_is_not_offered_says_so_and_spoils_a_transaction() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    for command in [
        "SET k v",
        "HSET k f v",
        "SADD k m",
        "EVAL x 0",
        "EXPIRE k 1",
        "LINSERT l BEFORE a b",
        "ZUNIONSTORE z 1 y",
        "ZRANGE z - + BYLEX",
        "SELECT 1",
        "CONFIG SET save x",
        "CLIENT TRACKING ON",
        "\"a\\r\\n+OK\"",
    ] {
        redis.expect(&format!("{command}; PING"), "-ERR *stowq does not offer*; PONG");
    }
    redis.expect(
        "MULTI; LPUSH l a; EXPIRE l 1; EXEC; DBSIZE",
        "OK; QUEUED; -ERR *; -EXECABORT *; 0",
    );
}

#[test]
fn a_message_and_a_name_may_be_exactly_as_large_as_their_limits() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    for (extra, expected) in [(0, "1"), (1, "-LIMIT_EXCEEDED *")] {
        let (body, name) = ("x".repeat((3 << 20) + extra), "n".repeat(1024 + extra));
        for words in
            [&["LPUSH", "l", &body][..], &["ZADD", "z", "1", &body], &["LPUSH", &name, "a"]]
        {
            redis.write(request(words));
            assert_like(&redis.reply(), expected);
        }
    }
}

#[test]
fn a_reply_or_a_transaction_past_the_limit_loses_nothing() {
    let broker = Broker::start_with(&["--max-request", "64KiB"]);
    let (mut redis, body) = (broker.redis(), "x".repeat(20_000));
    for n in 1..=5 {
        redis.ask(&format!("RPUSH l {body}; XADD s {n} f {body}; ZADD z 1 {n}{body}"));
    }
    for read in ["LRANGE l 0 -1", "XRANGE s - +", "ZRANGE z 0 -1", "XINFO STREAM s FULL"] {
        redis.expect(read, "-LIMIT_EXCEEDED the reply *");
    }
    redis.expect("XGROUP CREATE s g 0; XREADGROUP GROUP g c STREAMS s >", "OK; *");
    redis.expect("XPENDING s g; LPOP l 5", "[3, *; [*]");
    redis.expect("LLEN l", "2");
    redis.expect(
        &format!("MULTI; {}EXEC", format!("RPUSH l {body}; ").repeat(4)),
        "*-LIMIT_EXCEEDED a transaction *; -EXECABORT *",
    );
    redis.expect("LLEN l", "2");
}

#[test]
fn the_limit_on_a_reply_does_not_count_the_replies_before_it() {
    let broker = Broker::start_with(&["--max-request", "64KiB"]);
    let (mut redis, body) = (broker.redis(), "x".repeat(20_000));
    redis.ask(&format!("RPUSH l {body}; ZADD z 1 {body}"));
    assert!(!redis.ask(&["LINDEX l 0; ZRANGE z 0 0"; 9].join("; ")).contains("LIMIT"));
}
