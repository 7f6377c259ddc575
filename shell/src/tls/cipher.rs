//! One connection's rustls state: records in and plaintext out, and the other way round.
//!
//! This uses rustls's unbuffered API. The buffered one keeps up to 18 KiB for each idle connection,
//! and copies its input in 4 KiB at a time.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, WriteTraffic};
use rustls::{Error, ServerConfig};

const RECORD_HEADER: usize = 5;
const RECORD_PAYLOAD: usize = 16 * 1024;
/// More than any cipher suite adds to a record.
const RECORD_OVERHEAD: usize = 32;
/// A largest handshake message, and the start of another record.
const MAX_UNFINISHED: usize = 64 * 1024 + RECORD_PAYLOAD;
/// A slice this long gets records of its own. Shorter ones are gathered, to share one.
const GATHER_BELOW: usize = 4096;

pub(super) struct Cipher {
    tls: UnbufferedServerConnection,
    /// The start of a record or a handshake message. It has no memory while it is empty.
    unfinished: Vec<u8>,
    peer_closed: bool,
}

type Writer<'c> = WriteTraffic<'c, ServerConnectionData>;

impl Cipher {
    pub fn new(config: &Arc<ServerConfig>) -> Result<Self, Error> {
        let tls = UnbufferedServerConnection::new(Arc::clone(config))?;
        Ok(Self { tls, unfinished: Vec::new(), peer_closed: false })
    }

    pub fn is_handshaking(&self) -> bool {
        self.tls.is_handshaking()
    }

    pub fn is_mid_record(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn unfinished_len(&self) -> usize {
        self.unfinished.len()
    }

    /// Whether the peer's close_notify has come.
    pub fn peer_closed(&self) -> bool {
        self.peer_closed
    }

    /// Appends the plaintext in `input` to `plain`, and what the protocol answers to `wire`.
    /// After an error, that is the alert, if there is one.
    pub fn decrypt(
        &mut self,
        mut input: &mut [u8],
        plain: &mut Vec<u8>,
        wire: &mut Vec<u8>,
    ) -> Result<(), Error> {
        self.guarded(wire, |this, wire| {
            while !input.is_empty() && !this.peer_closed {
                if this.unfinished.is_empty() {
                    let rest = this.process(mem::take(&mut input), plain, wire)?;
                    this.unfinished.extend_from_slice(rest);
                } else {
                    let mut joined = mem::take(&mut this.unfinished);
                    let more = rest_of_record(&joined).min(input.len());
                    joined.extend_from_slice(input.split_off_mut(..more).unwrap_or_default());
                    let left = this.process(&mut joined, plain, wire).map(<[u8]>::len)?;
                    if left > 0 {
                        joined.drain(..joined.len() - left);
                        this.unfinished = joined;
                    }
                }
                if this.unfinished.len() > MAX_UNFINISHED {
                    return Err(Error::General("a handshake message is too long".into()));
                }
            }
            Ok(())
        })
    }

    /// Appends `parts` to `wire` as records. The handshake is over.
    pub fn encrypt<'p>(
        &mut self,
        parts: impl Iterator<Item = &'p [u8]>,
        gathered: &mut Vec<u8>,
        wire: &mut Vec<u8>,
    ) -> Result<(), Error> {
        self.write(wire, |writer, wire| {
            let mut encrypt = |plain: &[u8]| {
                let records = plain.len().div_ceil(RECORD_PAYLOAD);
                append(wire, plain.len() + records * RECORD_OVERHEAD, |room| {
                    writer.encrypt(plain, room)
                })
            };
            gathered.clear();
            for part in parts {
                if part.len() < GATHER_BELOW {
                    gathered.extend_from_slice(part);
                } else {
                    encrypt(gathered)?;
                    gathered.clear();
                    encrypt(part)?;
                }
            }
            encrypt(gathered)
        })
    }

    /// Appends our close_notify to `wire`. The handshake is over.
    pub fn close(&mut self, wire: &mut Vec<u8>) -> Result<(), Error> {
        self.write(wire, |writer, wire| {
            append(wire, RECORD_OVERHEAD, |room| writer.queue_close_notify(room))
        })
    }

    /// Works through the whole records in `input`, and returns what must be offered again.
    fn process<'i>(
        &mut self,
        mut input: &'i mut [u8],
        plain: &mut Vec<u8>,
        wire: &mut Vec<u8>,
    ) -> Result<&'i [u8], Error> {
        loop {
            let status = self.tls.process_tls_records(input);
            let (mut used, mut resting) = (status.discard, false);
            match status.state? {
                ConnectionState::ReadTraffic(mut traffic) => {
                    while let Some(record) = traffic.next_record().transpose()? {
                        plain.extend_from_slice(record.payload);
                        used += record.discard;
                    }
                }
                ConnectionState::EncodeTlsData(mut data) => encode(wire, |room| data.encode(room))?,
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed => self.peer_closed = true,
                _ => resting = true,
            }
            input = &mut input[used..];
            if resting {
                return Ok(if self.peer_closed { &[] } else { input });
            }
        }
    }

    fn write(
        &mut self,
        wire: &mut Vec<u8>,
        write: impl FnOnce(&mut Writer<'_>, &mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.guarded(wire, |this, wire| {
            // All input has been processed, so this only hands out the writer.
            match this.tls.process_tls_records(&mut this.unfinished).state? {
                ConnectionState::WriteTraffic(mut writer) => write(&mut writer, wire),
                _ => Err(Error::HandshakeNotComplete),
            }
        })
    }

    /// Collects the alert for an error. A user's configuration runs their code, which may panic.
    fn guarded(
        &mut self,
        wire: &mut Vec<u8>,
        work: impl FnOnce(&mut Self, &mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let result = catch_unwind(AssertUnwindSafe(|| work(self, wire)))
            .unwrap_or_else(|_| Err(Error::General("rustls or a callback panicked".into())));
        while result.is_err()
            && self.tls.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(mut alert)) =
                self.tls.process_tls_records(&mut []).state
        {
            encode(wire, |room| alert.encode(room))?;
        }
        result
    }
}

/// How many bytes finish the record that `start` begins. Any number is safe to add, but with no
/// more than these, the records behind it are decrypted where they landed.
fn rest_of_record(start: &[u8]) -> usize {
    let size = match *start {
        [_, _, _, high, low, ..] => RECORD_HEADER + usize::from(u16::from_be_bytes([high, low])),
        _ => RECORD_HEADER,
    };
    if size > start.len() { size - start.len() } else { usize::MAX }
}

/// Appends what `write` puts into `room` bytes, or into as many as it asks for.
fn append(
    wire: &mut Vec<u8>,
    mut room: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, EncryptError>,
) -> Result<(), Error> {
    let start = wire.len();
    loop {
        wire.resize(start + room, 0);
        let result = write(&mut wire[start..]);
        wire.truncate(start + result.as_ref().map_or(0, |&written| written));
        match result {
            Ok(_) => return Ok(()),
            Err(EncryptError::InsufficientSize(short)) => room = short.required_size,
            Err(EncryptError::EncryptExhausted) => return Err(Error::EncryptError),
        }
    }
}

/// Appends a record that rustls has ready.
fn encode(
    wire: &mut Vec<u8>,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, EncodeError>,
) -> Result<(), Error> {
    append(wire, 0, |room| match write(room) {
        Ok(written) => Ok(written),
        Err(EncodeError::InsufficientSize(short)) => Err(short.into()),
        Err(EncodeError::AlreadyEncoded) => Ok(0),
    })
}
