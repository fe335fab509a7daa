//! Publishes one batch on one channel, and works out what became of each message.
//!
//! lapin may attach a returned message to another message's confirm. So a batch has a channel to
//! itself, and a return is identified by its own properties.

use std::{
    collections::HashMap,
    pin::Pin,
    task::{Context, Waker},
};

use futures_util::future::{MaybeDone, maybe_done};
use lapin::{Channel, Confirmation, options::BasicPublishOptions};
use tokio::select;

use super::{
    convert::{short, to_properties},
    refusal,
};
use crate::transport::envelope::Envelope;

#[derive(Clone, Debug)]
pub enum Outcome {
    Sent,
    /// The broker said nothing in time, as when a quorum queue has lost its majority. The message
    /// may yet arrive.
    Unconfirmed,
    Failed {
        reason: &'static str,
        error: String,
        /// It closes any channel that it is sent on, and so harms the messages beside it.
        is_culprit: bool,
    },
}

impl Outcome {
    pub fn failed(reason: &'static str, error: impl ToString) -> Self {
        Self::Failed {
            reason,
            error: error.to_string(),
            is_culprit: false,
        }
    }
}

pub struct Published {
    /// `None` where the broker's answers do not tell.
    pub outcomes: Vec<Option<Outcome>>,
    pub end: End,
}

pub enum End {
    /// Every message has its confirm.
    Answered,
    Silent,
    Closed(lapin::Error),
}

/// Waits for the confirms until `give_up` resolves.
pub async fn publish(
    channel: &Channel,
    batch: &[&Envelope],
    service: &str,
    give_up: impl Future<Output = ()>,
) -> Published {
    // The first poll queues a message's frames. Awaiting each in turn would wait for every write.
    let mut confirms = Vec::from_iter(batch.iter().map(|message| {
        let mut confirm = Box::pin(maybe_done(publish_one(channel, message, service)));
        poll_once(confirm.as_mut());
        confirm
    }));
    // The last is confirmed last, so going backwards sleeps about once.
    let all_answered = async {
        for confirm in confirms.iter_mut().rev() {
            confirm.await;
        }
    };
    let mut end = select! {
        biased;
        () = all_answered => End::Answered,
        () = give_up => End::Silent,
    };
    let answers = confirms.iter_mut().map(|confirm| {
        poll_once(confirm.as_mut());
        match confirm.as_mut().take_output()? {
            Ok(confirmation) => Some(confirmation),
            Err(error) => {
                // Those sent after the channel closed only say that it is closed, and not why.
                if !matches!(&end, End::Closed(known) if refusal(known).is_some()) {
                    end = End::Closed(error);
                }
                None
            }
        }
    });
    let outcomes = outcomes(batch, answers.collect());
    Published { outcomes, end }
}

fn poll_once(future: Pin<&mut MaybeDone<impl Future>>) {
    let _ = future.poll(&mut Context::from_waker(Waker::noop()));
}

async fn publish_one(
    channel: &Channel,
    message: &Envelope,
    service: &str,
) -> lapin::Result<Confirmation> {
    let options = BasicPublishOptions {
        mandatory: message.mandatory,
        immediate: false,
    };
    let (exchange, routing_key) = (short(&message.exchange), short(&message.routing_key));
    let properties = to_properties(message, service);
    channel
        .basic_publish(exchange, routing_key, options, &message.payload, properties)
        .await?
        .await
}

fn outcomes(batch: &[&Envelope], confirms: Vec<Option<Confirmation>>) -> Vec<Option<Outcome>> {
    let mut outcomes = Vec::from_iter(confirms.iter().map(|confirm| {
        Some(if confirm.as_ref()?.is_ack() {
            Outcome::Sent
        } else {
            let error = "the broker would not take it: a queue may be full, or down";
            Outcome::failed("nacked", error)
        })
    }));
    let mut has_all_returns = confirms.iter().all(Option::is_some);
    let returns = confirms.into_iter().flatten();
    let returns = Vec::from_iter(returns.filter_map(Confirmation::take_message));
    // A return comes before its own confirm, and each confirm takes the oldest return that waits.
    // So if no confirm has one, no confirmed message has been returned.
    if returns.is_empty() {
        return outcomes;
    }

    // Callers choose ids, so an id alone does not tell two messages apart.
    let mut alike = HashMap::<_, (Vec<usize>, usize)>::new();
    let returnable = batch.iter().enumerate();
    for (index, message) in returnable.filter(|(_, message)| message.mandatory) {
        let identity = (
            Some(short(&message.message_id)),
            short(&message.routing_key),
            &message.payload,
        );
        alike.entry(identity).or_default().0.push(index);
    }
    for returned in &returns {
        let identity = (
            returned.properties.message_id().clone(),
            returned.routing_key.clone(),
            &returned.data,
        );
        match alike.get_mut(&identity) {
            Some((_, count)) => *count += 1,
            None => has_all_returns = false,
        }
    }
    for (indexes, returned) in alike.into_values() {
        for &index in &indexes {
            if returned == indexes.len() {
                outcomes[index] = Some(unroutable(batch[index]));
            } else if returned > 0 || !has_all_returns {
                outcomes[index] = None;
            }
        }
    }
    outcomes
}

fn unroutable(message: &Envelope) -> Outcome {
    let error = format!(
        "no queue is bound to the exchange {:?} for {:?}: bind one, or send with mandatory off",
        message.exchange, message.routing_key
    );
    Outcome::failed("unroutable", error)
}
