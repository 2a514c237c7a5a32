//! The same for the Redis protocol, where the broker's `COMMAND LIST` gives the list.

use super::*;
use crate::redis::{Redis, assert_like, request};

/// For each right, commands that need it on `my.*`. `*` is every name, `token` is any token at all,
/// and `nothing` is not even that.
const COMMANDS: &str = "
produce: LPUSH my.l a; RPUSH my.l a; LPUSHX my.l a; RPUSHX my.l a; ZADD my.z 1 a; ZINCRBY my.z 1 a
produce: XADD my.s * f v; PUBLISH my.c a; SPUBLISH my.c a
read: LLEN my.l; LRANGE my.l 0 0; LINDEX my.l 0; LPOS my.l a; ZSCORE my.z a; ZMSCORE my.z a
read: ZCARD my.z; ZCOUNT my.z 0 1; ZRANK my.z a; ZREVRANK my.z a; ZRANGE my.z 0 0; ZSCAN my.z 0
read: ZREVRANGE my.z 0 0; ZRANGEBYSCORE my.z 0 1; ZREVRANGEBYSCORE my.z 1 0; XLEN my.s
read: XRANGE my.s - +; XREVRANGE my.s + -; XREAD STREAMS my.s 0; XPENDING my.s g; WATCH my.l
read: XINFO STREAM my.s; XINFO GROUPS my.s; XINFO CONSUMERS my.s g; EXISTS my.l; TYPE my.l
consume: LPOP my.l; RPOP my.l; BLPOP my.l 0.001; BRPOP my.l 0.001; LMPOP 1 my.l LEFT
consume: BLMPOP 0.001 1 my.l LEFT; LTRIM my.l 0 0; LREM my.l 0 a; ZREM my.z a; ZPOPMIN my.z
consume: ZREMRANGEBYRANK my.z 0 0; ZREMRANGEBYSCORE my.z 0 1; ZPOPMAX my.z; BZPOPMIN my.z 0.001
consume: BZPOPMAX my.z 0.001; ZMPOP 1 my.z MIN; BZMPOP 0.001 1 my.z MIN; XTRIM my.s MAXLEN 9
consume: XDEL my.s 1; XDELEX my.s IDS 1 1; XACKDEL my.s g IDS 1 1; XACK my.s g 1
consume: XREADGROUP GROUP streams c STREAMS my.s >; XNACK my.s g FAIL IDS 1 1; XCLAIM my.s g c 0 1
consume: XAUTOCLAIM my.s g c 0 0; XGROUP CREATE my.s g 0; XGROUP CREATECONSUMER my.s g c
consume: XGROUP DELCONSUMER my.s g c
consume and produce: LMOVE my.l my.m LEFT LEFT; BLMOVE my.l my.m LEFT LEFT 0.001; LSET my.l 0 a
consume and produce: RPOPLPUSH my.l my.m; BRPOPLPUSH my.l my.m 0.001
produce and consume: XADD my.s MAXLEN 0 * f v
read or consume: SUBSCRIBE my.c; SSUBSCRIBE my.c; PUBSUB NUMSUB my.c; PUBSUB SHARDNUMSUB my.c
admin: XSETID my.s 9; XGROUP SETID my.s g 0; XGROUP DESTROY my.s g; DEL my.l; UNLINK my.l
admin on *: FLUSHALL; FLUSHDB; CLIENT LIST; CLIENT KILL ID 99999
token: SCAN 0; KEYS *; DBSIZE; PSUBSCRIBE *; UNSUBSCRIBE; SUNSUBSCRIBE; PUNSUBSCRIBE; MULTI; EXEC
token: PUBSUB CHANNELS; PUBSUB SHARDCHANNELS; PUBSUB NUMPAT; DISCARD; UNWATCH; PING; ECHO a; TIME
token: SELECT 0; CLIENT ID; CLIENT GETNAME; CLIENT SETNAME a; CLIENT SETINFO lib-ver 1; INFO; HELLO
token: CLIENT INFO; CONFIG GET *; COMMAND INFO; COMMAND COUNT; COMMAND LIST; COMMAND GETKEYS DEL a
token: XGROUP HELP; XINFO HELP; PUBSUB HELP; CLIENT HELP; CONFIG HELP; COMMAND HELP
nothing: AUTH a; QUIT; RESET";

const BOTH: &str = "consume,produce:my.*";

fn is_enough(grants: &str, needs: &str) -> bool {
    let (rights, pattern) = grants.split_once(':').unwrap();
    let has = |right: &str| pattern != "other.*" && (rights == "admin" || rights.contains(right));
    match needs {
        "token" | "nothing" => true,
        "admin on *" => grants == ROOT,
        _ => needs.split(" or ").any(|all| all.split(" and ").all(has)),
    }
}

fn log_in(broker: &Broker, grants: &str) -> Redis {
    let mut redis = broker.redis();
    redis.expect(&format!("AUTH {}", token(grants)), "OK");
    redis
}

#[test]
fn every_redis_command_needs_its_right() {
    let mut grants = all_grants();
    grants.push(BOTH.into());
    let broker = with_tokens(&Vec::from_iter(grants.iter().map(String::as_str)), &[]);
    let mut root = log_in(&broker, ROOT);
    let listed = root.ask("COMMAND LIST");
    let listed: BTreeSet<_> = listed.trim_matches(['[', ']']).split(", ").collect();
    let containers = listed.iter().filter_map(|name| Some(name.split_once('|')?.0)).collect();
    let mut unwalked = &listed - &containers;

    for (needs, commands) in COMMANDS.trim().lines().map(|line| line.split_once(": ").unwrap()) {
        for command in commands.split("; ") {
            let words = Vec::from_iter(command.split(' ').map(str::to_lowercase));
            let name = words[..1 + usize::from(containers.contains(&*words[0]))].join("|");
            unwalked.remove(&*name);
            let right = needs.split(' ').next().filter(|right| RIGHTS.contains(right));
            let advertised = right.map_or("[]".into(), |right| format!("[@{right}]"));
            root.expect(
                &format!("COMMAND INFO {name}"),
                &format!("[[{name}, *, {advertised}, [], [], []]]"),
            );

            root.ask("RPUSH my.l a; ZADD my.z 1 a; XGROUP CREATE my.s g 0 MKSTREAM");
            if needs != "nothing" {
                let attempts = format!("{command}; AUTH wrong-token-of-some-length; {command}");
                broker.redis().expect(&attempts, "-*NOAUTH *; -WRONGPASS *; -*NOAUTH *");
            }
            // Those that are refused go first, while the keys are still there.
            grants.sort_by_key(|grants| is_enough(grants, needs));
            for grants in &grants {
                let reply = log_in(&broker, grants).ask(command);
                let is_refused = reply.starts_with("-NOPERM");
                assert_eq!(
                    is_refused,
                    !is_enough(grants, needs),
                    "{command} with {grants}: {reply}"
                );
                assert!(
                    !reply.starts_with("-NOAUTH") && !reply.contains("wrong number"),
                    "{reply}"
                );
            }
        }
    }
    assert_eq!(unwalked, BTreeSet::new());
}

#[test]
fn a_narrow_token_sees_no_other_name_and_spoils_a_transaction_that_reaches_further() {
    let broker = with_tokens(&[ROOT, ELSEWHERE], &[]);
    let [mut root, mut subscriber] = [ROOT; 2].map(|grants| log_in(&broker, grants));
    let [mut narrow, mut listener] = [ELSEWHERE; 2].map(|grants| log_in(&broker, grants));
    root.ask("LPUSH my.l a; LPUSH other.l a");
    subscriber.ask("SUBSCRIBE my.c; SSUBSCRIBE my.c");
    narrow
        .expect("KEYS *; SCAN 0; DBSIZE; INFO keyspace", "[other.l]; [0, [other.l]]; 1; *keys=1,*");
    narrow.expect("PUBSUB CHANNELS; PUBSUB SHARDCHANNELS", "[]; []");
    listener.expect("SUBSCRIBE other.c my.c; PSUBSCRIBE *", "-NOPERM *; [psubscribe, *, 1]");
    root.ask("PUBLISH my.c a; PUBLISH other.c b");
    assert_eq!(listener.reply(), "[pmessage, *, other.c, b]");

    for command in
        ["DEL other.l my.l", "RPOPLPUSH other.l my.l", "BLPOP other.l my.l 0", "PUBLISH my.c a"]
    {
        narrow.expect(
            &format!("MULTI; LPOP other.l; {command}; EXEC"),
            "OK; QUEUED; -NOPERM *; -EXECABORT *",
        );
    }
    root.expect("LLEN my.l; LLEN other.l", "1; 1");
}

#[test]
fn a_token_holds_from_the_command_that_gives_it_until_the_one_that_ends_it() {
    let broker = with_tokens(&[ROOT, ELSEWHERE], &[]);
    let (mut redis, root, narrow) = (broker.redis(), token(ROOT), token(ELSEWHERE));
    redis.expect(
        &format!(
            "LLEN l; HELLO 3 AUTH anyone {root}; LPUSH l a; AUTH {narrow}; KEYS *; RESET; LLEN l"
        ),
        "-NOAUTH *; [server, *proto, 3, *]; 1; OK; []; RESET; -NOAUTH *",
    );
    let large = request(&["LPUSH", "l", &"x".repeat(100_000)]);
    redis.write(format!("AUTH {root}\r\n{large}RESET\r\n"));
    assert_eq!([(); 3].map(|()| redis.reply()), ["OK", "2", "RESET"]);
    redis.write(&large[..100]);
    assert_like(&redis.reply(), "-ERR Protocol error: *");
    assert!(!broker.log().contains(&root));
}

#[tokio::test]
async fn a_reload_closes_the_connections_of_a_removed_token() {
    let broker = with_tokens(&[ROOT, ELSEWHERE], &[]);
    let [mut waiter, mut subscriber, mut root] =
        [ELSEWHERE, ELSEWHERE, ROOT].map(|grants| log_in(&broker, grants));
    waiter.send("BLPOP other.l 0");
    subscriber.ask("SUBSCRIBE other.c");
    write_tokens(&broker, &[ROOT]);
    broker.signal(Signal::HUP);
    for redis in [&mut waiter, &mut subscriber] {
        assert_like(&redis.reply(), "-NOAUTH *");
        assert_eq!(redis.reply(), "closed");
    }
    root.expect("LPUSH other.l a; LLEN other.l; PUBLISH other.c a", "1; 1; 0");
}

#[test]
fn a_connection_that_never_authenticates_or_is_one_too_many_is_closed() {
    let broker = with_tokens(&[ROOT], &["--auth-timeout", "1s", "--max-connections", "2"]);
    let (mut known, mut stranger) = (log_in(&broker, ROOT), broker.redis());
    let mut extra = broker.redis();
    assert_like(&extra.reply(), "-ERR max number of clients reached*");
    assert_eq!([extra.reply(), stranger.reply()], ["closed", "closed"]);
    known.expect("PING", "PONG");
}
