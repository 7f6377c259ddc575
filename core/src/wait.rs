//! What can keep a connection from its next step.

/// What a connection waits for. Each but the last is a queue, which is served in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Any free memory. Even the reserve for light connections is used up.
    LightMemory,
    /// Memory under the budget's limit for heavy connections, or a pass to finish its frame.
    HeavyMemory,
    /// Memory for input that it cannot handle yet, so that it can give a receive block back.
    /// Nothing depends on this, so it is served last and nobody is evicted for it.
    SpareMemory,
    /// The next turn or a shorter outbox, after it sent much to other connections.
    FanOut,
    /// A member of a group that it broadcasts to, which is at the lag limit.
    Group,
    /// A worker.
    Job,
    /// Its own peer, partner or handler, whose next event wakes it.
    Event,
}

impl Wait {
    /// Those that are queues.
    pub const QUEUES: [Self; 6] = [
        Self::LightMemory,
        Self::HeavyMemory,
        Self::SpareMemory,
        Self::FanOut,
        Self::Group,
        Self::Job,
    ];
}
