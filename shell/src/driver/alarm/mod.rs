//! The one-shot timer behind [`Driver::set_alarm`](super::Driver::set_alarm).

#[cfg(target_os = "linux")]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(target_os = "linux")]
pub(super) use self::linux::Alarm;
#[cfg(windows)]
pub(super) use self::windows::Alarm;
