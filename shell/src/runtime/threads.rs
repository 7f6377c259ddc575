//! Binds a server, starts its threads, lends them their memory, and waits for them.

use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{io, thread};

use millpond_core::{Config, Engine, Handler, Storage};
use socket2::Socket;

use super::connect_thread::ConnectThread;
use super::endpoint::{Endpoint, ListenerSettings};
use super::event_loop::{EventLoop, ThreadContext};
use super::fit::{check_reservable, choose_backend, fit_descriptors, fit_memory};
use super::host;
use super::jobs::JobDispatcher;
use super::role::{self, Role};
use super::settings::{ConnectionLimits, Settings};
use super::shared::Shared;
use super::stop::Stop;
use crate::driver::{Backend, Driver, Reactor, WithDriver};
use crate::log::LogThread;
use crate::storage::HeapStorage;
use crate::workers::manager_thread;

/// A server that has its sockets and kernel objects, and is ready to run.
pub(crate) struct Runtime<M> {
    shared: CloseOnDrop<M>,
    backend: Backend,
    reactors: Vec<Reactor>,
    sockets: Vec<Socket>,
    log_thread: LogThread,
}

/// Tells the handles that the server is gone, whether or not it ever ran.
struct CloseOnDrop<M>(Arc<Shared<M>>);

impl<M> Runtime<M> {
    /// Fits the settings to the host, and only then binds the listeners.
    pub fn bind(
        mut settings: Settings,
        limits: ConnectionLimits,
        listeners: Vec<ListenerSettings>,
    ) -> io::Result<Self> {
        let arena_bytes = host::limit_malloc_arenas();
        let log_thread = LogThread::start()?;
        let framings: Vec<_> =
            listeners.iter().map(|listener| listener.framing_or(&settings.framing)).collect();
        fit_descriptors(&mut settings, limits, &framings)?;
        let plan = fit_memory(&mut settings, &framings, host::memory())?;
        let (backend, reactors) = choose_backend(settings.backend, plan.shards().len())?;
        let (reactors, wakers): (_, Vec<_>) = reactors.into_iter().unzip();
        check_reservable(&plan, arena_bytes)?;
        let (sockets, endpoints) = Endpoint::bind_all(listeners, &settings)?;
        let shared = Arc::new(Shared::new(settings, plan, endpoints, &framings, wakers));
        Ok(Self { shared: CloseOnDrop(shared), backend, reactors, sockets, log_thread })
    }

    pub fn shared(&self) -> &Arc<Shared<M>> {
        &self.shared.0
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Serves until the server is stopped. Each I/O thread calls `ready` once it has all its memory,
    /// before its first turn.
    pub fn run<H>(self, handler: &H, ready: &(dyn Fn() + Sync)) -> io::Result<()>
    where
        H: Handler<M, Session: Send> + Sync,
        M: Send,
    {
        let Self { shared: guard, reactors, mut sockets, log_thread: _log_thread, .. } = self;
        let shared = &*guard.0;
        let slots = shared.plan().shards().iter().map(|shard| shard.capacity.connections);
        let (ref connect_thread, poll) = ConnectThread::new(slots)?;
        let storages = shared.plan().shards().iter().map(|shard| HeapStorage::new(shard.capacity));
        let mut storages = storages.collect::<io::Result<Vec<_>>>()?;
        let dispatcher =
            shared.settings().workers.map(|size| JobDispatcher::new(size, handler, shared));
        let context = ThreadContext {
            shared,
            connect_thread,
            dispatcher: dispatcher.as_ref(),
            epoch: std::time::Instant::now(),
        };

        thread::scope(|scope| {
            // However this ends, the other threads must be told, or the scope would wait for ever.
            let _helpers = Finally(|| {
                shared.directory().stop(Stop::Graceful);
                connect_thread.finish();
                dispatcher.iter().for_each(JobDispatcher::finish);
            });
            let named = |name: String| thread::Builder::new().name(name);
            let connects = named("millpond-connect".into()).spawn_scoped(scope, || {
                let _others = Finally(|| shared.directory().stop(Stop::Graceful));
                let notify = |shard: usize| shared.directory().notify(shard);
                connect_thread.run(poll, shared.settings().socket, notify)
            })?;
            if let Some(dispatcher) = &dispatcher {
                manager_thread().spawn_scoped(scope, || dispatcher.manage())?;
            }
            let threads =
                storages.iter_mut().zip(reactors).enumerate().map(|(shard, (storage, reactor))| {
                    let (storage, sockets) = (storage.lend(), std::mem::take(&mut sockets));
                    let spawned =
                        named(format!("millpond-io-{shard}")).spawn_scoped(scope, move || {
                            let _others = Finally(|| {
                                shared.inboxes()[shard].close();
                                shared.directory().stop(Stop::Graceful);
                            });
                            role::enter(shared, Role::IoThread);
                            let capacity = storage.capacity;
                            reactor.drive(
                                &capacity,
                                IoThread { context, shard, handler, storage, sockets, ready },
                            )
                        });
                    spawned.inspect_err(|_| shared.directory().stop(Stop::Graceful))
                });
            let threads: Vec<_> = threads.collect();
            // All I/O threads are joined before a panic goes on, since the others still need the workers.
            let joined: Vec<_> =
                threads.into_iter().map(|spawned| spawned.map(|thread| thread.join())).collect();
            connect_thread.finish();
            let results = joined
                .into_iter()
                .chain([Ok(connects.join())])
                .map(|result| result?.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            results.fold(Ok(()), io::Result::and)
        })
    }
}

impl<M> Drop for CloseOnDrop<M> {
    fn drop(&mut self) {
        self.0.close();
    }
}

struct IoThread<'t, 'm, H: Handler<M>, M> {
    context: ThreadContext<'t, 'm, H, M>,
    shard: usize,
    handler: &'m H,
    storage: Storage<'m, H::Session, M>,
    sockets: Vec<Socket>,
    ready: &'t (dyn Fn() + Sync),
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> WithDriver<'m> for IoThread<'_, 'm, H, M> {
    fn run<D: Driver<'m>>(self, driver: D) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let shared = self.context.shared
            && shared.endpoints().iter().any(|endpoint| endpoint.tls().is_some())
        {
            let listeners =
                shared.endpoints().iter().map(|endpoint| endpoint.tls().cloned()).collect();
            let (capacity, timeout) =
                (self.storage.capacity, shared.settings().engine.frame_timeout);
            return self.serve(crate::tls::Secured::new(driver, listeners, &capacity, timeout));
        }
        self.serve(driver)
    }
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> IoThread<'_, 'm, H, M> {
    fn serve<D: Driver<'m>>(self, driver: D) -> io::Result<()> {
        let config = Config {
            receive_depth: D::RECEIVE_DEPTH,
            ..engine_config(self.context.shared, self.shard)
        };
        let engine = Engine::new(self.handler, config, self.storage);
        let event_loop = EventLoop::new(self.context, self.shard, engine, driver, self.sockets)?;
        (self.ready)();
        event_loop.run()
    }
}

fn engine_config<M>(shared: &Shared<M>, shard: usize) -> Config<'_> {
    let settings = shared.settings();
    Config {
        framing: shared.endpoints()[0].framing(),
        tick: settings.engine.tick.filter(|_| shard == 0),
        cluster: Some((shard as u8, shared.directory())),
        guard: |hook| catch_unwind(AssertUnwindSafe(hook)).is_ok(),
        seed: RandomState::new().hash_one(shard),
        ..settings.engine
    }
}

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
