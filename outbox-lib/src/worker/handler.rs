//! A handler with its types erased.

use std::sync::Arc;

use diesel::PgConnection;
use serde::Serialize;

use super::{Answer, Failure};
use crate::{Context, Error, Message, inbox, reply};

/// The encoded reply, or `None` if it is deferred.
pub(crate) type Handled = Result<Option<Vec<u8>>, Failure>;

type InTransaction = dyn Fn(&mut PgConnection, &Context) -> Handled + Send + Sync;

/// Handles several messages in one transaction, and returns the inbox ids of those that it did.
pub(crate) type Together = dyn Fn(&mut PgConnection, &[Arc<Context>]) -> Result<Vec<i64>, Error> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Body {
    InTransaction(Arc<InTransaction>),
    External(Arc<dyn Fn(&Context) -> Handled + Send + Sync>),
}

#[derive(Clone)]
pub(crate) struct Handler {
    pub name: String,
    pub body: Body,
    /// Only our own work can share a transaction.
    pub together: Option<Arc<Together>>,
    /// The exchange to subscribe to.
    pub exchange: Option<&'static str>,
    /// Whether it answers a message's `reply_to`.
    pub is_command: bool,
    pub policy: inbox::Policy,
    pub concurrency: Option<usize>,
}

impl Handler {
    pub fn in_transaction(
        name: impl Into<String>,
        body: impl Fn(&mut PgConnection, &Context) -> Handled + Send + Sync + 'static,
    ) -> Self {
        Self::new(name.into(), Body::InTransaction(Arc::new(body)))
    }

    pub fn external(name: &str, body: impl Fn(&Context) -> Handled + Send + Sync + 'static) -> Self {
        Self::new(name.into(), Body::External(Arc::new(body)))
    }

    fn new(name: String, body: Body) -> Self {
        Self {
            name,
            body,
            together: None,
            exchange: None,
            is_command: false,
            policy: inbox::Policy::default(),
            concurrency: None,
        }
    }

    pub fn answering(self) -> Self {
        Self { is_command: true, ..self }
    }

    pub fn subscribed<M: Message>(self) -> Self {
        Self { exchange: Some(M::EXCHANGE), ..self }
    }
}

impl<'a> FromIterator<&'a Handler> for inbox::Names {
    fn from_iter<Handlers: IntoIterator<Item = &'a Handler>>(handlers: Handlers) -> Self {
        let mut names = Self::default();
        for handler in handlers {
            names.all.push(handler.name.clone());
            names.commands.extend(handler.is_command.then(|| handler.name.clone()));
        }
        names
    }
}

pub(crate) fn decode<M: Message>(job: &Context) -> Result<M, Error> {
    M::decode(&job.payload).map_err(Error::decode(M::NAME))
}

pub(crate) fn encode<Reply: Serialize>(answer: Answer<Reply>) -> Handled {
    match answer {
        Answer::Now(reply) => Ok(Some(reply::encode(&reply)?)),
        Answer::Deferred => Ok(None),
    }
}
