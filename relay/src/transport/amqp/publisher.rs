//! Publishes batches, and says for each message whether a queue has it.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use lapin::{Channel, Connection, ErrorKind, options::ConfirmSelectOptions};
use tokio::{
    select,
    sync::{Mutex, Semaphore},
    time::{Instant, sleep},
};

use super::{
    ACCESS_REFUSED, Broker, FIRST_CONNECTION_ERROR, NOT_ALLOWED, NOT_FOUND, RESOURCE_ERROR,
    Refusal,
    batch::{self, End, Outcome, Published},
    refusal,
    topology::EXCHANGES,
};
use crate::transport::envelope::Envelope;

/// How long to wait for confirms: at least the first of these, and at most the second.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(30));
/// Patience is at least this many times the slowest recent answer, so a slow broker is not taken
/// for a silent one.
const SLOWEST_ANSWERS: u32 = 4;
const RECENT: Duration = Duration::from_secs(60);
const SLOWEST_LINK_BYTES_PER_SECOND: f64 = 1e6;
const BLOCKED_POLL: Duration = Duration::from_millis(500);
const MOST_CHANNELS: usize = 32;
/// After the broker has refused a channel, fewer are used for this long.
const FEWER_CHANNELS_FOR: Duration = Duration::from_secs(3600);

pub struct Publisher {
    broker: Rc<Broker>,
    shared: Mutex<Option<Rc<Link>>>,
    /// Where a message goes alone to show whether it is at fault. Some close the whole connection.
    quarantine: Mutex<Option<Rc<Link>>>,
    /// The slowest recent answer, and when it came.
    slowest: Cell<Option<(Duration, Instant)>>,
    /// How many channels the broker seems to allow us, and since when.
    channel_limit: Cell<Option<(usize, Instant)>>,
}

struct Link {
    connection: Connection,
    idle: RefCell<Vec<Channel>>,
    /// One permit for each channel that may be in use.
    channels: Semaphore,
    most_channels: usize,
}

impl Publisher {
    pub fn new(broker: Rc<Broker>) -> Self {
        Self {
            broker,
            shared: Mutex::default(),
            quarantine: Mutex::default(),
            slowest: Cell::default(),
            channel_limit: Cell::default(),
        }
    }

    /// Another, with connections of its own.
    pub fn separate(&self) -> Self {
        Self::new(self.broker.clone())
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
        self.send_after(0, batch).await
    }

    /// The same for messages that have gone unconfirmed so many `times`. It waits longer for those.
    pub async fn send_after(&self, times: u32, batch: &[&Envelope]) -> Result<Vec<Outcome>> {
        let link = self.link(&mut *self.shared.lock().await).await?;
        let published = self.publish(&link, batch, times).await;
        // A queue that does not confirm blocks its channel. With enough messages behind it, the
        // broker stops reading the whole connection.
        let is_spoiled = published.as_ref().map_or(true, |(_, stop)| {
            matches!(stop, Some(Stop::Silent)) && batch.len() > 1
        });
        if is_spoiled {
            let mut shared = self.shared.lock().await;
            shared.take_if(|current| Rc::ptr_eq(current, &link));
        }
        let (outcomes, stop) = published?;
        let for_the_rest = match stop {
            Some(Stop::Silent) => Some(Outcome::Unconfirmed),
            Some(Stop::Refused(refusal)) if is_about_the_exchange(&refusal) => {
                Some(Outcome::failed("refused", refusal))
            }
            // An error of the whole connection may be about another channel's message.
            Some(Stop::Refused(refusal))
                if batch.len() == 1 && refusal.code < FIRST_CONNECTION_ERROR =>
            {
                Some(culprit(refusal))
            }
            Some(Stop::Refused(_)) | None => None,
        };
        self.complete(batch, outcomes, for_the_rest).await
    }

    /// Gives each message that has no outcome the one `for_the_rest`, or else sends it alone.
    async fn complete(
        &self,
        batch: &[&Envelope],
        known: Vec<Option<Outcome>>,
        mut for_the_rest: Option<Outcome>,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::with_capacity(batch.len());
        for (message, known) in batch.iter().zip(known) {
            let outcome = match known.or_else(|| for_the_rest.clone()) {
                Some(outcome) => outcome,
                None => self.send_in_quarantine(message).await?,
            };
            if let Outcome::Unconfirmed = outcome {
                for_the_rest = Some(Outcome::Unconfirmed);
            }
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }

    async fn send_in_quarantine(&self, message: &Envelope) -> Result<Outcome> {
        let mut quarantine = self.quarantine.lock().await;
        let link = self.link(&mut quarantine).await?;
        let published = self.publish(&link, &[message], 0).await;
        let (mut outcomes, stop) = published.inspect_err(|_| *quarantine = None)?;
        match (outcomes.pop().flatten(), stop) {
            (Some(outcome), _) => Ok(outcome),
            (None, Some(Stop::Silent)) => Ok(Outcome::Unconfirmed),
            (None, Some(Stop::Refused(refusal))) => Ok(culprit(refusal)),
            (None, None) => bail!("the broker returned a message that was not sent"),
        }
    }

    /// One try on one channel. It also says why the broker's answers stopped, if they did.
    async fn publish(
        &self,
        link: &Link,
        batch: &[&Envelope],
        times_unconfirmed: u32,
    ) -> Result<(Vec<Option<Outcome>>, Option<Stop>)> {
        let _permit = link.channels.acquire().await?;
        let began = Instant::now();
        let patience = self.patience(batch, times_unconfirmed);
        let mut give_up = std::pin::pin!(link.silent_for(patience));
        let channel = select! {
            biased;
            channel = link.confirming_channel() => channel,
            () = &mut give_up => return Ok((vec![None; batch.len()], Some(Stop::Silent))),
        };
        let channel = channel.map_err(|error| self.outage(link, &error))?;
        let service = &self.broker.topology.service;
        let Published { outcomes, end } = batch::publish(&channel, batch, service, give_up).await;
        let stop = match end {
            End::Answered => {
                link.idle.borrow_mut().push(channel);
                self.note_answer(began.elapsed());
                None
            }
            End::Silent => Some(Stop::Silent),
            End::Closed(error) => Some(Stop::Refused(self.blame(link, batch, &error)?)),
        };
        Ok((outcomes, stop))
    }

    /// The refusal behind an error, if a message can be its cause.
    fn blame(&self, link: &Link, batch: &[&Envelope], error: &lapin::Error) -> Result<Refusal> {
        if let ErrorKind::SerialisationError(_) = error.kind() {
            return Ok(Refusal {
                code: FIRST_CONNECTION_ERROR,
                text: "its properties cannot be encoded".into(),
            });
        }
        let is_ours = |message: &&Envelope| {
            self.broker.topology.declares
                && EXCHANGES.iter().any(|(name, _)| *name == message.exchange)
        };
        match refusal(error).map(Refusal::from) {
            // The next connection declares it again.
            Some(refusal) if refusal.code == NOT_FOUND && batch.first().is_some_and(is_ours) => {
                Err(anyhow!(refusal.text))
            }
            Some(refusal) if ![NOT_ALLOWED, RESOURCE_ERROR].contains(&refusal.code) => Ok(refusal),
            _ => Err(self.outage(link, error)),
        }
    }

    /// The broker closes the connection at its limit of channels, so the next one uses fewer.
    fn outage(&self, link: &Link, error: &lapin::Error) -> anyhow::Error {
        if matches!(error.kind(), ErrorKind::ChannelsLimitReached)
            || refusal(error).is_some_and(|refusal| refusal.get_id() == NOT_ALLOWED)
        {
            let fewer = (link.most_channels / 2).max(1);
            self.channel_limit.set(Some((fewer, Instant::now())));
        }
        anyhow!("the link to the broker failed: {error}")
    }

    fn patience(&self, batch: &[&Envelope], times_unconfirmed: u32) -> Duration {
        let bytes: usize = batch.iter().map(|message| message.payload.len()).sum();
        let transfer = Duration::from_secs_f64(bytes as f64 / SLOWEST_LINK_BYTES_PER_SECOND);
        let least = PATIENCE
            .0
            .saturating_mul(2_u32.saturating_pow(times_unconfirmed));
        let patience = least.max(self.slowest_answer() * SLOWEST_ANSWERS);
        patience.min(PATIENCE.1) + transfer
    }

    fn slowest_answer(&self) -> Duration {
        let recent = self.slowest.get().filter(|(_, at)| at.elapsed() < RECENT);
        recent.map_or(Duration::ZERO, |(time, _)| time)
    }

    fn note_answer(&self, time: Duration) {
        if time > self.slowest_answer() {
            self.slowest.set(Some((time, Instant::now())));
        }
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
        let limit = self.channel_limit.get();
        let limit = limit.filter(|(_, since)| since.elapsed() < FEWER_CHANNELS_FOR);
        let most_channels = limit.map_or(MOST_CHANNELS, |(most, _)| most);
        let link = Link {
            connection,
            idle: RefCell::default(),
            channels: Semaphore::new(most_channels),
            most_channels,
        };
        Ok(slot.insert(Rc::new(link)).clone())
    }
}

/// Why some of a batch has no answer.
enum Stop {
    Silent,
    Refused(Refusal),
}

/// Such a refusal holds for every message of a batch.
fn is_about_the_exchange(refusal: &Refusal) -> bool {
    refusal.code == NOT_FOUND || refusal.code == ACCESS_REFUSED && !refusal.is_about_a_topic()
}

fn culprit(refusal: Refusal) -> Outcome {
    Outcome::Failed {
        reason: "refused",
        error: refusal.text,
        is_culprit: true,
    }
}

impl Link {
    async fn confirming_channel(&self) -> lapin::Result<Channel> {
        let idle = self.idle.borrow_mut().pop();
        if let Some(channel) = idle.filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = self.connection.create_channel().await?;
        channel
            .confirm_select(ConfirmSelectOptions::default())
            .await?;
        Ok(channel)
    }

    /// Returns after `time` in which the broker was not blocked. A blocked broker will answer when
    /// it can, and sending again would only make duplicates.
    async fn silent_for(&self, time: Duration) {
        let mut waited = Duration::ZERO;
        while waited < time {
            crate::health::beat();
            sleep(BLOCKED_POLL).await;
            let is_blocked = self.connection.status().blocked();
            waited = if is_blocked {
                Duration::ZERO
            } else {
                waited + BLOCKED_POLL
            };
        }
    }
}
