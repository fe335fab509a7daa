//! How a slot runs a batch handler. `queue/lane.rs` says what a batch has.

use std::{collections::HashSet, sync::Arc};

use outbox_core::{Error, inbox};

use super::{Slot, handling};
use crate::{
    Context,
    worker::{
        attempt::Handling,
        queue::{Batch, Verdict},
    },
};

impl Slot<'_> {
    pub(super) async fn handle_batch(&mut self, mut batch: Batch) {
        let Some(first) = batch.jobs.first().cloned() else {
            return;
        };
        let Some(handling) = handling(self.registry, &first) else {
            return;
        };
        self.begin_work(&first, |work| work.batch = Some(batch.clone()));
        if let Err(error) = self.add_followers(&mut batch).await {
            self.session.roll_back().await;
            return self.finish(handling, Err(error)).await;
        }
        if batch.jobs.len() == 1 {
            let handled = handling.run(&mut self.session).await;
            return self.finish(handling, handled.map(drop)).await;
        }
        match &mut self.session.activity.lock().work {
            Some(work) => work.batch = Some(batch.clone()),
            // The watchdog has dealt with the messages.
            None => return,
        }
        let contexts = Vec::from_iter(batch.jobs.iter().map(|job| &**job));
        let handling = Handling {
            batch: &contexts,
            ..handling
        };
        let verdict = match handling.in_transaction(&mut self.session).await {
            Ok(Err(failed)) if failed.has_ended_transaction() => Verdict::Unknown,
            Ok(Err(failed)) => Verdict::Failed(failed.failure.to_string()),
            other => return self.finish(handling, other.map(drop)).await,
        };
        if !batch.is_retry {
            // The error's text may quote a payload. It is stored if a message fails alone.
            tracing::warn!(name = batch.name, size = batch.jobs.len(), "a batch failed");
        }
        let work = self.session.activity.lock().work.take();
        if let Some(work) = work {
            self.queue.end_work(work, Some(verdict));
        }
    }

    async fn add_followers(&mut self, batch: &mut Batch) -> Result<(), Error> {
        let keyed = batch.jobs.iter().filter(|job| job.0.ordering_key.is_some());
        let ids = Vec::from_iter(keyed.map(|job| job.0.id));
        let alike = self.registry.alike();
        let Some(first) = batch
            .jobs
            .first()
            .filter(|_| batch.room > 0 && !ids.is_empty())
        else {
            return Ok(());
        };
        let shared = alike.key(&first.0);
        let conn = self.session.begin().await?;
        let mut ended_keys = HashSet::new();
        for follower in inbox::followers(conn, &ids, &batch.name, batch.room).await? {
            let key = (follower.sender.clone(), follower.ordering_key.clone());
            if ended_keys.contains(&key) || alike.key(&follower) != shared {
                ended_keys.insert(key);
            } else {
                batch.jobs.push(Arc::new(Context::new(follower)));
            }
        }
        Ok(())
    }
}
