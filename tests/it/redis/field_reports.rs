//! Faults that users of other queues have met, as a Redis client would meet them.

use super::*;

/// jedis-mock issue 771.
#[test]
fn waiters_are_served_in_order_and_one_that_has_gone_takes_nothing() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    redis.expect("XGROUP CREATE s g $ MKSTREAM", "OK");
    for (wait, add) in [
        ("BLPOP l 0", "RPUSH l x y"),
        ("BLMOVE l m LEFT LEFT 0", "RPUSH l x y"),
        ("BZPOPMIN z 0", "ZADD z 1 x 2 y"),
        ("XREADGROUP GROUP g c COUNT 1 BLOCK 0 STREAMS s >", "XADD s * f x; XADD s * f y"),
    ] {
        let [a, mut b, mut c] = [1, 2, 3].map(|nth| broker.blocked(wait, nth));
        drop(a);
        redis.until("INFO clients", "blocked_clients:2\r");
        redis.ask(add);
        assert_like(&b.reply(), "*x*");
        assert_like(&c.reply(), "*y*");
    }
}

/// kvrocks issue 2473, and go-redis issue 697 for the waits that run out.
#[test]
fn a_push_that_races_a_wait_is_neither_missed_nor_lost() {
    let broker = Broker::start();
    let (mut consumer, mut producer) = (broker.redis(), broker.redis());
    for n in 0..300 {
        let command = if n % 2 == 0 { "BRPOP l 0" } else { "BRPOP l 0.001" };
        consumer.send(command);
        thread::sleep(Duration::from_micros(n % 2 * n * 8));
        producer.expect(&format!("LPUSH l {n}"), "1");
        match consumer.reply() {
            reply if reply == "nil" => consumer.expect("RPOP l", &n.to_string()),
            reply => assert_eq!(reply, format!("[l, {n}]")),
        }
    }
}

/// redis issue 6887.
#[test]
fn deleting_a_stream_or_its_group_ends_a_group_reader_s_wait() {
    let broker = Broker::start();
    for delete in ["DEL s", "XGROUP DESTROY s g", "FLUSHALL"] {
        broker.redis().expect("XGROUP CREATE s g $ MKSTREAM", "OK");
        let mut reader = broker.blocked("XREADGROUP GROUP g c BLOCK 0 STREAMS s >", 1);
        broker.redis().ask(delete);
        assert_like(&reader.reply(), "-NOGROUP *");
    }
}

/// redis issue 13957.
#[test]
fn lag_is_right_after_a_trim_passes_a_group() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    redis.ask(
        &("XADD s * f v; ".repeat(5)
            + "XGROUP CREATE s g 0; XREADGROUP GROUP g c COUNT 1 STREAMS s >"),
    );
    redis.expect("XTRIM s MAXLEN 1; XINFO GROUPS s", "4; [[*lag, 1]]");
    redis.expect("XREADGROUP GROUP g c STREAMS s >; XINFO GROUPS s", "[[s, *; [[*lag, 0]]");
}

/// redis issue 14565, where the time is that at which a pending entry has been idle long enough.
#[test]
fn a_reader_that_waits_to_claim_is_woken_by_time_alone() {
    let broker = Broker::start();
    let mut redis = broker.redis();
    redis.ask("XADD s 1 f v; XGROUP CREATE s g 0; XREADGROUP GROUP g a STREAMS s >");
    let reply = redis.ask("XREADGROUP GROUP g b BLOCK 0 CLAIM 100 STREAMS s >");
    let idle_ms =
        reply.strip_prefix("[[s, [[1-0, [f, v], ").unwrap().strip_suffix(", 1]]]]").unwrap();
    assert!(idle_ms.parse::<u64>().unwrap() >= 100);
}

/// laravel issue 22939, and nats-server issue 6611.
#[test]
fn what_is_pending_and_a_drained_stream_s_last_id_outlive_a_crash_and_the_index() {
    let mut broker = Broker::start();
    broker.redis().ask("XADD s 5 f v; XADD s 7 f v; XGROUP CREATE s g 0; XREADGROUP GROUP g a STREAMS s >; XDEL s 7");
    broker.kill();
    std::fs::remove_dir_all(broker.data_dir.join("index")).unwrap();
    broker.restart();
    let mut redis = broker.redis();
    redis.expect("XADD s 7-* f v; XAUTOCLAIM s g b 0 0", "7-1; [0-0, [[5-0, [f, v]]], [7-0]]");
    redis.expect("XPENDING s g - + 9", "[[5-0, b, *, 2]]");
}

/// redis issue 5660.
#[test]
fn a_pattern_of_many_stars_gets_an_answer() {
    let broker = Broker::start();
    let (pattern, name, mut subscriber) = ("a*".repeat(30) + "b", "a".repeat(60), broker.redis());
    subscriber.ask(&format!("PSUBSCRIBE {pattern}"));
    broker.redis().expect(&format!("PUBLISH {name} m; LPUSH {name} m; KEYS {pattern}"), "0; 1; []");
}

/// go-redis issue 915.
#[test]
fn nothing_published_right_after_a_confirmation_is_missed() {
    let broker = Broker::start();
    let (mut subscriber, mut publisher) = (broker.redis(), broker.redis());
    for n in 1..=1_000 {
        subscriber.expect(&format!("SUBSCRIBE {n}"), &format!("[subscribe, {n}, {n}]"));
        publisher.expect(&format!("PUBLISH {n} m"), "1");
        assert_eq!(subscriber.reply(), format!("[message, {n}, m]"));
    }
}

/// KurrentDB issue 2544.
#[test]
fn a_subscriber_that_stops_reading_is_cut_off_and_told_while_others_go_on() {
    let broker = Broker::start();
    let [mut stalled, mut reading, mut publisher] = [(); 3].map(|()| broker.redis());
    stalled.ask("SUBSCRIBE c");
    reading.ask("SUBSCRIBE c");
    let body = "x".repeat(1 << 20);
    let published = (0..100).position(|_| {
        publisher.write(request(&["PUBLISH", "c", &body]));
        assert!(reading.reply().len() > body.len());
        publisher.reply() == "1"
    });
    assert!(published.is_some_and(|published| published >= 31), "{published:?}");
    let last = std::iter::repeat_with(|| stalled.reply()).find(|reply| reply.len() < body.len());
    assert_like(&last.unwrap(), "-SLOW_SUBSCRIBER *");
    assert_eq!(stalled.reply(), "closed");
}

/// nats-server issue 7654.
#[test]
fn a_full_disk_refuses_producers_and_is_drained_by_consumers() {
    let broker = Broker::start_with(&["--max-disk", "16MiB"]);
    let (mut redis, body) = (broker.redis(), "x".repeat(60_000));
    let push = format!("LPUSH l {body}");
    let accepted = (0..400).position(|_| redis.ask(&push).starts_with("-DISK_FULL")).unwrap();
    redis.expect(&format!("XADD s * f {body}; ZADD z 1 {body}"), "-DISK_FULL *; -DISK_FULL *");
    (0..accepted).for_each(|_| redis.expect("RPOP l", &body));
    redis.until(&format!("{push}; LLEN l"), "1; 1");
}
