//! Running the user's code so that its panic does not unwind through the engine.

/// Runs a hook, and says whether it finished without a panic.
pub type Guard = fn(&mut dyn FnMut()) -> bool;

/// What `work` returns, or `None` if it panicked.
#[inline(always)]
pub(crate) fn guarded<R>(guard: Guard, work: impl FnOnce() -> R) -> Option<R> {
    if !cfg!(panic = "unwind") {
        return Some(work());
    }
    let (mut work, mut result) = (Some(work), None);
    guard(&mut || result = work.take().map(|work| work()));
    result
}
