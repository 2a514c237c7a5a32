//! What the targets in `fuzz/` call. Whatever the bytes, none of these may panic or hang.

use crate::{
    broker::check::Inspection,
    model::{Content, Message},
    resp::parse_all,
    sim::SimDisk,
    state::{Effect, Store},
    storage::{Index, forge},
};

/// The manifest, a segment's header, and frames with their payload tables.
pub fn log(bytes: &[u8]) {
    let disk = SimDisk::new(0);
    forge::log(&*disk, bytes);
    let inspection = Inspection::of(&*disk).unwrap();
    inspection.verify(&|done, total| assert!(done <= total)).unwrap();
    inspection.dump(|_| Ok::<_, ()>(())).unwrap();
}

/// Effects: decoded, applied, and salvaged.
pub fn effects(bytes: &[u8]) {
    let encoded = |effect: &Effect| {
        let mut bytes = Vec::new();
        effect.encode(&mut bytes);
        bytes
    };
    for once in Effect::decode(bytes).flatten().map(|effect| encoded(&effect)) {
        let twice: Vec<_> = Effect::decode(&once).map(|effect| encoded(&effect.unwrap())).collect();
        assert_eq!(twice, [once]);
    }
    let mut store = Store::new(None);
    let _ = store.replay(&forge::frame(bytes));
    store.messages_at(|_| true);
    store.salvage(|_| true, |_, _| Ok(())).unwrap();
}

/// A record of the index, of the kind in its first byte.
pub fn index(bytes: &[u8]) {
    let Some((kind, value)) = bytes.split_first() else { return };
    let (disk, key) = (SimDisk::new(0), u64::from(kind % 3) << 32);
    let hash = xxhash_rust::xxh3::xxh3_64_with_seed(value, key);
    disk.change_table(|rows| rows.insert(key, [value, &hash.to_le_bytes()].concat()));
    let mut store = Store::new(None);
    let _ = Index::open(&*disk).unwrap().load(|key, record| store.restore(key, record));
}

/// A block of a sequence.
pub fn block(bytes: &[u8]) {
    if let Some(entries) = crate::state::unpack(bytes) {
        assert_eq!(crate::state::unpack(&crate::state::pack(&entries)), Some(entries));
    }
}

pub fn payload(bytes: &[u8]) {
    let message = Message::from_payload(bytes.to_vec().into());
    let copy = Message::all(std::slice::from_ref(&message)).remove(0);
    assert!(copy.body() == message.body() && copy.fields().eq(message.fields()));
    assert_eq!(copy.body(), message.into_body());
}

/// Redis requests. They are the same however the bytes are split, and when written out and read back.
pub fn redis_request(bytes: &[u8]) {
    let [piece, limit, input @ ..] = bytes else { return };
    let max_bytes = 1 << (limit % 20);
    let whole = parse_all(input, usize::MAX, max_bytes);
    assert_eq!(parse_all(input, usize::from(*piece) + 1, max_bytes), whole);

    let mut written = Vec::new();
    for words in &whole.0 {
        assert!(!words.is_empty() && words.concat().len() <= max_bytes);
        written.extend(format!("*{}\r\n", words.len()).bytes());
        for word in words {
            written.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
        }
    }
    assert_eq!(parse_all(&written, usize::MAX, usize::MAX), (whole.0, Ok(())));
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::{
        sim::{Rig, history::Generator, seeds, setting},
        storage::Found,
    };

    /// Runs `target` on one of `samples` with a few bytes changed, added or removed, many times.
    fn mutate(target: fn(&[u8]), samples: &[Vec<u8>], rng: &mut Rng) {
        for _ in 0..150 {
            let mut bytes = rng.choice(samples).unwrap().clone();
            for _ in 0..rng.usize(..6) {
                let at = rng.usize(..=bytes.len()).min(rng.usize(..=bytes.len()));
                let removed = at..bytes.len().min(at + rng.usize(..10));
                let added = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)];
                let count = if rng.u32(..4) == 0 { rng.usize(..10) } else { removed.len() };
                bytes.splice(removed, std::iter::repeat_n(added, count));
            }
            let run = std::panic::catch_unwind(|| target(&bytes));
            assert!(run.is_ok(), "the input was {}", bytes.escape_ascii());
        }
    }

    #[test]
    fn the_redis_parser_survives_mutations_of_real_requests() {
        let sample =
            b"\x02\x06*2\r\n$4\r\nECHO\r\n$2\r\n\r\n\r\n*0\r\na \"b\\x41\" 'c'\r\n*1\r\n$0\r\n\r\n";
        seeds(10 * setting("STOWQ_FUZZ_SEEDS").unwrap_or(4), |seed| {
            mutate(redis_request, &[sample.to_vec()], &mut Rng::with_seed(seed));
        });
    }

    #[test]
    fn the_decoders_of_disk_bytes_survive_mutations_of_real_ones() {
        seeds(setting("STOWQ_FUZZ_SEEDS").unwrap_or(20), |seed| {
            let (mut rng, mut rig) = (Rng::with_seed(seed), Rig::new());
            rig.run(|txn| txn.push(b"list", None, &[&b"a"[..]; 20])).unwrap();
            rig.run(|txn| txn.push(b"list", None, &[&b"b"[..]])).unwrap();
            let files = ["manifest", "0000000001.seg"].map(|name| rig.disk.file(name));
            let blocks =
                [&files[0][12..], &files[1][12..]].into_iter().chain(files[1].chunks(4096).skip(1));
            let pieces = blocks.take(6).flat_map(|block| &block[..forge::PIECE_BYTES]);
            mutate(log, &[pieces.copied().collect()], &mut rng);

            rig.run(|txn| txn.push(b"kept", None, &[&b"a"[..]; 20])).unwrap();
            Generator::new(rng.fork()).exercise(&mut rig, 40);
            let found = Found::open(&*rig.disk).unwrap();
            let mut frames = found.frames(0);
            let frames: Vec<_> = std::iter::from_fn(|| frames.read().unwrap()).collect();
            let runs = frames.chunks(8).map(|run| run.iter().flat_map(|it| it.effects.clone()));
            mutate(effects, &Vec::from_iter(runs.map(Iterator::collect)), &mut rng);

            rig.await_first_checkpoint();
            let rows = rig.disk.change_table(|rows| rows.clone()).into_iter();
            let (blocks, pages): (Vec<_>, Vec<_>) = rows
                .map(|(key, record)| [&[(key >> 32) as u8], &record[..record.len() - 8]].concat())
                .partition(|record| record[0] == 3);
            mutate(index, &pages, &mut rng);
            mutate(block, &Vec::from_iter(blocks.iter().map(|it| it[1..].to_vec())), &mut rng);
            mutate(payload, &[b"\x01\0\0\0a\x01\0\0\0k\x02\0\0\0vv".to_vec()], &mut rng);
        });
    }
}
