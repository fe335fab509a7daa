//! Stands between the broker and lapin on the consuming connection, for two things lapin lacks.
//!
//! - It reads whatever the broker sends, so a prefetch of large messages has no bound in bytes.
//!   The filter stops reading while too many bytes are unsettled.
//! - It closes the connection on a name that is not UTF-8, or on headers that it cannot parse, and
//!   would do so on every redelivery. The filter escapes those first: see `frames`.

use std::{cell::RefCell, collections::VecDeque, io, os::fd::OwnedFd, rc::Rc, sync::Arc};

use async_compat::{Compat, CompatExt};
use futures_util::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
    io::{BufReader, BufWriter},
};
use tokio::{
    net::{TcpStream, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
};

use super::frames::{self, HEADER_FRAME};

const BUDGET: usize = 12 << 20;
/// Parsed headers take several times their size on the wire.
const HEADER_WEIGHT: usize = 16;
const LARGEST_FRAME: usize = 64 << 20;

pub type Unsettled = Rc<RefCell<VecDeque<OwnedSemaphorePermit>>>;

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

pub async fn pass_frames(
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
        if head[0] == HEADER_FRAME {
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
        }
        let mended = frames::mend(head[0], content);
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
