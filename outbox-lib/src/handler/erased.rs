//! A handler with its types erased, so that one worker runs blocking and async ones alike.

use std::{
    any::{Any, TypeId, type_name},
    sync::Arc,
    time::Duration,
};

use outbox_core::{
    Error,
    database::{BoxFuture, Driver},
    inbox::{Claimed, Names, RetryPolicy},
    limits::Limits,
    subscriptions::{Subscription, topic_matches},
};
use serde::Serialize;

use super::{
    context::Context,
    failure::{Answer, Failure},
};
use crate::{Message, messages::reply};

/// How long a handler may run, unless it has a timeout of its own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The encoded reply, or `None` if it is deferred.
pub type Reply = Option<Vec<u8>>;
pub type Handling<'a> = BoxFuture<'a, Result<Reply, Failure>>;

type Transactional =
    dyn for<'a> Fn(&'a mut dyn Driver, &'a Context, &'a AppState) -> Handling<'a> + Send + Sync;
type External = dyn for<'a> Fn(&'a Context, &'a AppState) -> Handling<'a> + Send + Sync;
type Batched = dyn for<'a> Fn(&'a mut dyn Driver, &'a [&'a Context], &'a AppState) -> Handling<'a>
    + Send
    + Sync;

#[derive(Clone)]
pub enum Body {
    Transactional(Arc<Transactional>),
    External(Arc<External>),
    /// With the most messages that it takes at once.
    Batched(Arc<Batched>, usize),
}

#[derive(Clone)]
pub struct Handler {
    pub name: String,
    pub body: Body,
    /// Tells this handler's code from any other.
    pub code: TypeId,
    /// The events that it subscribes to: one for a plain handler, and any number for a listener.
    pub routes: Vec<Route>,
    pub is_listener: bool,
    /// Whether it answers a message's `reply_to`.
    pub is_command: bool,
    pub retries: RetryPolicy,
    /// In this process.
    pub concurrency: Option<usize>,
    /// Across all processes.
    pub limits: Limits,
    pub timeout: Duration,
}

/// Some events, and the code for them.
#[derive(Clone)]
pub struct Route {
    pub exchange: &'static str,
    pub pattern: &'static str,
    pub replaces_handler: bool,
    body: Body,
}

impl Handler {
    pub fn transactional(
        name: &str,
        body: impl for<'a> Fn(&'a mut dyn Driver, &'a Context, &'a AppState) -> Handling<'a>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self::new(name, body.type_id(), Body::Transactional(Arc::new(body)))
    }

    pub fn external(
        name: &str,
        body: impl for<'a> Fn(&'a Context, &'a AppState) -> Handling<'a> + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, body.type_id(), Body::External(Arc::new(body)))
    }

    pub fn batched(
        name: &str,
        size: usize,
        body: impl for<'a> Fn(&'a mut dyn Driver, &'a [&'a Context], &'a AppState) -> Handling<'a>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self::new(name, body.type_id(), Body::Batched(Arc::new(body), size))
    }

    fn new(name: &str, code: TypeId, body: Body) -> Self {
        Self {
            name: name.into(),
            body,
            code,
            routes: Vec::new(),
            is_listener: false,
            is_command: false,
            retries: RetryPolicy::default(),
            concurrency: None,
            limits: Limits::default(),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    pub fn answering(self) -> Self {
        Self {
            is_command: true,
            ..self
        }
    }

    pub fn subscribed<M: Message>(mut self) -> Self {
        self.routes.push(Route {
            exchange: M::EXCHANGE,
            pattern: M::NAME,
            replaces_handler: false,
            body: self.body.clone(),
        });
        self
    }

    pub fn listening<M: Message>(self, listener: &str) -> Self {
        Self {
            name: listener.into(),
            is_listener: true,
            ..self.subscribed::<M>()
        }
    }

    pub fn subscriptions(&self) -> impl Iterator<Item = Subscription<'_>> {
        self.routes.iter().map(|route| Subscription {
            exchange: route.exchange,
            pattern: route.pattern,
            listener: self.is_listener.then_some(&self.name),
            replaces_handler: route.replaces_handler,
        })
    }

    /// A listener's subscriptions outlive its code, so it may get an event that it has no code for.
    pub fn body_for(&self, job: &Claimed) -> Result<&Body, Failure> {
        if !self.is_listener && job.message_name == job.name {
            return Ok(&self.body);
        } else if !self.is_listener {
            let name = &self.name;
            return Err(format!("another program has a listener named {name}: rename that").into());
        }
        let routes = || self.routes.iter();
        let route = routes()
            .find(|route| route.pattern == job.message_name)
            .or_else(|| routes().find(|route| topic_matches(route.pattern, &job.routing_key)));
        route.map(|route| &route.body).ok_or_else(|| {
            let (listener, event) = (&self.name, &job.message_name);
            format!("the listener {listener} has no handler for {event:?}: add one, or unsubscribe")
                .into()
        })
    }

    pub fn is_external(&self) -> bool {
        matches!(self.body, Body::External(_))
    }

    pub fn batch_size(&self) -> Option<usize> {
        match self.body {
            Body::Batched(_, size) => Some(size),
            _ => None,
        }
    }
}

pub fn names<'a>(handlers: impl IntoIterator<Item = &'a Handler>) -> Names {
    let mut names = Names::default();
    for handler in handlers {
        names.all.push(handler.name.clone());
        names
            .commands
            .extend(handler.is_command.then(|| handler.name.clone()));
    }
    names
}

pub fn decode<M: Message>(cx: &Context) -> Result<M, Failure> {
    M::decode(&cx.0.payload)
        .map_err(Error::decode(M::NAME))
        .map_err(Failure::of_ours)
}

pub fn decode_all<M: Message>(batch: &[&Context]) -> Result<Vec<M>, Failure> {
    batch.iter().map(|cx| decode(cx)).collect()
}

pub fn encode(answer: Answer<impl Serialize>) -> Result<Reply, Failure> {
    match answer {
        Answer::Now(reply) => Ok(Some(reply::encode(&reply)?)),
        Answer::Deferred => Ok(None),
    }
}

/// The driver's own connection, for a handler.
pub fn lend<Connection: Any>(conn: &mut dyn Driver) -> Result<&mut Connection, Failure> {
    crate::drivers::lend(conn).map_err(Failure::of_ours)
}

/// A type that is checked when a worker starts, since a `Saga<Data>` does not carry it.
#[derive(Clone, Copy, PartialEq)]
pub struct RuntimeType {
    id: TypeId,
    pub name: &'static str,
}

impl RuntimeType {
    pub fn of<T: Any>() -> Self {
        Self {
            id: TypeId::of::<T>(),
            name: type_name::<T>(),
        }
    }

    pub fn is<T: Any>(self) -> bool {
        self.id == TypeId::of::<T>()
    }
}

/// What [`Worker::state`](crate::Worker::state) was given.
pub struct AppState {
    value: Box<dyn Any + Send + Sync>,
    pub of_type: RuntimeType,
}

impl AppState {
    pub fn new<S: Send + Sync + 'static>(value: S) -> Self {
        Self {
            value: Box::new(value),
            of_type: RuntimeType::of::<S>(),
        }
    }

    /// Code that takes no state asks for `()`, which is always there.
    pub fn get<S: Any>(&self) -> Result<&S, Failure> {
        let state = self
            .value
            .downcast_ref()
            .or((&() as &dyn Any).downcast_ref());
        state.ok_or_else(|| {
            format!("the worker has no state of the type {}", type_name::<S>()).into()
        })
    }
}
