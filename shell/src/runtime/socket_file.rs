//! The file of a Unix listener.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Once;

use socket2::{Domain, SockAddr, Socket, Type};

/// A socket file that we made. Dropping this removes the file.
pub(crate) struct SocketFile {
    /// The path is absolute, since the program may change its directory.
    path: PathBuf,
    identity: Identity,
    removed: Once,
}

/// A file's device and inode, and when it was made, since inodes are reused.
type Identity = (u64, u64, i64, i64);

impl SocketFile {
    /// Binds a new socket to `path`, in place of any that a dead server left there.
    pub fn bind(path: &Path) -> io::Result<(Socket, Self)> {
        let (address, new_socket) =
            (SockAddr::unix(path)?, || Socket::new(Domain::UNIX, Type::STREAM, None));
        let path = std::path::absolute(path)?;
        if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
            let caller = new_socket()?;
            caller.set_nonblocking(true)?;
            if caller.connect(&address).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused) {
                fs::remove_file(&path)?;
            }
        }
        let socket = new_socket()?;
        socket.bind(&address)?;
        // A name in Linux's abstract namespace has no file.
        let identity = path.symlink_metadata().map(|file| identity(&file)).unwrap_or_default();
        Ok((socket, Self { path, identity, removed: Once::new() }))
    }

    /// Removes the file, unless a successor has put its own there.
    pub fn remove(&self) {
        self.removed.call_once(|| {
            if self.path.symlink_metadata().is_ok_and(|file| identity(&file) == self.identity) {
                let _ = fs::remove_file(&self.path);
            }
        });
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        self.remove();
    }
}

fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino(), file.mtime(), file.mtime_nsec())
}
