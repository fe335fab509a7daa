//! Keeps a saga's data between its moves.
//!
//! The data of a saga with a `for_each` usually holds the list of items, and each item's closures
//! take the data too. Reading and decoding it for each item would take quadratic time. But replies
//! inside a `for_each` change only their item. So a worker keeps the data, and its decoded value.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};

use super::{SagaData, load};
use crate::Error;

const MOST_BYTES: usize = 32 << 20;
/// A person may repair the data with a plain `UPDATE`, which gives it no new version.
const KEEP_FOR: Duration = Duration::from_secs(2);

/// A saga's data, as JSON.
pub struct Stored {
    text: String,
    decoded: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Stored {
    pub fn new(text: String) -> Arc<Self> {
        let decoded = OnceLock::new();
        Arc::new(Self { text, decoded })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Decodes it only the first time.
    pub fn shared<Data: SagaData + Send + Sync>(&self) -> Result<Arc<Data>, Error> {
        if let Some(Ok(data)) = self.decoded.get().cloned().map(Arc::downcast) {
            return Ok(data);
        }
        let data = Arc::new(load::<Data>(&self.text)?);
        drop(self.decoded.set(data.clone()));
        Ok(data)
    }
}

/// A saga's id, and when its data last changed, if it has.
pub type Version = (String, Option<DateTime<Utc>>);

#[derive(Default)]
pub struct Cache(Mutex<HashMap<Version, (Arc<Stored>, Instant)>>);

impl Cache {
    pub fn get(&self, version: &Version) -> Option<Arc<Stored>> {
        self.fresh().get(version).map(|(data, _)| data.clone())
    }

    pub fn put(&self, version: Version, data: Arc<Stored>) {
        let mut entries = self.fresh();
        let bytes: usize = entries.values().map(|(data, _)| data.text.len()).sum();
        if bytes < MOST_BYTES {
            entries.insert(version, (data, Instant::now()));
        }
    }

    fn fresh(&self) -> MutexGuard<'_, HashMap<Version, (Arc<Stored>, Instant)>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|_, (_, since)| since.elapsed() < KEEP_FOR);
        entries
    }
}
