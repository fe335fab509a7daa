//! Publishes batches, and says for each message whether a queue has it.
//!
//! lapin may attach a returned message to another message's confirm. So a batch has a channel to
//! itself, and nothing in it is settled until all of its confirms, and thus all its returns, are
//! in.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use lapin::{
    Channel, Confirmation, Connection,
    message::BasicReturnMessage,
    options::{BasicPublishOptions, ConfirmSelectOptions},
};
use tokio::{sync::Mutex, time::timeout};

use super::{
    ACCESS_REFUSED, Broker, NOT_FOUND, Refusal,
    convert::{short, to_properties},
    refusal,
    topology::EXCHANGES,
};
use crate::transport::envelope::Envelope;

/// Heartbeats find a dead link sooner. This is for a queue that never confirms.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum Outcome {
    Sent,
    Failed { reason: &'static str, error: String },
}

impl Outcome {
    fn refused(error: impl ToString) -> Self {
        Self::Failed {
            reason: "refused",
            error: error.to_string(),
        }
    }
}

pub struct Publisher {
    broker: Rc<Broker>,
    shared: Mutex<Option<Rc<Link>>>,
    /// Where a message goes alone to show whether it is at fault. Some close the whole connection.
    quarantine: Mutex<Option<Rc<Link>>>,
}

struct Link {
    connection: Connection,
    idle: RefCell<Vec<Channel>>,
}

/// Why a batch has no outcomes.
enum Spoiled {
    Refused(Refusal),
    /// Messages that look alike went different ways.
    Ambiguous,
}

impl Publisher {
    pub fn new(broker: Rc<Broker>) -> Self {
        Self {
            broker,
            shared: Mutex::default(),
            quarantine: Mutex::default(),
        }
    }

    pub async fn connect(&self) -> Result<()> {
        self.link(&mut *self.shared.lock().await).await.map(drop)
    }

    pub(super) async fn spare_channel(&self) -> Result<Channel> {
        let link = self.link(&mut *self.shared.lock().await).await?;
        super::request(link.connection.create_channel()).await
    }

    /// Whether the broker has stopped reading, for want of memory or disk.
    pub fn is_blocked(&self) -> bool {
        self.shared.try_lock().is_ok_and(|link| {
            link.as_ref()
                .is_some_and(|link| link.connection.status().blocked())
        })
    }

    /// Publishes messages that all go to one exchange. `Err` is an outage, and nobody's fault.
    pub async fn send(&self, batch: &[&Envelope]) -> Result<Vec<Outcome>> {
        let link = self.link(&mut *self.shared.lock().await).await?;
        let ours = batch
            .first()
            .is_some_and(|first| EXCHANGES.iter().any(|(name, _)| *name == first.exchange));
        let published = match link.publish(batch, &self.broker.topology.service).await {
            Ok(Err(Spoiled::Refused(Refusal {
                code: NOT_FOUND,
                text,
            }))) if ours && self.broker.topology.declares => Err(anyhow!(text)),
            published => published,
        };
        match published {
            Ok(Ok(outcomes)) => Ok(outcomes),
            // These are about the exchange, so they hold for the whole batch.
            Ok(Err(Spoiled::Refused(Refusal { code, text })))
                if code == NOT_FOUND || code == ACCESS_REFUSED && !text.contains("topic") =>
            {
                Ok(vec![Outcome::refused(text); batch.len()])
            }
            Ok(Err(_)) => self.send_each_alone(batch).await,
            Err(error) => {
                self.shared
                    .lock()
                    .await
                    .take_if(|current| Rc::ptr_eq(current, &link));
                Err(error)
            }
        }
    }

    async fn send_each_alone(&self, batch: &[&Envelope]) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for message in batch {
            let mut quarantine = self.quarantine.lock().await;
            let link = self.link(&mut quarantine).await?;
            match link
                .publish(&[message], &self.broker.topology.service)
                .await
                .inspect_err(|_| *quarantine = None)?
            {
                Ok(outcome) => outcomes.extend(outcome),
                Err(Spoiled::Refused(refusal)) => outcomes.push(Outcome::refused(refusal)),
                Err(Spoiled::Ambiguous) => bail!("the broker returned a message that was not sent"),
            }
        }
        Ok(outcomes)
    }

    async fn link(&self, slot: &mut Option<Rc<Link>>) -> Result<Rc<Link>> {
        if let Some(link) = slot
            .as_ref()
            .filter(|link| link.connection.status().connected())
        {
            return Ok(link.clone());
        }
        let connection = self
            .broker
            .connect("publisher", async |node, properties| {
                let runtime = async_rs::Runtime::tokio_current();
                Ok(Connection::connect_uri_with_config(
                    node.uri.clone(),
                    properties,
                    node.tls()?,
                    runtime,
                )
                .await?)
            })
            .await?;
        self.broker.topology.declare(&connection).await?;
        Ok(slot
            .insert(Rc::new(Link {
                connection,
                idle: RefCell::default(),
            }))
            .clone())
    }
}

impl Link {
    async fn publish(
        &self,
        batch: &[&Envelope],
        service: &str,
    ) -> Result<Result<Vec<Outcome>, Spoiled>> {
        let mut exchange = std::pin::pin!(self.exchange(batch, service));
        // A blocked broker will answer when it can, and sending again would only make duplicates.
        let mut was_blocked = false;
        loop {
            crate::health::beat();
            match timeout(CONFIRM_DEADLINE, &mut exchange).await {
                Ok(Ok(confirms)) => return Ok(outcomes(batch, confirms)),
                Ok(Err(error)) => {
                    return match (refusal(&error), error.kind()) {
                        (Some(refusal), _) => Ok(Err(Spoiled::Refused(refusal.into()))),
                        (_, lapin::ErrorKind::SerialisationError(_)) => {
                            Ok(Err(Spoiled::Refused(Refusal {
                                code: 0,
                                text: "its properties cannot be encoded".into(),
                            })))
                        }
                        _ => Err(anyhow!("the link to the broker failed: {error}")),
                    };
                }
                Err(_)
                    if std::mem::replace(&mut was_blocked, self.connection.status().blocked())
                        || was_blocked =>
                {
                    tracing::warn!(
                        "the broker is blocking publishers: look for a memory or disk alarm"
                    );
                }
                Err(_) => bail!("the broker did not confirm in time"),
            }
        }
    }

    async fn exchange(
        &self,
        batch: &[&Envelope],
        service: &str,
    ) -> lapin::Result<Vec<Confirmation>> {
        let idle = self
            .idle
            .borrow_mut()
            .pop()
            .filter(|channel| channel.status().connected());
        let channel = match idle {
            Some(channel) => channel,
            None => {
                let channel = self.connection.create_channel().await?;
                channel
                    .confirm_select(ConfirmSelectOptions::default())
                    .await?;
                channel
            }
        };
        let confirms = publish_all(&channel, batch, service).await?;
        self.idle.borrow_mut().push(channel);
        Ok(confirms)
    }
}

async fn publish_all(
    channel: &Channel,
    batch: &[&Envelope],
    service: &str,
) -> lapin::Result<Vec<Confirmation>> {
    // The first poll queues a message's frames. Awaiting each in turn would wait for every write.
    let started = Vec::from_iter(batch.iter().map(|message| {
        let options = BasicPublishOptions {
            mandatory: message.mandatory,
            immediate: false,
        };
        let (exchange, routing_key) = (short(&message.exchange), short(&message.routing_key));
        let properties = to_properties(message, service);
        let mut publish = Box::pin(channel.basic_publish(
            exchange,
            routing_key,
            options,
            &message.payload,
            properties,
        ));
        let first = publish
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()));
        (publish, first)
    }));
    // The last is confirmed last, so going backwards sleeps about once.
    let mut results = Vec::with_capacity(batch.len());
    for (publish, first) in started.into_iter().rev() {
        let written = match first {
            Poll::Ready(result) => result,
            Poll::Pending => publish.await,
        };
        results.push(match written {
            Ok(confirm) => confirm.await,
            Err(error) => Err(error),
        });
    }
    // Those sent after the channel closed only say that it is closed, and not why.
    if let Some(cause) = results
        .iter()
        .filter_map(|result| result.as_ref().err())
        .find(|error| refusal(error).is_some())
    {
        return Err(cause.clone());
    }
    results.into_iter().rev().collect()
}

fn outcomes(batch: &[&Envelope], confirms: Vec<Confirmation>) -> Result<Vec<Outcome>, Spoiled> {
    let nacked = || Outcome::Failed {
        reason: "nacked",
        error: "the broker would not take it: a queue may be full, or down".into(),
    };
    let mut outcomes = Vec::from_iter(confirms.iter().map(|confirm| {
        if confirm.is_ack() {
            Outcome::Sent
        } else {
            nacked()
        }
    }));
    let returns: Vec<BasicReturnMessage> = confirms
        .into_iter()
        .filter_map(Confirmation::take_message)
        .collect();
    if returns.is_empty() {
        return Ok(outcomes);
    }
    // Callers choose ids, so an id alone does not tell two messages apart.
    let mut alike = HashMap::<_, (Vec<usize>, usize)>::new();
    for (index, message) in batch
        .iter()
        .enumerate()
        .filter(|(_, message)| message.mandatory)
    {
        alike
            .entry((
                Some(short(&message.message_id)),
                short(&message.routing_key),
                &message.payload,
            ))
            .or_default()
            .0
            .push(index);
    }
    for returned in &returns {
        let identity = (
            returned.properties.message_id().clone(),
            returned.routing_key.clone(),
            &returned.data,
        );
        alike.get_mut(&identity).ok_or(Spoiled::Ambiguous)?.1 += 1;
    }
    for (indexes, returned) in alike.into_values().filter(|(_, returned)| *returned > 0) {
        if returned != indexes.len() {
            return Err(Spoiled::Ambiguous);
        }
        for index in indexes {
            let Envelope {
                exchange,
                routing_key,
                ..
            } = batch[index];
            let error = format!(
                "no queue is bound to the exchange {exchange:?} for {routing_key:?}: \
                 bind one, or send with mandatory off"
            );
            outcomes[index] = Outcome::Failed {
                reason: "unroutable",
                error,
            };
        }
    }
    Ok(outcomes)
}
