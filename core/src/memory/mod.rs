//! An engine's memory.
//!
//! Bytes that have to wait are kept in [`Pages`]: unfinished input in a [`Chain`], and output in a
//! [`SendQueue`]. The [`Budget`] decides who may take pages. Receives land in [`Buffers`], which
//! are working memory: no receive ever waits for one.

mod arena;
mod budget;
mod buffers;
mod chain;
mod pages;
mod ring;
mod send_queue;

pub(crate) use arena::{Arena, cut, words};
pub(crate) use budget::{Budget, Claim, FrameLimits};
pub(crate) use buffers::{BufferId, BufferKind, BufferLayout, Buffers};
pub(crate) use chain::Chain;
pub(crate) use pages::{Log, Pages, Role, Span};
pub use ring::Ring;
pub(crate) use send_queue::{Placement, SendQueue, Source};
