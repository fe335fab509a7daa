//! Delivery with no broker: straight into the inboxes of the services in this database.
//!
//! It stands in for the broker, and for each receiver's intake. The publisher above it is the same,
//! so order, retries and dead letters are too. A service whose inbox cannot be written is like a
//! queue that does not confirm: its messages wait, and use no attempts.

mod directory;

use std::time::Duration;

use anyhow::Result;
use directory::Directory;
use foldhash::HashMap;
use outbox_core::ErrorClass;
use tokio::{sync::Mutex, time::Instant};

use super::{
    amqp::{Outcome, as_delivered},
    envelope::Envelope,
};
use crate::{
    database::{Address, Database, class_of, is_refusal},
    failures::{DUTY_FAILING, Failures},
    inbox::{Columns, Inbox},
    observe::Metrics,
};

pub const NAME: &str = "deliver";
/// A try at a locked inbox holds up all deliveries. So after a failure, it is left alone this long.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(2);
const UNROUTABLE: &str = "no service in this database takes it";

pub struct Router {
    service: String,
    fence: i64,
    database: Database,
    failures: Failures,
    metrics: Metrics,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    directory: Directory,
    /// By their schemas' names.
    inboxes: HashMap<String, Inbox>,
    /// The last error of each schema whose inbox fails, and when that was.
    errors: HashMap<String, (String, Instant)>,
}

impl Router {
    pub fn new(
        service: &str,
        fence: i64,
        address: &Address,
        failures: Failures,
        metrics: Metrics,
    ) -> Self {
        Self {
            service: service.into(),
            fence,
            database: Database::new(address).preparing(),
            failures,
            metrics,
            state: Mutex::default(),
        }
    }

    /// Reports what keeps messages from a service, also while none are being sent.
    pub async fn check(&self) -> Result<()> {
        let state = &mut *self.state.lock().await;
        state.directory.refresh(&self.database).await?;
        // With no new try for this long, no message waits for that schema any more.
        let is_recent = |since: &Instant| since.elapsed() < Duration::from_secs(400);
        state.errors.retain(|_, (_, since)| is_recent(since));
        let error = state.errors.values().map(|(error, _)| error.clone()).min();
        self.failures.set(DUTY_FAILING, NAME, error);
        // Only a person can mend these, so they are reported at once.
        let problem = state.directory.problems().min();
        self.failures
            .set("neighbour_unreachable", "neighbours", problem);
        Ok(())
    }

    pub async fn send(&self, batch: &[&Envelope]) -> Result<Vec<Outcome>> {
        let state = &mut *self.state.lock().await;
        state.directory.refresh(&self.database).await?;
        let mut outcomes = Vec::with_capacity(batch.len());
        let mut by_schema = HashMap::<String, Vec<usize>>::default();
        for (index, message) in batch.iter().enumerate() {
            let route = state.directory.route(message);
            outcomes.push(match route.schemas.is_empty() {
                _ if route.is_in_doubt => Outcome::Unconfirmed,
                true if message.mandatory => Outcome::failed("unroutable", UNROUTABLE),
                _ => Outcome::Sent,
            });
            for schema in route.schemas {
                by_schema.entry(schema.into()).or_default().push(index);
            }
        }
        for (schema, indexes) in by_schema {
            let messages = indexes.iter().map(|index| batch[*index]);
            if !self.store(state, &schema, messages).await? {
                // The other services will drop these as duplicates when they are sent again.
                indexes
                    .into_iter()
                    .for_each(|index| outcomes[index] = Outcome::Unconfirmed);
            }
        }
        Ok(outcomes)
    }

    /// Returns whether the messages are in that schema's inbox.
    async fn store(
        &self,
        state: &mut State,
        schema: &str,
        messages: impl Iterator<Item = &Envelope>,
    ) -> Result<bool> {
        let last_error = state.errors.get(schema);
        if last_error.is_some_and(|(_, since)| since.elapsed() < REST_AFTER_FAILURE) {
            return Ok(false);
        }
        let messages = Vec::from_iter(messages.map(|message| as_delivered(message, &self.service)));
        let count = messages.len() as u64;
        let columns = Columns::new(&self.service, messages);
        let inbox = state.inboxes.entry(schema.into());
        let inbox = inbox.or_insert_with(|| Inbox::of_schema(schema));
        match inbox.store(&self.database, self.fence, columns, Err).await {
            Err(error) if is_refusal(&error) && class_of(&error) != Some(ErrorClass::Fenced) => {
                let error = format!("cannot write the inbox of the schema {schema}: {error}");
                tracing::warn!(error, "trying again");
                state.errors.insert(schema.into(), (error, Instant::now()));
                Ok(false)
            }
            Err(error) => Err(error),
            Ok(_) => {
                state.errors.remove(schema);
                self.metrics.received.inc_by(count);
                Ok(true)
            }
        }
    }
}
