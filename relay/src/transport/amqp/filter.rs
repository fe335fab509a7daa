//! Stands between the broker and lapin on the consuming connection, for two things lapin lacks.
//!
//! - It reads whatever the broker sends, so a prefetch of large messages has no bound in bytes.
//!   The filter stops reading while too many bytes are unsettled.
//! - It closes the connection on a name that is not UTF-8, or on headers that it cannot parse, and
//!   would do so on every redelivery. The filter escapes those first.

use std::{cell::RefCell, collections::VecDeque, io, os::fd::OwnedFd, rc::Rc, sync::Arc};

use async_compat::{Compat, CompatExt};
use futures_util::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
    io::{BufReader, BufWriter},
};
use lapin::types::parsing::parse_field_table;
use sha2::{Digest, Sha256};
use tokio::{
    net::{TcpStream, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
};

use super::convert::{escape, short};

const BUDGET: usize = 12 << 20;
/// Parsed headers take several times their size on the wire.
const HEADER_WEIGHT: usize = 16;
const LARGEST_FRAME: usize = 64 << 20;
const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// The header that holds, as bytes, headers that cannot be parsed.
const UNREADABLE: &str = "outbox-unreadable-headers";

type Unsettled = Rc<RefCell<VecDeque<OwnedSemaphorePermit>>>;

/// Dropping it cuts the connection.
pub struct FrameFilter {
    unsettled: Unsettled,
    _pump: JoinSet<io::Result<()>>,
}

impl FrameFilter {
    /// Returns the filter, and the socket for lapin.
    pub fn new(
        broker: impl AsyncRead + AsyncWrite + 'static,
    ) -> io::Result<(Self, Compat<TcpStream>)> {
        let (ours, theirs) = UnixStream::pair()?;
        // lapin takes only a TcpStream, but just reads and writes it.
        let theirs = TcpStream::from_std(OwnedFd::from(theirs.into_std()?).into())?;
        let unsettled = Unsettled::default();
        let mut pump = JoinSet::new();
        let permits = unsettled.clone();
        pump.spawn_local(async move {
            let ((from_broker, mut to_broker), (from_lapin, to_lapin)) =
                (broker.split(), ours.compat().split());
            tokio::select! {
                ended = copy_flushing(from_lapin, &mut to_broker) => ended,
                ended = pass_frames(from_broker, to_lapin, permits) => ended,
            }
        });
        Ok((
            Self {
                unsettled,
                _pump: pump,
            },
            theirs.compat(),
        ))
    }

    /// The oldest `count` deliveries have left memory.
    pub fn settle(&self, count: usize) {
        let mut unsettled = self.unsettled.borrow_mut();
        let count = count.min(unsettled.len());
        unsettled.drain(..count);
    }
}

/// TLS holds back what is not flushed.
async fn copy_flushing(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut buffer = [0; 4096];
    while let count @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..count]).await?;
        to.flush().await?;
    }
    Ok(())
}

async fn pass_frames(
    from: impl AsyncRead + Unpin,
    to: impl AsyncWrite + Unpin,
    unsettled: Unsettled,
) -> io::Result<()> {
    let (mut from, mut to) = (
        BufReader::with_capacity(1 << 17, from),
        BufWriter::with_capacity(1 << 17, to),
    );
    let budget = Arc::new(Semaphore::new(BUDGET));
    let (mut head, mut body) = ([0; 7], Vec::new());
    loop {
        from.read_exact(&mut head).await?;
        let size = u32::from_be_bytes([head[3], head[4], head[5], head[6]]) as usize;
        if size > LARGEST_FRAME {
            return Err(io::Error::other("the server does not speak AMQP 0-9-1"));
        }
        body.resize(size + 1, 0);
        from.read_exact(&mut body).await?;
        let (content, end) = body.split_at(size);
        let mended = match head[0] {
            METHOD_FRAME if content.starts_with(&BASIC_DELIVER) => mend_deliver(content),
            HEADER_FRAME => {
                let payload = content
                    .get(4..)
                    .and_then(<[u8]>::first_chunk)
                    .map_or(0, |size| u64::from_be_bytes(*size));
                let weight = (payload as usize)
                    .saturating_add(HEADER_WEIGHT * size)
                    .min(BUDGET);
                if budget.available_permits() < weight {
                    to.flush().await?;
                }
                let permit = budget
                    .clone()
                    .acquire_many_owned(weight as u32)
                    .await
                    .map_err(io::Error::other)?;
                unsettled.borrow_mut().push_back(permit);
                mend_header(content)
            }
            _ => None,
        };
        let content = mended.as_deref().unwrap_or(content);
        for part in [
            &head[..3],
            &(content.len() as u32).to_be_bytes(),
            content,
            end,
        ] {
            to.write_all(part).await?;
        }
        if !holds_whole_frame(from.buffer()) {
            to.flush().await?;
        }
    }
}

fn holds_whole_frame(buffer: &[u8]) -> bool {
    buffer
        .get(3..)
        .and_then(<[u8]>::first_chunk)
        .is_some_and(|size| buffer.len() >= u32::from_be_bytes(*size) as usize + 8)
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
