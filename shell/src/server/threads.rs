//! Starts a server's threads, lends them their memory, and waits for them.

use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, thread};

use millpond_core::{Config, Engine, Handler, Storage};
use socket2::Socket;

use super::connect_thread::ConnectThread;
use super::event_loop::{EventLoop, Team};
use super::jobs::Workshop;
use super::{Server, Shared, handle};
use crate::HeapStorage;
use crate::driver::{Driver, WithDriver};
use crate::workers::manager_thread;

/// Each I/O thread calls `ready` once it has all its memory, before its first turn.
pub(super) fn run<H, M>(server: Server<M>, handler: &H, ready: &(dyn Fn() + Sync)) -> io::Result<()>
where
    H: Handler<M, Session: Send> + Sync,
    M: Send,
{
    let Server { shared: owner, reactors, mut sockets, log_thread: _log_thread, .. } = server;
    let shared = &*owner.0;
    let slots = shared.plan.lanes.iter().map(|lane| lane.capacity.connections);
    let (ref connect_thread, poll) = ConnectThread::new(slots)?;
    let storages = shared.plan.lanes.iter().map(|lane| HeapStorage::new(lane.capacity));
    let mut storages = storages.collect::<io::Result<Vec<_>>>()?;
    let workshop = shared.settings.workers.map(|size| Workshop::new(size, handler, shared));
    let team = Team {
        shared,
        connect_thread,
        workshop: workshop.as_ref(),
        epoch: std::time::Instant::now(),
    };

    thread::scope(|scope| {
        // However this ends, the other threads must be told, or the scope would wait for ever.
        let _helpers = Finally(|| {
            shared.directory.stop();
            connect_thread.finish();
            workshop.iter().for_each(|workshop| workshop.crew.finish());
        });
        let named = |name: String| thread::Builder::new().name(name);
        let connects = named("millpond-connect".into()).spawn_scoped(scope, || {
            let _others = Finally(|| shared.directory.stop());
            let notify = |lane: usize| shared.directory.lanes[lane].bell.ring();
            connect_thread.run(poll, shared.settings.socket, notify)
        })?;
        if let Some(workshop) = &workshop {
            manager_thread().spawn_scoped(scope, || workshop.crew.manage(workshop))?;
        }
        let lanes =
            storages.iter_mut().zip(reactors).enumerate().map(|(lane, (storage, reactor))| {
                let (storage, sockets) = (storage.lend(), std::mem::take(&mut sockets));
                let spawned = named(format!("millpond-io-{lane}")).spawn_scoped(scope, move || {
                    let _others = Finally(|| {
                        shared.inboxes[lane].close();
                        shared.directory.stop();
                    });
                    handle::enter(shared, true);
                    let capacity = storage.capacity;
                    reactor
                        .drive(&capacity, IoThread { team, lane, handler, storage, sockets, ready })
                });
                spawned.inspect_err(|_| shared.directory.stop())
            });
        let lanes: Vec<_> = lanes.collect();
        // All I/O threads are joined before a panic goes on, since the others still need the workers.
        let joined: Vec<_> = lanes.into_iter().map(|lane| lane.map(|lane| lane.join())).collect();
        connect_thread.finish();
        let results = joined
            .into_iter()
            .chain([Ok(connects.join())])
            .map(|lane| lane?.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        results.fold(Ok(()), io::Result::and)
    })
}

struct IoThread<'t, 'm, H: Handler<M>, M> {
    team: Team<'t, 'm, H, M>,
    lane: usize,
    handler: &'m H,
    storage: Storage<'m, H::Session, M>,
    sockets: Vec<Socket>,
    ready: &'t (dyn Fn() + Sync),
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> WithDriver<'m> for IoThread<'_, 'm, H, M> {
    fn run<D: Driver<'m>>(self, driver: D) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let Shared { endpoints, settings, .. } = self.team.shared
            && endpoints.iter().any(|endpoint| endpoint.tls.is_some())
        {
            let listeners = endpoints.iter().map(|endpoint| endpoint.tls.clone()).collect();
            let (capacity, timeout) = (self.storage.capacity, settings.engine.frame_timeout);
            return self.serve(crate::tls::Secured::new(driver, listeners, &capacity, timeout));
        }
        self.serve(driver)
    }
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> IoThread<'_, 'm, H, M> {
    fn serve<D: Driver<'m>>(self, driver: D) -> io::Result<()> {
        let config = Config {
            receive_depth: D::RECEIVE_DEPTH,
            ..engine_config(self.team.shared, self.lane)
        };
        let engine = Engine::new(self.handler, config, self.storage);
        let event_loop = EventLoop::new(self.team, self.lane, engine, driver, self.sockets)?;
        (self.ready)();
        event_loop.run()
    }
}

fn engine_config<M>(shared: &Shared<M>, lane: usize) -> Config<'_> {
    let settings = &shared.settings;
    Config {
        framing: &*shared.endpoints[0].framing,
        tick: settings.engine.tick.filter(|_| lane == 0),
        cluster: Some((lane as u8, &shared.directory)),
        guard: |hook| catch_unwind(AssertUnwindSafe(hook)).is_ok(),
        seed: RandomState::new().hash_one(lane),
        ..settings.engine
    }
}

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
