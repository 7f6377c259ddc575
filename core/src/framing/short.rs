//! Copies and searches for short payloads, where a call would cost more than the work.

use crate::features::FAST_PATHS;

/// Copies `from` to `to`, which is as long.
#[inline(always)]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    /// The two ends overlap, and cover `N` to `2 * N` bytes.
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..].copy_from_slice(&from[last..]);
    }

    match from.len() {
        _ if !FAST_PATHS => to.copy_from_slice(from),
        16..=32 => ends::<16>(to, from),
        33..=64 => ends::<32>(to, from),
        65.. => to.copy_from_slice(from),
        8..16 => ends::<8>(to, from),
        4..8 => ends::<4>(to, from),
        0 => {}
        len => (to[0], to[len / 2], to[len - 1]) = (from[0], from[len / 2], from[len - 1]),
    }
}

/// Where the first line feed is.
#[inline(always)]
pub(super) fn find_line_feed(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    if !FAST_PATHS {
        return bytes.iter().position(|&byte| byte == b'\n');
    }
    let Some((head, rest)) = bytes.split_first_chunk::<64>() else {
        return memchr::memchr(b'\n', bytes);
    };
    for (nth, word) in head.as_chunks().0.iter().enumerate() {
        let word = u64::from_le_bytes(*word) ^ (ONES * u64::from(b'\n'));
        // The first zero byte borrows, and so gains a top bit that it did not have.
        let zeros = word.wrapping_sub(ONES) & !word & (ONES << 7);
        if zeros != 0 {
            return Some(8 * nth + zeros.trailing_zeros() as usize / 8);
        }
    }
    memchr::memchr(b'\n', rest).map(|at| head.len() + at)
}

#[inline(always)]
pub(super) fn has_line_feed(bytes: &[u8]) -> bool {
    /// With no branch in it, this becomes one vector comparison.
    #[inline(always)]
    fn in_ends<const N: usize>(bytes: &[u8]) -> bool {
        let pairs = bytes[..N].iter().zip(&bytes[bytes.len() - N..]);
        pairs.fold(false, |found, (&front, &back)| found | (front == b'\n') | (back == b'\n'))
    }

    match bytes.len() {
        16..=32 if FAST_PATHS => in_ends::<16>(bytes),
        33..=64 if FAST_PATHS => in_ends::<32>(bytes),
        _ => find_line_feed(bytes).is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_copied_and_searched_like_a_long_one() {
        // Next to a line feed, 0x0B and 0x8A are the bytes that a careless word search mistakes.
        let text: [u8; 140] = core::array::from_fn(|at| [0x0B, 0x8A, at as u8 | 0x20][at % 3]);
        for len in 0..text.len() {
            let mut line = [0; 140];
            let line = &mut line[..len];
            copy(line, &text[..len]);
            assert_eq!(
                (&*line, find_line_feed(line), has_line_feed(line)),
                (&text[..len], None, false)
            );
            for at in 0..len {
                line[at] = b'\n';
                assert_eq!((find_line_feed(line), has_line_feed(line)), (Some(at), true));
                line[at] = text[at];
            }
        }
    }
}
