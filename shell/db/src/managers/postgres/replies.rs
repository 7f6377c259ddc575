//! Counts the requests that the server has yet to finish answering. Silence is a fault only while
//! there are some: a connection that waits for notifications may hear nothing for hours.

/// The requests that end in a `ReadyForQuery`.
const QUERY: u8 = b'Q';
const SYNC: u8 = b'S';
const READY_FOR_QUERY: u8 = b'Z';
/// The server ignores the `Sync` that was sent with a `COPY FROM`, and the copy ends with another.
const COPY_IN_RESPONSE: u8 = b'G';

pub(super) struct Replies {
    sent: Messages,
    received: Messages,
    pending: usize,
}

/// Finds the messages in one direction's bytes. Each has a tag, and a length that counts itself.
struct Messages {
    header: [u8; 5],
    header_len: usize,
    body_left: usize,
}

impl Replies {
    /// The startup message has no tag, and is answered as a request is.
    pub fn new() -> Self {
        Self { sent: Messages::new(1), received: Messages::new(0), pending: 1 }
    }

    pub fn are_pending(&self) -> bool {
        self.pending > 0
    }

    pub fn note_sent(&mut self, bytes: &[u8]) {
        self.sent.scan(bytes, |tag| self.pending += usize::from(matches!(tag, QUERY | SYNC)));
    }

    pub fn note_received(&mut self, bytes: &[u8]) {
        self.received.scan(bytes, |tag| {
            if matches!(tag, READY_FOR_QUERY | COPY_IN_RESPONSE) {
                self.pending = self.pending.saturating_sub(1);
            }
        });
    }
}

impl Messages {
    fn new(header_len: usize) -> Self {
        Self { header: [0; 5], header_len, body_left: 0 }
    }

    /// Calls `finished` with the tag of each message that ends in `bytes`.
    fn scan(&mut self, mut bytes: &[u8], mut finished: impl FnMut(u8)) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.header_len < self.header.len() {
                self.header[self.header_len] = byte;
                self.header_len += 1;
                let [_, length @ ..] = self.header;
                self.body_left = (u32::from_be_bytes(length) as usize).saturating_sub(length.len());
                bytes = rest;
            } else {
                let skipped = self.body_left.min(bytes.len());
                self.body_left -= skipped;
                bytes = &bytes[skipped..];
            }
            if self.header_len == self.header.len() && self.body_left == 0 {
                self.header_len = 0;
                finished(self.header[0]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Replies;

    #[test]
    fn pipelined_requests_are_counted_however_their_bytes_are_split() {
        let sent = b"\0\0\0\x08SQSQC\0\0\0\x07SQ\0S\0\0\0\x04Q\0\0\0\x06Z\0";
        let ready = b"Z\0\0\0\x05I";
        let received = [ready, &b"D\0\0\0\x0aZ\0\0\0\x05I"[..], ready, ready].concat();
        for size in 1..received.len() {
            let mut replies = Replies::new();
            sent.chunks(size).for_each(|bytes| replies.note_sent(bytes));
            let (most, last) = received.split_at(received.len() - 1);
            most.chunks(size).for_each(|bytes| replies.note_received(bytes));
            assert!(replies.are_pending());
            replies.note_received(last);
            assert!(!replies.are_pending());
        }
    }
}
