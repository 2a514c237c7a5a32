//! The wide sweep's Redis commands.

use anyhow::Result;
use stowq::cli::bench::{bodies::Bodies, resp::Resp};

use super::{Script, Timings};

/// `{me}` is the connection's name, `{body}` this pass's body, `{mid}` half a key's length, and
/// `{id}` the stream id that `XADD` or `XREADGROUP` last returned.
const COMMANDS: &[&str] = &[
    "PING",
    "LPUSH list {body}",
    "LREM list 1 {body}",
    "RPUSH list {body}",
    "LPOP list",
    "LPUSHX list {body}",
    "RPOP list",
    "RPUSHX list {body}",
    "BLPOP list 1",
    "LPUSH list {body} {body} {body}",
    "BRPOP list 1",
    "LMPOP 1 list RIGHT",
    "BLMPOP 1 1 list RIGHT",
    "LMOVE list list RIGHT LEFT",
    "BLMOVE list list RIGHT LEFT 1",
    "RPOPLPUSH list list",
    "LLEN list",
    "LINDEX list {mid}",
    "LRANGE list {mid} {mid}",
    "LTRIM list 0 -1",
    "ZADD delayed 500000000000 {body}",
    "ZSCORE delayed {body}",
    "ZREM delayed {body}",
    "ZADD delayed 1 {body}",
    "ZPOPMIN delayed",
    "ZADD delayed 2 {body}",
    "BZPOPMIN delayed 1",
    "ZADD delayed 0 {body}",
    "ZREMRANGEBYSCORE delayed 0 0",
    "ZCARD delayed",
    "ZCOUNT delayed 0 500000000000",
    "ZRANGE delayed {mid} {mid}",
    "ZRANGEBYSCORE delayed 500000000000 +inf LIMIT 0 1",
    "XADD stream * body {body}",
    "XRANGE stream {id} + COUNT 1",
    "XREVRANGE stream + - COUNT 1",
    "XREAD COUNT 1 STREAMS stream 0",
    "XLEN stream",
    "XREADGROUP GROUP bench {me} COUNT 1 STREAMS stream >",
    "XPENDING stream bench",
    "XPENDING stream bench - + 10",
    "XCLAIM stream bench {me} 0 {id}",
    "XAUTOCLAIM stream bench {me} 3600000 0 COUNT 1",
    "XACK stream bench {id}",
    "XDEL stream {id}",
    "XTRIM stream MINID 1",
    "XINFO STREAM stream",
    "XINFO GROUPS stream",
    "XINFO CONSUMERS stream bench",
    "XGROUP CREATE stream {me} 0",
    "XGROUP SETID stream {me} $",
    "XGROUP CREATECONSUMER stream {me} {me}",
    "XGROUP DELCONSUMER stream {me} {me}",
    "XGROUP DESTROY stream {me}",
    "PUBLISH channel {body}",
    "PUBSUB CHANNELS",
    "PUBSUB NUMSUB channel",
    "LPUSH {me} {body}",
    "TYPE {me}",
    "EXISTS {me}",
    "DEL {me}",
    "SCAN 0 COUNT 100",
    "DBSIZE",
    "INFO",
];

pub struct Commands {
    connection: Resp,
    name: String,
    middle: String,
    id: Vec<u8>,
}

impl Commands {
    pub fn new(connection: Resp, name: String, messages: u64) -> Self {
        Self { connection, name, middle: (messages / 2).to_string(), id: Vec::new() }
    }
}

#[tonic::async_trait(?Send)]
impl Script for Commands {
    async fn create_group(&mut self, group: &str) -> Result<()> {
        self.connection.call(&format!("XGROUP CREATE stream {group} 0")).await.map(drop)
    }

    async fn pass(&mut self, timings: &Timings, bodies: &Bodies) -> Result<()> {
        // Reversed, so that it is none of the members that the delayed set was filled with.
        let body: Vec<u8> = bodies.take(1)[0].iter().rev().copied().collect();
        for &command in COMMANDS {
            let words = command.split(' ').map(|word| match word {
                "{me}" => self.name.as_bytes(),
                "{body}" => &body,
                "{mid}" => self.middle.as_bytes(),
                "{id}" => &self.id,
                word => word.as_bytes(),
            });
            self.connection.command(&words.collect::<Vec<_>>());
            let id_place = ["XADD", "XREADGROUP"].iter().position(|name| command.starts_with(name));
            let reply = self.connection.replies(1, |place, word| {
                if Some(place) == id_place {
                    self.id = word.to_vec();
                }
            });
            timings.time(command, reply).await?;
        }
        Ok(())
    }
}
