//! The signals that ask the process to end.

use anyhow::Result;
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
};

/// Resolves on SIGTERM or Ctrl-C.
pub fn termination() -> Result<impl Future<Output = ()> + use<>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        select! { _ = terminate.recv() => (), _ = interrupt.recv() => () }
    })
}
