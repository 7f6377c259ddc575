//! Framings that add nothing to the payload.

use super::encoder::Encoder;
use super::format::{DecodeState, Decoded, FrameError, Framing};

/// Frames that all have one size.
///
/// ```
/// use millpond_core::framing::{Fixed, measure};
///
/// assert_eq!(measure(&Fixed::new(4), b"ping"), Ok(4));
/// assert!(measure(&Fixed::new(4), b"hi").is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fixed(usize);

/// No framing: the handler gets bytes as they arrive, a largest frame at most at a time.
///
/// ```
/// use millpond_core::framing::{Raw, measure};
///
/// assert_eq!(measure(&Raw, b"anything\n"), Ok(9));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Raw;

impl Fixed {
    /// Frames of `size` bytes.
    ///
    /// # Panics
    /// If `size` is 0.
    pub const fn new(size: usize) -> Self {
        assert!(size > 0, "a fixed frame has at least one byte");
        Self(size)
    }
}

impl Framing for Fixed {
    fn decode(
        &self,
        _: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        match self.0 {
            size if size > max_frame => Err(FrameError::TooLarge),
            size if size > input.len() => Ok(Decoded::Incomplete { need: size }),
            size => Ok(Decoded::Frame { payload: 0..size, size }),
        }
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        if payload.len() != self.0 {
            return Err(FrameError::Malformed("the payload does not have the fixed size"));
        }
        out.put_payload(payload);
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len
    }
}

impl Framing for Raw {
    fn decode(
        &self,
        _: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let size = input.len().min(max_frame);
        Ok(Decoded::Frame { payload: 0..size, size })
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        out.put_payload(payload);
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len
    }
}
