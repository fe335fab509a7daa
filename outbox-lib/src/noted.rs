//! Remembers the conflicts, locks and outages that arise while a handler runs.
//!
//! `handler/cause.rs` explains why. The notes belong to one future. They are put in a thread-local
//! for the length of each poll, since many handlers may share a thread.

use std::{
    cell::RefCell,
    collections::VecDeque,
    fmt::Display,
    future::poll_fn,
    mem,
    panic::{self, AssertUnwindSafe},
    pin::pin,
};

use outbox_core::ErrorClass;

/// A handler may retry conflicts by itself, so only the latest are kept.
const KEPT: usize = 8;

thread_local! {
    /// `None` outside a handler.
    static CURRENT: RefCell<Option<Notes>> = const { RefCell::new(None) };
}

/// Errors with their text, newest first.
#[derive(Default)]
pub struct Notes(VecDeque<(ErrorClass, String)>);

/// Notes an error that has just arisen, if a handler is running.
pub fn note(class: Option<ErrorClass>, error: &dyn Display) {
    let Some(class) = class else { return };
    CURRENT.with_borrow_mut(|current| {
        if let Some(Notes(notes)) = current {
            notes.truncate(KEPT - 1);
            notes.push_front((class, error.to_string()));
        }
    });
}

impl Notes {
    /// Takes the notes that arise in `work`.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            let outer = CURRENT.replace(Some(mem::take(self)));
            let poll = panic::catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx)));
            *self = CURRENT.replace(outer).unwrap_or_default();
            poll.unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
        .await
    }

    /// Gives them to the handler that is running, if one is.
    pub fn pass_on(self) {
        for (class, text) in self.0.into_iter().rev() {
            note(Some(class), &text);
        }
    }

    /// The texts of those that are conflicts.
    pub fn conflicts(&self) -> impl Iterator<Item = &str> {
        let conflicts = self
            .0
            .iter()
            .filter(|(class, _)| *class == ErrorClass::Contention);
        conflicts.map(|(_, text)| text.as_str())
    }

    /// The class of the newest error that `text` quotes.
    pub fn quoted_in(&self, text: &str) -> Option<ErrorClass> {
        self.0
            .iter()
            .find(|(_, noted)| text.contains(noted))
            .map(|(class, _)| class.clone())
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, yield_now, zip};

    use super::*;

    #[test]
    fn futures_that_share_a_thread_keep_their_own_notes() {
        let handler = async |text: &str| {
            let mut notes = Notes::default();
            let work = async {
                note(Some(ErrorClass::Outage), &text);
                yield_now().await;
            };
            notes.during(work).await;
            ["full", "down"].map(|text| notes.quoted_in(text).is_some())
        };
        assert_eq!(
            block_on(zip(handler("full"), handler("down"))),
            ([true, false], [false, true])
        );
    }
}
