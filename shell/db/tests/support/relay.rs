//! A TCP relay in front of the database, which can cut its links, freeze them or move them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

pub struct Relay {
    pub address: SocketAddr,
    shared: Arc<(Mutex<Links>, Condvar)>,
}

struct Links {
    target: SocketAddr,
    /// Both ends of each link, in the order they were made.
    ends: Vec<[TcpStream; 2]>,
    /// Links with a lower number than this carry nothing, and do not close either.
    frozen_below: usize,
    requests: usize,
    stopped: bool,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let links =
            Links { target, ends: Vec::new(), frozen_below: 0, requests: 0, stopped: false };
        let shared = Arc::new((Mutex::new(links), Condvar::new()));
        let relay = Self { address: listener.local_addr().unwrap(), shared: Arc::clone(&shared) };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if shared.0.lock().unwrap().stopped {
                    return;
                }
                let _ = link(client, &shared);
            }
        });
        relay
    }

    /// Closes every link.
    pub fn cut(&self) {
        self.change(|links| {
            links.ends.iter().flatten().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        });
    }

    /// Silences every link, new ones included.
    pub fn freeze(&self) {
        self.change(|links| links.frozen_below = usize::MAX);
    }

    /// Lets new links work. The old ones stay silent, as they do when a firewall forgets them.
    pub fn admit_new_links(&self) {
        self.change(|links| links.frozen_below = links.ends.len());
    }

    /// Delivers what was held up.
    pub fn thaw(&self) {
        self.change(|links| links.frozen_below = 0);
    }

    /// Sends new links to `target`.
    pub fn point_to(&self, target: SocketAddr) {
        self.change(|links| links.target = target);
    }

    /// How many times a client has sent something.
    pub fn requests(&self) -> usize {
        self.shared.0.lock().unwrap().requests
    }

    fn change(&self, change: impl FnOnce(&mut Links)) {
        change(&mut self.shared.0.lock().unwrap());
        self.shared.1.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.change(|links| links.stopped = true);
        self.cut();
        self.thaw();
        let _ = TcpStream::connect(self.address);
    }
}

fn link(client: TcpStream, shared: &Arc<(Mutex<Links>, Condvar)>) -> io::Result<()> {
    let mut links = shared.0.lock().unwrap();
    let (number, server) = (links.ends.len(), TcpStream::connect(links.target)?);
    for (from, to, is_request) in [(&client, &server, true), (&server, &client, false)] {
        let (mut from, mut to, shared) = (from.try_clone()?, to.try_clone()?, Arc::clone(shared));
        to.set_nodelay(true)?;
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            loop {
                let len = from.read(&mut bytes).unwrap_or(0);
                let frozen = |links: &mut Links| number < links.frozen_below;
                let links = shared.1.wait_while(shared.0.lock().unwrap(), frozen);
                links.unwrap().requests += usize::from(is_request);
                if len == 0 || to.write_all(&bytes[..len]).is_err() {
                    return to.shutdown(Shutdown::Both);
                }
            }
        });
    }
    links.ends.push([client, server]);
    Ok(())
}
