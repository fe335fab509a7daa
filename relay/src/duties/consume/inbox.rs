//! Stores the broker's deliveries in the service's own inbox.

use anyhow::Result;

use super::NAME;
use crate::{
    database::{Database, is_refusal},
    duties::{repairs, timers},
    inbox::{Columns, Inbox},
    term::Term,
    transport::envelope::Envelope,
};

pub struct OwnInbox<'a> {
    term: &'a Term,
    database: Database,
    inbox: Inbox,
}

impl<'a> OwnInbox<'a> {
    pub async fn connect(term: &'a Term) -> Result<Self> {
        let database = Database::new(&term.relay.address).preparing();
        // The new connection may lead to a moved database, whose inbox ids would be out of order.
        // A refusal is about the outbox's lock, which must not stop intake. The repair duty
        // reports it.
        match repairs::sequences(&database).await {
            Err(error) if !is_refusal(&error) => return Err(error),
            _ => {}
        }
        Ok(Self {
            term,
            database,
            inbox: Inbox::default(),
        })
    }

    pub async fn store(&mut self, messages: Vec<Envelope>) -> Result<()> {
        let term = self.term;
        let (markers, messages): (Vec<_>, Vec<_>) =
            messages.into_iter().partition(timers::is_marker);
        let count = messages.len() as u64;
        if count > 0 {
            let columns = Columns::new(&term.relay.topology.service, messages);
            let try_again = |error| {
                term.relay.failures.note(NAME, error);
                Ok(())
            };
            if self
                .inbox
                .store(&self.database, term.fence, columns, try_again)
                .await?
            {
                term.has_unlinked_rows.notify_one();
            }
            term.relay.metrics.received.inc_by(count);
        }
        markers
            .iter()
            .for_each(|marker| timers::heard(term, marker));
        Ok(())
    }
}
