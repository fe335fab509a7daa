//! The headers that a send gets from the work that it is part of.
//!
//! A transaction keeps its own context. An external handler has none, and sends on connections of
//! its own. So its message's headers are put in a thread-local, for the length of each poll.

use std::{cell::RefCell, future::poll_fn, pin::pin, sync::Arc};

use outbox_core::context;
use serde_json::{Map, Value};

thread_local! {
    static CURRENT: RefCell<Option<Arc<Value>>> = const { RefCell::new(None) };
}

/// Puts the earlier headers back, also after a panic.
struct Restore(Option<Arc<Value>>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

/// What `work` sends gets the context that is in these `headers`.
pub async fn during<T>(headers: Option<&Value>, work: impl Future<Output = T>) -> T {
    let (headers, mut work) = (headers.cloned().map(Arc::new), pin!(work));
    poll_fn(|cx| {
        let _restore = Restore(CURRENT.replace(headers.clone()));
        work.as_mut().poll(cx)
    })
    .await
}

/// Adds the current trace, unless `headers` has one, and the running external handler's context.
pub fn add_to(mut headers: Map<String, Value>) -> Map<String, Value> {
    if !headers.contains_key("traceparent") {
        headers.extend(crate::trace::current());
    }
    if let Some(inherited) = CURRENT.with_borrow(Clone::clone) {
        headers.insert(context::INHERIT.into(), Value::clone(&inherited));
    }
    headers
}
