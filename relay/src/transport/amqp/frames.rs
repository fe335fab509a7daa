//! Repairs the frames of a delivery, so that lapin can parse them.
//!
//! Any publisher decides what these frames hold. `relay/fuzz` has a fuzz target for them.

use lapin::types::parsing::parse_field_table;
use sha2::{Digest, Sha256};

use super::convert::{escape, short};

pub const METHOD_FRAME: u8 = 1;
pub const HEADER_FRAME: u8 = 2;
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// The header that holds, as bytes, headers that cannot be parsed.
const UNREADABLE: &str = "outbox-unreadable-headers";

/// The content to pass on in place of this frame's. `None` leaves it as it is.
pub fn mend(kind: u8, content: &[u8]) -> Option<Vec<u8>> {
    match kind {
        METHOD_FRAME if content.starts_with(&BASIC_DELIVER) => mend_deliver(content),
        HEADER_FRAME => mend_header(content),
        _ => None,
    }
}

/// Copies a frame's fields, mending those that need it.
struct Mender<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
}

impl<'a> Mender<'a> {
    fn new(frame: &'a [u8]) -> Self {
        Self {
            rest: frame,
            out: Vec::with_capacity(frame.len()),
        }
    }

    fn fixed(&mut self, size: usize) -> Option<()> {
        self.out.extend(self.rest.split_off(..size)?);
        Some(())
    }

    fn short_string(&mut self) -> Option<()> {
        let size = *self.rest.split_off_first()?;
        let bytes = self.rest.split_off(..size.into())?;
        if str::from_utf8(bytes).is_ok() {
            self.out.push(size);
            self.out.extend(bytes);
            return Some(());
        }
        let mut text = escape(bytes);
        if text.len() > 255 {
            // Two long ids must stay different, or one would be dropped as a duplicate.
            let digest = Sha256::digest(bytes);
            text = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
        }
        let text = short(&text);
        self.out.push(text.len() as u8);
        self.out.extend(text.as_str().as_bytes());
        Some(())
    }

    fn table(&mut self) -> Option<()> {
        let size = u32::from_be_bytes(*self.rest.first_chunk()?) as usize;
        let table = self.rest.split_off(..4 + size)?;
        if parse_field_table(table).is_err() {
            self.out
                .extend(((1 + UNREADABLE.len() + 1 + table.len()) as u32).to_be_bytes());
            self.out.push(UNREADABLE.len() as u8);
            self.out.extend(UNREADABLE.as_bytes());
            // A byte array has the same length prefix as a table.
            self.out.push(b'x');
        }
        self.out.extend(table);
        Some(())
    }
}

fn mend_deliver(frame: &[u8]) -> Option<Vec<u8>> {
    let mut mender = Mender::new(frame);
    mender.fixed(BASIC_DELIVER.len())?;
    mender.short_string()?; // consumer tag
    mender.fixed(9)?; // delivery tag, redelivered
    mender.short_string()?; // exchange
    mender.short_string()?; // routing key
    Some(mender.out)
}

fn mend_header(frame: &[u8]) -> Option<Vec<u8>> {
    let flags = u16::from_be_bytes(*frame.get(12..)?.first_chunk()?);
    let mut mender = Mender::new(frame);
    mender.fixed(14)?; // class, weight, body size, flags
    // The properties, in the order of their flags.
    for property in (0..14).filter(|property| flags & (0x8000 >> property) != 0) {
        match property {
            2 => mender.table()?,      // headers
            3 | 4 => mender.fixed(1)?, // delivery mode, priority
            9 => mender.fixed(8)?,     // timestamp
            _ => mender.short_string()?,
        }
    }
    Some(mender.out)
}
