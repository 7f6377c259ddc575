//! How a stream of bytes is cut into frames, and how a payload becomes one.
//!
//! | Format | Framing |
//! |---|---|
//! | a length, then the payload | [`LengthField`], [`Varint`] |
//! | the payload, then a terminator | [`Lines`], [`Delimiter`] |
//! | records of one size | [`Fixed`] |
//! | bytes as they arrive | [`Raw`] |
//! | anything else | implement [`Framing`] |

mod decoder;
mod delimiter;
mod encoder;
mod fixed;
mod format;
mod length;
mod prefix;
mod short;
mod varint;

pub(crate) use decoder::Decoder;
pub use delimiter::{Delimiter, Lines};
pub use encoder::Encoder;
pub use fixed::{Fixed, Raw};
pub use format::{DecodeState, Decoded, FrameError, Framing, Shape, measure};
pub(crate) use format::{encode, total_len};
pub use length::LengthField;
pub use prefix::Prefix;
pub(crate) use prefix::PrefixWriter;
pub use varint::Varint;
