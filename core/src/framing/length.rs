//! Frames whose header has a length of fixed width.

use super::encoder::Encoder;
use super::format::{DecodeState, Decoded, FrameError, Framing, SHORT_HEADER, Shape, cut_field};
use super::prefix::Prefix;

/// Frames with a length field of 1 to 8 bytes.
///
/// A frame takes `offset + width + length + adjustment` bytes. The handler gets it without the
/// field, and sends it the same way: bytes in front of the field stay in front of the payload.
///
/// ```
/// use millpond_core::framing::LengthField;
///
/// const MODBUS_TCP: LengthField = LengthField::U16_BE.offset(4);
/// const POSTGRES: LengthField = LengthField::U32_BE.offset(1).adjustment(-4);
/// const MYSQL: LengthField = LengthField::little_endian(3).adjustment(1);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LengthField {
    length_mask: u64,
    magic_mask: u64,
    magic: u64,
    adjustment: i32,
    offset: u16,
    field: Prefix,
    /// Where the length starts within the field, in bits.
    shift: u8,
    keep_header: bool,
    reject_empty: bool,
}

impl LengthField {
    /// One byte of payload length.
    pub const U8: Self = Self::big_endian(1);
    /// Two bytes of payload length, most significant first.
    pub const U16_BE: Self = Self::big_endian(2);
    /// Two bytes of payload length, least significant first.
    pub const U16_LE: Self = Self::little_endian(2);
    /// Four bytes of payload length, most significant first.
    pub const U32_BE: Self = Self::big_endian(4);
    /// Four bytes of payload length, least significant first.
    pub const U32_LE: Self = Self::little_endian(4);

    /// A field of `width` bytes, most significant first.
    ///
    /// # Panics
    /// Unless `width` is 1 to 8.
    pub const fn big_endian(width: u8) -> Self {
        Self::plain(Prefix::new(width, true))
    }

    /// A field of `width` bytes, least significant first.
    ///
    /// # Panics
    /// Unless `width` is 1 to 8.
    pub const fn little_endian(width: u8) -> Self {
        Self::plain(Prefix::new(width, false))
    }

    /// HP-Socket's PACK format: a little-endian word with a 10-bit flag above a 22-bit length.
    /// A flag of 0 is not checked.
    ///
    /// # Panics
    /// If `flag` is above 0x3FF.
    pub const fn hp_pack(flag: u16) -> Self {
        assert!(flag <= 0x3FF, "a PACK flag has 10 bits");
        let field = Self { reject_empty: true, ..Self::U32_LE.mask(0x3F_FFFF) };
        if flag == 0 { field } else { field.magic((flag as u64) << 22) }
    }

    /// The field comes after this many bytes.
    pub const fn offset(self, offset: u16) -> Self {
        Self { offset, ..self }
    }

    /// Added to the length to give the number of bytes after the field.
    pub const fn adjustment(self, adjustment: i32) -> Self {
        Self { adjustment, ..self }
    }

    /// The handler gets and sends whole frames, field included. Sending fills in the length and
    /// any magic, and keeps the field's other bits.
    pub const fn keep_header(self) -> Self {
        Self { keep_header: true, ..self }
    }

    /// Only these bits of the field are the length.
    ///
    /// # Panics
    /// Unless they are one run of bits within the field, apart from any magic.
    pub const fn mask(self, mask: u64) -> Self {
        assert!(mask != 0 && mask & !self.field.max() == 0, "the mask must lie within the field");
        assert!(mask & self.magic_mask == 0, "set the mask before the magic");
        let shift = mask.trailing_zeros();
        let length_mask = mask >> shift;
        assert!(length_mask & length_mask.wrapping_add(1) == 0, "the mask must be one run of bits");
        Self { length_mask, shift: shift as u8, ..self }
    }

    /// The field's bits outside the [mask](Self::mask) must equal `magic`.
    ///
    /// # Panics
    /// If `magic` has bits inside the mask or outside the field.
    pub const fn magic(self, magic: u64) -> Self {
        let magic_mask = self.field.max() & !(self.length_mask << self.shift);
        assert!(magic & !magic_mask == 0, "the magic must lie in the field, outside the mask");
        Self { magic, magic_mask, ..self }
    }

    const fn plain(field: Prefix) -> Self {
        Self {
            length_mask: field.max(),
            magic_mask: 0,
            magic: 0,
            adjustment: 0,
            offset: 0,
            field,
            shift: 0,
            keep_header: false,
            reject_empty: false,
        }
    }

    /// The field at the start of `bytes`, if all of it is there.
    #[inline]
    fn read(&self, bytes: &[u8]) -> Option<u64> {
        let word = bytes.first_chunk().copied().or_else(|| {
            let field = bytes.get(..self.field.width())?;
            Some(core::array::from_fn(|at| field.get(at).copied().unwrap_or(0)))
        });
        Some(self.field.read(word?))
    }

    /// How many bytes follow a field with this value.
    fn body_len(&self, field: u64) -> Result<u64, FrameError> {
        if field & self.magic_mask != self.magic {
            return Err(FrameError::Malformed("the header has the wrong magic number"));
        }
        let length = field >> self.shift & self.length_mask;
        if self.reject_empty && length == 0 {
            return Err(EMPTY);
        }
        length.checked_add_signed(self.adjustment.into()).ok_or(match self.adjustment < 0 {
            true => FrameError::Malformed("the length is shorter than the header"),
            false => FrameError::TooLarge,
        })
    }

    /// Splits a payload around the field, and works out the field.
    fn lay_out<'p>(&self, payload: &'p [u8]) -> Result<(&'p [u8], u64, &'p [u8]), FrameError> {
        let (before, mut body) =
            payload.split_at_checked(self.offset.into()).ok_or(SHORT_HEADER)?;
        let mut field = self.magic;
        if self.keep_header {
            let ours = self.magic_mask | self.length_mask << self.shift;
            field |= self.read(body).ok_or(SHORT_HEADER)? & !ours;
            body = &body[self.field.width()..];
        }
        let length = (body.len() as u64).checked_add_signed(-i64::from(self.adjustment));
        match length.ok_or(SHORT_HEADER)? {
            0 if self.reject_empty => Err(EMPTY),
            length if length > self.length_mask => Err(FrameError::TooLarge),
            length => Ok((before, field | length << self.shift, body)),
        }
    }
}

const EMPTY: FrameError = FrameError::Malformed("the format has no empty frames");

impl Framing for LengthField {
    fn decode(
        &self,
        _: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let (offset, width) = (usize::from(self.offset), self.field.width());
        let Some(field) = input.get(offset..).and_then(|rest| self.read(rest)) else {
            return Ok(Decoded::Incomplete { need: offset + width });
        };
        let header = if self.keep_header { offset + width } else { offset };
        let body = self.body_len(field)?;
        if body.saturating_add(header as u64) > max_frame as u64 {
            return Err(FrameError::TooLarge);
        }
        let size = (offset + width).saturating_add(body as usize);
        Ok(if input.len() < size {
            Decoded::Incomplete { need: size }
        } else if self.keep_header {
            Decoded::Frame { payload: 0..size, size }
        } else {
            cut_field(input, offset, width, size)
        })
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        let (before, field, body) = self.lay_out(payload)?;
        if !before.is_empty() {
            out.put(before);
        }
        out.put_word(self.field.write(field), self.field.width());
        out.put_payload(body);
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len.saturating_add(if self.keep_header { 0 } else { self.field.width() })
    }

    fn shape(&self) -> Shape {
        if *self == Self::plain(self.field) { Shape::Prefixed(self.field) } else { Shape::Other }
    }
}
