//! Groups: who is in which, how far each member is behind, and delivering a frame to all of them.

mod broadcast;
mod lag;
mod members;

pub(crate) use broadcast::Delivery;
pub(crate) use lag::{LagLimits, Lags};
pub(crate) use members::Members;
