//! What a server's threads and handles share.

use std::sync::Arc;

use millpond_core::framing::Framing;

use super::directory::Directory;
use super::endpoint::Endpoint;
use super::inbox::Inbox;
use super::settings::Settings;
use super::sizing::Plan;
use super::stop::Stop;
use crate::driver::Waker;
use crate::sync::Padded;

pub(crate) struct Shared<M> {
    settings: Settings,
    plan: Plan,
    endpoints: Vec<Endpoint>,
    directory: Directory,
    inboxes: Box<[Padded<Inbox<M>>]>,
}

impl<M> Shared<M> {
    /// There is a framing for each endpoint, and a waker for each shard.
    pub fn new(
        settings: Settings,
        plan: Plan,
        endpoints: Vec<Endpoint>,
        framings: &[Arc<dyn Framing>],
        wakers: Vec<Waker>,
    ) -> Self {
        let directory = Directory::new(&settings, &plan, framings, wakers);
        let inboxes =
            plan.shards().iter().map(|shard| Padded(Inbox::new(&shard.capacity))).collect();
        Self { settings, plan, endpoints, directory, inboxes }
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline]
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    #[inline]
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    #[inline]
    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    #[inline]
    pub fn inboxes(&self) -> &[Padded<Inbox<M>>] {
        &self.inboxes
    }

    /// Tells the handles that the server is gone, and removes its socket files.
    pub fn close(&self) {
        // The inboxes close first, so that the handles that the stop wakes find them closed.
        self.inboxes.iter().for_each(|inbox| inbox.close());
        self.directory.stop(Stop::Graceful);
        self.endpoints.iter().for_each(Endpoint::remove_file);
    }
}
