//! Whatever a publisher sends, the filter passes on frames that lapin can parse and the database
//! can store. Nothing may panic on the way.
#![no_main]
#![allow(dead_code, reason = "it uses only a part of each module")]

// These modules are private to the relay, so their files are compiled here again.
#[path = "../../src/transport"]
mod transport {
    pub mod amqp {
        pub mod convert;
        pub mod filter;
        pub mod frames;
    }
    pub mod envelope;
}

use amq_protocol::frame::{AMQPFrame, parse_frame};
use futures_util::FutureExt;
use serde_json::Value;
use transport::amqp::{convert, filter, frames};

const BASIC_CLASS: [u8; 4] = [0, 60, 0, 0];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const CHANNEL: [u8; 2] = [0, 1];
const FRAME_END: u8 = 0xCE;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    filtered(input);
    check(frames::METHOD_FRAME, &[&BASIC_DELIVER, input].concat());
    let header = [&BASIC_CLASS[..], &[0; 8]].concat();
    // The last two flags belong to no property, and the broker refuses them.
    if input.get(1).is_some_and(|flags| flags & 0b11 == 0) {
        check(frames::HEADER_FRAME, &[&header, input].concat());
    }
    // The input as the only property, the headers.
    let size = (input.len() as u32).to_be_bytes();
    check(
        frames::HEADER_FRAME,
        &[&header[..], &[0x20, 0], &size, input].concat(),
    );
});

/// What the filter makes of a stream, up to its end or until its budget is used up.
fn filtered(stream: &[u8]) -> Vec<u8> {
    let mut passed = Vec::new();
    filter::pass_frames(stream, &mut passed, Default::default()).now_or_never();
    passed
}

fn check(kind: u8, content: &[u8]) {
    // The broker would not have taken a frame whose fields are cut short.
    let Some(mended) = frames::mend(kind, content) else {
        return;
    };
    assert_eq!(frames::mend(kind, &mended), Some(mended));
    let size = (content.len() as u32).to_be_bytes();
    let passed = filtered(&[&[kind][..], &CHANNEL, &size, content, &[FRAME_END]].concat());
    let (rest, frame) = parse_frame(&passed[..]).expect("lapin cannot parse it");
    assert!(rest.is_empty());
    if let AMQPFrame::Header(_, header) = frame {
        let message = convert::to_envelope(&"e".into(), &"k".into(), &header.properties, vec![]);
        convert::to_properties(&message, "service");
        assert!(is_storable(&message.headers.into()) && is_storable(&message.properties.into()));
    }
}

/// PostgreSQL refuses a zero character in `jsonb`.
fn is_storable(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.contains('\0'),
        Value::Array(items) => items.iter().all(is_storable),
        Value::Object(fields) => fields
            .iter()
            .all(|(name, field)| !name.contains('\0') && is_storable(field)),
        _ => true,
    }
}
