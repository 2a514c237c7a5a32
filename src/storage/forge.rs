//! Gives a fuzzer's bytes the checksums that would otherwise keep them from every decoder.

use super::{
    BLOCK, Disk, FORMAT_VERSION,
    frame::{HEADER_BYTES, checksum},
    from_block, manifest,
    segment::{self, SegmentHeader},
};

/// How many bytes of the input go to the manifest, to the segment's header, and to each frame.
pub const PIECE_BYTES: usize = 256;

/// Makes a log of one segment.
pub fn log(disk: &dyn Disk, bytes: &[u8]) {
    let mut pieces = bytes.chunks(PIECE_BYTES);
    let mut block = |magic: &[u8]| {
        let value = pieces.next().unwrap_or_default();
        super::seal_block([magic, &FORMAT_VERSION.to_le_bytes(), value].concat())
    };
    let (manifest, mut file) = (block(manifest::MAGIC), block(segment::MAGIC));
    let salt = from_block(segment::MAGIC, &file).map_or(0, |header: SegmentHeader| header.salt);
    for piece in pieces {
        let (offset, mut frame) = (file.len() as u32, piece.to_vec());
        frame.resize(BLOCK as usize, 0);
        let [payloads, table, effects] =
            [8, 12, 16].map(|at| u32::from_le_bytes(*frame[at..].first_chunk().unwrap()) as usize);
        let start = HEADER_BYTES as usize + payloads;
        let body = frame.get(start..start + table + effects).unwrap_or_default();
        let sum = checksum(salt, offset, body);
        frame[20..24].copy_from_slice(&sum.to_le_bytes());
        let sum = checksum(salt, offset, &frame[4..HEADER_BYTES as usize]);
        frame[..4].copy_from_slice(&sum.to_le_bytes());
        file.extend(frame);
    }
    for (name, bytes) in [(manifest::NAME.into(), manifest), (segment::name(1), file)] {
        disk.create(&name).unwrap().write_at(&bytes, 0).unwrap();
    }
}

/// A frame with these effects, and payloads for them to take.
pub fn frame(effects: &[u8]) -> super::Frame {
    let mut open = super::OpenFrame::default();
    open.start(super::FrameId { index: 1, segment: 1, offset: BLOCK, checksum: 0 }, Vec::new());
    for byte in 0..64 {
        open.add_payload(None, |out| out.push(byte));
    }
    open.effects.extend(effects);
    let (id, bytes) = open.seal(0, 0);
    let (header, _) = super::frame::Header::decode(0, BLOCK, &bytes).unwrap();
    let body = &bytes[(HEADER_BYTES + header.payload_bytes) as usize..];
    let body = &body[..(header.table_bytes + header.effect_bytes) as usize];
    super::Frame::decode(id, &header, 0, body).unwrap()
}
