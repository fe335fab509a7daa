//! The only code that speaks AMQP.

mod address;
mod batch;
mod consumer;
mod convert;
mod filter;
mod frames;
mod inspect;
mod publisher;
mod sign_of_life;
mod subscription;
mod topology;

use std::{cell::Cell, time::Duration};

pub use address::Addresses;
use address::Node;
use anyhow::{Context, Result};
pub use batch::Outcome;
pub use consumer::Consumer;
pub use convert::{as_delivered, escape};
use lapin::{ConnectionProperties, ErrorKind, protocol::AMQPError};
pub use publisher::Publisher;
pub use sign_of_life::SignOfLife;
pub use subscription::{Delivery, Subscription};
use tokio::time::timeout;
pub use topology::{COMMANDS, DEAD, DLX, EVENTS, Topology};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// A blocked connection answers nothing, so every request needs a limit of its own.
const REQUEST_DEADLINE: Duration = Duration::from_secs(15);

pub struct Broker {
    addresses: Addresses,
    /// The node that last worked.
    preferred: Cell<usize>,
    pub topology: Topology,
}

impl Broker {
    pub fn new(addresses: Addresses, topology: Topology) -> Self {
        Self {
            addresses,
            preferred: Cell::new(0),
            topology,
        }
    }

    pub fn virtual_host(&self) -> &str {
        self.addresses.virtual_host()
    }

    /// Tries each node once.
    async fn connect<T>(
        &self,
        role: &str,
        open: impl AsyncFn(&Node, ConnectionProperties) -> Result<T>,
    ) -> Result<T> {
        let nodes = self.addresses.nodes();
        let mut errors = Vec::new();
        for index in (0..nodes.len())
            .cycle()
            .skip(self.preferred.get())
            .take(nodes.len())
        {
            let name = format!("outbox-relay {} {role}", self.topology.service);
            let opening = open(
                &nodes[index],
                ConnectionProperties::default().with_connection_name(name.into()),
            );
            match timeout(CONNECT_DEADLINE, opening)
                .await
                .context("no answer")
                .flatten()
            {
                Ok(connection) => {
                    self.preferred.set(index);
                    return Ok(connection);
                }
                Err(error) if error.to_string().contains("corrupt message") => {
                    errors.push(format!(
                        "{}: it does not speak TLS: use the broker's TLS port, usually 5671",
                        nodes[index]
                    ));
                }
                Err(error) => errors.push(format!("{}: {error}", nodes[index])),
            }
        }
        errors.sort();
        anyhow::bail!("cannot connect to AMQP_URL: {}", errors.join("; "))
    }
}

/// lapin's errors repeat their cause, so only the outer text is kept.
async fn request<T>(call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
    let answer = timeout(REQUEST_DEADLINE, call)
        .await
        .context("the broker did not answer in time")?;
    answer.map_err(|error| match refusal(&error) {
        Some(refusal) => Refusal::from(refusal).into(),
        None => anyhow::anyhow!("the link to the broker failed: {error}"),
    })
}

/// What the broker said, if it closed a channel or the connection over something that we sent.
fn refusal(error: &lapin::Error) -> Option<&AMQPError> {
    const CONNECTION_FORCED: u16 = 320;
    match error.kind() {
        ErrorKind::ProtocolError(error) if error.get_id() != CONNECTION_FORCED => Some(error),
        _ => None,
    }
}

const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
const RESOURCE_LOCKED: u16 = 405;
const PRECONDITION_FAILED: u16 = 406;
/// Lower codes close only a channel.
const FIRST_CONNECTION_ERROR: u16 = 500;
const RESOURCE_ERROR: u16 = 506;
const NOT_ALLOWED: u16 = 530;

#[derive(Debug)]
pub struct Refusal {
    code: u16,
    text: String,
}

impl Refusal {
    /// Topic permissions refuse a routing key, and not the exchange.
    fn is_about_a_topic(&self) -> bool {
        self.code == ACCESS_REFUSED && self.text.contains("access to topic")
    }
}

impl From<&AMQPError> for Refusal {
    fn from(error: &AMQPError) -> Self {
        Self {
            code: error.get_id(),
            text: error.get_message().to_string(),
        }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Refusal {}

pub fn is_access_refused(error: &anyhow::Error) -> bool {
    code_of(error) == Some(ACCESS_REFUSED)
}

fn code_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref().map(|refusal: &Refusal| refusal.code)
}
