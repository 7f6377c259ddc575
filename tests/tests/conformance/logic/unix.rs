//! Unix sockets as listeners, and what becomes of their files.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::{fs, io};

use millpond::{CloseReason, Listener, Server};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::gate::Gate;
use crate::harness::{PATIENCE, Setup, echo, eventually, framed};

every_driver! {
    unix_socket_serves_and_its_file_goes_with_the_server,
    unix_listener_replaces_only_a_dead_servers_file,
    unix_listener_that_is_already_open_keeps_its_file,
    stopping_server_leaves_its_successors_file_alone,
    server_whose_file_was_replaced_leaves_the_new_one_alone,
    bytes_behind_a_passed_descriptor_arrive,
    end_of_input_that_comes_with_the_last_frame_is_noticed,
}

/// A path that nothing else uses. Its file is removed with it.
pub struct SocketPath(pub PathBuf);

impl SocketPath {
    pub fn new() -> Self {
        Self(std::env::temp_dir().join(format!("millpond-{:x}.sock", fastrand::u64(..))))
    }

    fn bind(&self, setup: Setup) -> io::Result<Server> {
        setup.builder().listen(Listener::unix(&self.0)).build()
    }

    #[track_caller]
    fn assert_echoes(&self) {
        let (mut client, mut reply) = (UnixStream::connect(&self.0).unwrap(), Vec::new());
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(&framed(b"local")).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        client.read_to_end(&mut reply).unwrap();
        assert_eq!(reply, framed(b"local"));
    }
}

impl Drop for SocketPath {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn unix_socket_serves_and_its_file_goes_with_the_server(setup: Setup) {
    let path = SocketPath::new();
    let mut server = setup.serve(setup.builder().listen(Listener::unix(&path.0)), echo);
    (0..4).for_each(|_| path.assert_echoes());
    server.stop();
    assert!(!path.0.exists());
}

fn unix_listener_replaces_only_a_dead_servers_file(setup: Setup) {
    let path = SocketPath::new();
    fs::write(&path.0, "precious").unwrap();
    assert_eq!(path.bind(setup).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(fs::read(&path.0).unwrap(), b"precious");

    fs::remove_file(&path.0).unwrap();
    // It never listens, so that a process forked meanwhile cannot keep it alive.
    let dead = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None);
    dead.unwrap().bind(&socket2::SockAddr::unix(&path.0).unwrap()).unwrap();
    let _server = setup.spawn(path.bind(setup).unwrap(), echo);
    assert_eq!(path.bind(setup).unwrap_err().kind(), ErrorKind::AddrInUse);
    path.assert_echoes();
}

fn unix_listener_that_is_already_open_keeps_its_file(setup: Setup) {
    let path = SocketPath::new();
    let listener = Listener::from(UnixListener::bind(&path.0).unwrap());
    let mut server = setup.serve(setup.builder().listen(listener), echo);
    path.assert_echoes();
    server.stop();
    assert!(path.0.exists());
}

fn stopping_server_leaves_its_successors_file_alone(setup: Setup) {
    let (path, gate) = (SocketPath::new(), Gate::default());
    let builder = setup.builder().workers(1).listen(Listener::unix(&path.0));
    let mut old = setup.serve(builder, gate.echo());
    UnixStream::connect(&path.0).unwrap().write_all(&framed(b"slow")).unwrap();
    gate.await_arrivals(1);
    old.handle.stop();
    eventually("it stops listening", || UnixStream::connect(&path.0).is_err());

    let _new = setup.spawn(path.bind(setup).unwrap(), echo);
    gate.open();
    old.join();
    path.assert_echoes();
}

fn server_whose_file_was_replaced_leaves_the_new_one_alone(setup: Setup) {
    let path = SocketPath::new();
    let never_run = path.bind(setup).unwrap();
    fs::remove_file(&path.0).unwrap();
    let mut old = setup.spawn(path.bind(setup).unwrap(), echo);
    fs::remove_file(&path.0).unwrap();
    let _new = setup.spawn(path.bind(setup).unwrap(), echo);
    old.stop();
    drop(never_run);
    path.assert_echoes();
}

/// A read stops short after bytes that came with a descriptor, although more are waiting.
fn bytes_behind_a_passed_descriptor_arrive(setup: Setup) {
    let path = SocketPath::new();
    let server = path.bind(setup).unwrap();
    let (mut client, frame) = (UnixStream::connect(&path.0).unwrap(), framed(b"with a descriptor"));
    let (passed, mut space) =
        (fs::File::open("/dev/null").unwrap(), [std::mem::MaybeUninit::uninit(); 64]);
    let passed = [passed.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&passed)));
    sendmsg(&client, &[io::IoSlice::new(&frame[..6])], &mut control, SendFlags::empty()).unwrap();
    client.write_all(&frame[6..]).unwrap();

    let (_server, mut reply) = (setup.spawn(server, echo), vec![0; frame.len()]);
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.read_exact(&mut reply).unwrap();
    assert_eq!(reply, frame);
}

fn end_of_input_that_comes_with_the_last_frame_is_noticed(setup: Setup) {
    let path = SocketPath::new();
    let server = path.bind(setup).unwrap();
    let mut client = UnixStream::connect(&path.0).unwrap();
    client.write_all(&framed(b"last")).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(setup.spawn(server, echo).closes(1), [CloseReason::Eof]);
}
