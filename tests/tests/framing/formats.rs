//! Wire formats that users bring, as literal bytes in both directions.

use millpond::framing::FrameError;
use millpond::{CloseReason, Fixed, LengthField, Raw, Varint};
use millpond_tests::properties::wire::{self, Layout};

use crate::{ROOMY, assert_carries, assert_malformed, assert_reads};

const U24_BE: LengthField = LengthField::big_endian(3);

#[test]
fn every_width_works_in_both_byte_orders() {
    for width in 1..=8 {
        let little = &[3, 0, 0, 0, 0, 0, 0, 0][..width];
        let big = &[0, 0, 0, 0, 0, 0, 0, 3][8 - width..];
        assert_carries(
            &LengthField::little_endian(width as u8),
            b"abc",
            &[little, b"abc"].concat(),
        );
        assert_carries(&LengthField::big_endian(width as u8), b"abc", &[big, b"abc"].concat());
    }
    let payload = [7; 0x0102];
    assert_carries(&LengthField::U16_BE, &payload, &[&[1, 2], &payload[..]].concat());
    assert_carries(&LengthField::U32_LE, &payload, &[&[2, 1, 0, 0], &payload[..]].concat());
}

/// The seven examples in the documentation of `LengthFieldBasedFrameDecoder`.
#[test]
fn nettys_examples_carry_over() {
    let kept: [(LengthField, &[u8]); 4] = [
        (LengthField::U16_BE, b"\x00\x0CHELLO, WORLD"),
        (LengthField::U16_BE.adjustment(-2), b"\x00\x0EHELLO, WORLD"),
        (U24_BE.offset(2), b"\xCA\xFE\x00\x00\x0CHELLO, WORLD"),
        (U24_BE.adjustment(2), b"\x00\x00\x0C\xCA\xFEHELLO, WORLD"),
    ];
    for (field, frame) in kept {
        assert_carries(&field.keep_header(), frame, frame);
    }
    assert_carries(&LengthField::U16_BE, b"HELLO, WORLD", b"\x00\x0CHELLO, WORLD");

    // Netty strips 0xCA too. It stays here, or a reply could not say what goes in its place.
    let (field, payload) = (LengthField::U16_BE.offset(1), b"\xCA\xFEHELLO, WORLD");
    assert_carries(&field.adjustment(1), payload, b"\xCA\x00\x0C\xFEHELLO, WORLD");
    assert_carries(&field.adjustment(-3), payload, b"\xCA\x00\x10\xFEHELLO, WORLD");
}

/// The examples in the documentation of `length_delimited`. The comments give its settings.
#[test]
fn tokio_utils_examples_carry_over() {
    assert_carries(&LengthField::U32_BE, b"hello world", b"\0\0\0\x0Bhello world");
    let field = LengthField::U16_BE;
    assert_carries(&field, b"Hello world", b"\0\x0BHello world");
    // Adjustment 2, skip 0.
    assert_carries(&field.keep_header(), b"\0\x0BHello world", b"\0\x0BHello world");
    // Adjustment -2.
    assert_carries(&field.adjustment(-2), b"Hello world", b"\0\x0DHello world");
    // Adjustment 5, skip 0.
    let frame = b"\0\0\x0B\xCA\xFEHello world";
    assert_carries(&U24_BE.adjustment(2).keep_header(), frame, frame);
    // Adjustment 1, then -3, with skip 3.
    let (field, payload) = (field.offset(1), b"\xCA\xFEHello world");
    assert_carries(&field.adjustment(1), payload, b"\xCA\0\x0B\xFEHello world");
    assert_carries(&field.adjustment(-3), payload, b"\xCA\0\x0F\xFEHello world");
    // Adjustment 0, skip 4. The byte that is skipped can be payload, or part of the field.
    let frame = b"\0\0\x0B\xFFHello world";
    assert_carries(&U24_BE.adjustment(1), b"\xFFHello world", frame);
    assert_carries(&LengthField::U32_BE.mask(0xFFFF_FF00).magic(0xFF), b"Hello world", frame);
}

#[test]
fn hp_socket_pack_checks_its_flag_unless_that_is_0() {
    let (flagged, unflagged) = (LengthField::hp_pack(0x169), LengthField::hp_pack(0));
    assert_carries(&flagged, b"hello", b"\x05\x00\x40\x5Ahello");
    assert_carries(&LengthField::hp_pack(0x3FF), b"hello", b"\x05\x00\xC0\xFFhello");
    assert_carries(&unflagged, b"hello", b"\x05\x00\x00\x00hello");
    assert_malformed(&flagged, b"\x05\x00\x00\x5Ahello", "the header has the wrong magic number");
    assert_reads(&unflagged, ROOMY, b"\x05\x00\x40\x5Ahello", &[b"hello"], CloseReason::Eof);
}

#[test]
fn hp_socket_pack_has_no_empty_frames() {
    let (pack, why) = (LengthField::hp_pack(0x169), "the format has no empty frames");
    assert_malformed(&pack, b"\x00\x00\x40\x5A", why);
    assert_malformed(&LengthField::hp_pack(0), &[0; 4], why);
    assert_eq!(wire::encode(&pack, b""), Err(FrameError::Malformed(why)));
}

#[test]
fn varints_are_protobufs() {
    let lengths: [(usize, &[u8]); 5] =
        [(0, b"\0"), (127, b"\x7F"), (128, b"\x80\x01"), (150, b"\x96\x01"), (300, b"\xAC\x02")];
    for (len, header) in lengths {
        assert_carries(&Varint::new(), &vec![0xFF; len], &[header, &vec![0xFF; len]].concat());
    }
}

#[test]
fn a_varint_may_be_padded_to_five_bytes_and_no_more() {
    assert_reads(&Varint::new(), 2, b"\x82\x80\x80\x80\0hi", &[b"hi"], CloseReason::Eof);
    assert_malformed(&Varint::new(), &[0x80; 6], "the varint length is longer than five bytes");
}

#[test]
fn mqtt_packets_keep_their_type() {
    let mqtt = Varint::new().offset(1);
    assert_carries(&mqtt, b"\xC0", b"\xC0\x00");
    assert_carries(&mqtt, b"\x30\0\x03a/bhi", b"\x30\x07\0\x03a/bhi");
    let lengths: [(usize, &[u8]); 4] = [
        (16_383, b"\x30\xFF\x7F"),
        (16_384, b"\x30\x80\x80\x01"),
        (2_097_151, b"\x30\xFF\xFF\x7F"),
        (2_097_152, b"\x30\x80\x80\x80\x01"),
    ];
    for (len, header) in lengths {
        let (payload, frame) = (vec![0x30; 1 + len], [header, &vec![0x30; len]].concat());
        let (stream, echoed) = wire::echo(&mqtt, 1 + len, Layout::OwnBuffer, [&frame[..]]);
        assert!(stream.frames == [payload] && echoed == frame, "length {len}");
    }
}

#[test]
fn modbus_tcp_keeps_its_transaction_id() {
    let modbus = LengthField::U16_BE.offset(4);
    let read_registers = b"\x00\x01\x00\x00\x00\x06\x11\x03\x00\x6B\x00\x03";
    assert_carries(&modbus, b"\x00\x01\x00\x00\x11\x03\x00\x6B\x00\x03", read_registers);
    assert_carries(&modbus.keep_header(), read_registers, read_registers);
}

#[test]
fn postgresql_lengths_count_themselves() {
    let postgres = LengthField::U32_BE.offset(1).adjustment(-4);
    assert_carries(&postgres, b"QSELECT 1\0", b"Q\0\0\0\x0DSELECT 1\0");
    assert_carries(&postgres, b"X", b"X\0\0\0\x04");
    assert_malformed(&postgres, b"X\0\0\0\x03", "the length is shorter than the header");
    // The first message has no tag. This one asks for TLS.
    let startup = LengthField::U32_BE.adjustment(-4);
    assert_carries(&startup, b"\x04\xD2\x16\x2F", b"\0\0\0\x08\x04\xD2\x16\x2F");
}

#[test]
fn mysql_lengths_leave_out_the_sequence_number() {
    let mysql = LengthField::little_endian(3).adjustment(1);
    assert_carries(&mysql, b"\x00\x03SELECT 1", b"\x09\0\0\x00\x03SELECT 1");
    assert_carries(&mysql, b"\x02", b"\0\0\0\x02");
}

#[test]
fn sending_a_kept_header_fills_in_the_length_and_keeps_other_bits() {
    let flags = LengthField::U16_BE.mask(0x0FFF).keep_header();
    assert_eq!(wire::encode(&flags, b"\xAF\xFFhi").unwrap(), b"\xA0\x02hi");
    assert_eq!(wire::encode(&flags.magic(0x5000), b"\xAF\xFFhi").unwrap(), b"\x50\x02hi");
}

#[test]
fn fixed_frames_have_one_size() {
    assert_carries(&Fixed::new(4), b"ping", b"ping");
    for payload in ["", "pin", "pings"] {
        let refusal = wire::encode(&Fixed::new(4), payload.as_bytes());
        assert!(matches!(refusal, Err(FrameError::Malformed(_))));
    }
}

#[test]
fn raw_bytes_come_as_they_arrive_and_never_over_the_limit() {
    for layout in Layout::ALL {
        let (stream, echoed) = wire::echo(&Raw, 4, layout, [&b"ab"[..], b"cdefgh"]);
        assert_eq!(stream.frames, [&b"ab"[..], b"cdef", b"gh"]);
        assert_eq!((stream.end, &echoed[..]), (CloseReason::Eof, &b"abcdefgh"[..]));
    }
}
