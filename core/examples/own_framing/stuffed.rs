//! A framing for a noisy line: `7E`, the payload and its checksum with byte stuffing, `7E`.

use millpond_core::framing::{DecodeState, Decoded, Encoder, FrameError, Framing, Shape};

/// Skips junk between frames and drops damaged frames, but gives up on the third in a row.
#[derive(Clone, Copy, Debug)]
pub struct Stuffed;

const FLAG: u8 = 0x7E;
/// Inside a frame, a flag or an escape is sent as this, then the byte with [`FLIP`] flipped.
const ESCAPE: u8 = 0x7D;
const FLIP: u8 = 0x20;

impl Framing for Stuffed {
    fn decode(
        &self,
        state: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        if input[0] != FLAG {
            return Ok(Decoded::Skip(find_flag(input, 0).unwrap_or(input.len())));
        }

        // Resume where the last call stopped, or a peer that trickles costs quadratic time.
        let end = find_flag(input, state.scanned.max(1) as usize);
        if end.unwrap_or(input.len()) >= self.wire_len(max_frame) {
            return Err(FrameError::TooLarge);
        }
        let Some(end) = end else {
            state.scanned = input.len() as u32;
            return Ok(Decoded::Incomplete { need: 0 });
        };
        if end == 1 {
            // An idle line repeats the flag.
            return Ok(Decoded::Skip(1));
        }

        // These bytes are consumed whatever happens next, so they may be rewritten.
        let [damaged_in_a_row, ..] = &mut state.words;
        if let Some((payload, sum)) = unstuff(&mut input[1..end]).and_then(<[u8]>::split_last_chunk)
            && checksum(payload) == *sum
        {
            *damaged_in_a_row = 0;
            return Ok(Decoded::Frame { payload: 1..1 + payload.len(), size: end + 1 });
        }
        *damaged_in_a_row += 1;
        match damaged_in_a_row {
            // The second flag stays: if this frame lost its end, that flag opens the next one.
            ..3 => Ok(Decoded::Skip(end)),
            _ => Err(FrameError::Malformed("three damaged frames in a row")),
        }
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        out.put(&[FLAG]);
        for &byte in payload.iter().chain(&checksum(payload)) {
            match byte {
                FLAG | ESCAPE => out.put(&[ESCAPE, byte ^ FLIP]),
                _ => out.put(&[byte]),
            }
        }
        out.put(&[FLAG]);
        Ok(())
    }

    /// Two flags, and an escape for every byte of the payload and the checksum.
    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len.saturating_mul(2).saturating_add(6)
    }

    fn shape(&self) -> Shape {
        Shape::Terminated(FLAG)
    }
}

fn find_flag(input: &[u8], from: usize) -> Option<usize> {
    input[from..].iter().position(|&byte| byte == FLAG).map(|at| from + at)
}

/// Removes the escapes in place, unless the bytes end in the middle of one.
fn unstuff(bytes: &mut [u8]) -> Option<&[u8]> {
    let (mut read, mut written) = (0, 0);
    while read < bytes.len() {
        let escaped = bytes[read] == ESCAPE;
        bytes[written] = if escaped { bytes.get(read + 1)? ^ FLIP } else { bytes[read] };
        read += 1 + usize::from(escaped);
        written += 1;
    }
    Some(&bytes[..written])
}

/// CRC-16/X-25, low byte first, as HDLC and PPP send it.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let shift = |crc: u16, _| (crc >> 1) ^ ((crc & 1) * 0x8408);
    let crc = bytes.iter().fold(0xFFFF, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), shift));
    (!crc).to_le_bytes()
}
