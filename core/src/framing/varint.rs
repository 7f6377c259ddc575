//! Frames whose length is a base-128 varint.

use super::encoder::Encoder;
use super::format::{DecodeState, Decoded, FrameError, Framing, SHORT_HEADER, cut_field};

/// Frames with a varint length, as in protobuf's delimited streams, Minecraft and MQTT.
///
/// The length counts the bytes after it. The handler gets a frame without the length, and sends
/// it the same way.
///
/// ```
/// use millpond_core::framing::Varint;
///
/// const PROTOBUF: Varint = Varint::new();
/// /// The packet type is the first byte of each payload.
/// const MQTT: Varint = Varint::new().offset(1);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Varint {
    offset: u16,
}

/// Enough for 32 bits, which is more than any frame.
const MAX_WIDTH: usize = 5;

impl Varint {
    /// The length comes first.
    pub const fn new() -> Self {
        Self { offset: 0 }
    }

    /// The length comes after this many bytes.
    pub const fn offset(self, offset: u16) -> Self {
        Self { offset }
    }
}

impl Framing for Varint {
    fn decode(
        &self,
        _: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let offset = usize::from(self.offset);
        let mut length = 0u64;
        for width in 1..=MAX_WIDTH {
            let Some(&byte) = input.get(offset + width - 1) else {
                return Ok(Decoded::Incomplete { need: offset + width });
            };
            length |= u64::from(byte & 0x7F) << (7 * (width - 1));
            if length + offset as u64 > max_frame as u64 {
                return Err(FrameError::TooLarge);
            }
            if byte < 0x80 {
                let size = (offset + width).saturating_add(length as usize);
                return Ok(match input.len() < size {
                    true => Decoded::Incomplete { need: size },
                    false => cut_field(input, offset, width, size),
                });
            }
        }
        Err(FrameError::Malformed("the varint length is longer than five bytes"))
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        let (before, body) = payload.split_at_checked(self.offset.into()).ok_or(SHORT_HEADER)?;
        let mut length = u32::try_from(body.len()).map_err(|_| FrameError::TooLarge)?;
        if !before.is_empty() {
            out.put(before);
        }
        while length >= 0x80 {
            out.put(&[length as u8 | 0x80]);
            length >>= 7;
        }
        out.put(&[length as u8]);
        out.put_payload(body);
        Ok(())
    }

    /// A peer may pad a short length to the full width.
    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len.saturating_add(MAX_WIDTH)
    }
}
