//! Waits for the lease, and runs every duty while it holds it.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use anyhow::{Result, ensure};
use chrono::DateTime;
use outbox_core::{Error, ErrorClass};
use tokio::{
    select,
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    alert::Alerter,
    connections::Connections,
    database::{Abandoned, Address, Database, class_of, schema, sql},
    duties::{
        alerts, announce, capacity, consume, lines, notices, ownership, publish, repairs,
        retention, schedules, timers, troubles,
    },
    escalate,
    failures::Failures,
    lease::{self, Lease},
    observe,
    retry::Retry,
    settings, sign_of_life,
    term::{Ownership, Shared, Term},
    transport::{
        Transport,
        amqp::{self, Broker, Publisher, Topology},
        postgres::Router,
    },
};

/// How long a clean stop waits for the broker's last confirms.
const STOP_DEADLINE: Duration = Duration::from_secs(5);

/// Everything that one relay is told.
pub struct Config {
    pub address: Address,
    /// `None` under `--no-broker`.
    pub addresses: Option<amqp::Addresses>,
    pub service: Option<String>,
    pub settings: settings::Run,
    /// Whether to serve probes and metrics if `OUTBOX_HTTP` is not set.
    pub listen_by_default: bool,
}

impl Config {
    pub fn new(connections: &Connections, settings: settings::Run) -> Result<Self> {
        let layout = &settings.layout;
        ensure!(
            !layout.no_broker || !layout.publish_only && layout.queue().is_none(),
            "OUTBOX_PUBLISH_ONLY and OUTBOX_QUEUE need a broker: unset them, or OUTBOX_NO_BROKER"
        );
        Ok(Self {
            address: connections.database()?,
            addresses: (!layout.no_broker)
                .then(|| connections.broker())
                .transpose()?,
            service: connections.service().map(Into::into),
            settings,
            listen_by_default: false,
        })
    }
}

/// Runs `work` on this thread, with a runtime to itself.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let ended = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A thread may be stuck on a frozen connection, so the wait is short. But one that is logging in
    // would crash the process, if OpenSSL were unloaded under it.
    runtime.shutdown_timeout(Duration::from_millis(500));
    ended
}

/// Call it under [`block_on`].
pub async fn run(config: Config, shutdown: impl Future<Output = ()>) -> Result<()> {
    let Config {
        address,
        addresses,
        service,
        settings,
        listen_by_default,
    } = config;
    let webhook = settings.webhook()?;
    let mut shutdown = std::pin::pin!(shutdown);
    let observed = observe::serve(settings.http.as_deref(), listen_by_default, &address).await?;
    let alerter = Rc::new(Alerter {
        webhook,
        metrics: observed.metrics.clone(),
        service: RefCell::new(service.clone()),
    });
    let failures = &observed.failures;
    let mut lifelong = JoinSet::new();
    lifelong.spawn_local(escalate::run(
        failures.clone(),
        address.clone(),
        alerter.clone(),
        settings.alert_age,
    ));
    let service = select! {
        service = prepare(&address, service, settings.no_migrate, failures) => service?,
        () = &mut shutdown => return Ok(()),
    };
    alerter.service.replace(Some(service.clone()));
    let topology = Topology::new(&service, &settings.layout)?;
    let broker = addresses.map(|addresses| Rc::new(Broker::new(addresses, topology.clone())));
    let relay = Rc::new(Shared {
        settings,
        address,
        topology,
        broker,
        alerter,
        metrics: observed.metrics.clone(),
        health: observed.health.clone(),
        failures: failures.clone(),
        clock: Rc::default(),
        has_name: Cell::default(),
    });
    info!(service, version = env!("CARGO_PKG_VERSION"), "started");
    observed.service.get_or_init(|| service);
    if let Some(broker) = relay
        .broker
        .clone()
        .filter(|_| relay.settings.layout.consumes())
    {
        lifelong.spawn_local(sign_of_life::run(relay.clone(), broker));
    }
    relay
        .health
        .watch(lease::NAME, serve_terms(&relay, shutdown))
        .await?;
    info!("stopped");
    Ok(())
}

async fn serve_terms(
    relay: &Rc<Shared>,
    mut shutdown: impl Future<Output = ()> + Unpin,
) -> Result<()> {
    let mut lease = Lease::new(&relay.address, relay.clock.clone());
    loop {
        relay.metrics.active.set(0);
        let term = select! {
            term = begin_term(relay, &mut lease) => term?,
            () = &mut shutdown => break,
        };
        info!("this relay is active");
        relay.metrics.active.set(1);
        let mut duties = spawn_duties(&term);
        select! {
            () = lease.keep() => {
                warn!("lost the lease");
                // The next try may hang for long. It clears this as soon as the database answers.
                note_lease_failure(relay, "cannot renew the lease");
            }
            _ = duties.join_next() => {}
            () = &mut shutdown => {
                term.stopping.send_replace(true);
                let all_ended = async { while duties.join_next().await.is_some() {} };
                select! {
                    _ = timeout(STOP_DEADLINE, all_ended) => {}
                    () = lease.keep() => {}
                }
                break;
            }
        }
        duties.shutdown().await;
    }
    // If this fails, the lease runs out by itself.
    drop(timeout(Duration::from_secs(1), lease.release()).await);
    Ok(())
}

fn note_lease_failure(relay: &Shared, error: impl ToString) {
    relay.failures.note(lease::NAME, error);
    relay.failures.suspend_all_but(lease::NAME);
}

/// Waits for the database, migrates it, and returns the service's name.
async fn prepare(
    address: &Address,
    service: Option<String>,
    no_migrate: bool,
    failures: &Failures,
) -> Result<String> {
    let database = Database::with_deadline(address, Duration::from_secs(3600));
    let mut retry = Retry::new(lease::NAME);
    loop {
        let service = service.clone();
        let prepared = database.call_as_it_is(move |conn, _| {
            schema::restore_rows(conn, service.as_deref())?;
            match schema::check(conn, service.as_deref()) {
                Err(Error::Schema(_)) if !no_migrate => schema::migrate(conn, service.as_deref()),
                checked => checked,
            }
        });
        match prepared.await {
            Err(error) if !error.is::<Error>() || class_of(&error).is_some() => {
                failures.note(lease::NAME, format!("{error:#}"));
                sleep(retry.after(&error)).await
            }
            outcome => return outcome,
        }
    }
}

/// Fails only if the schema no longer serves this relay.
async fn begin_term(relay: &Rc<Shared>, lease: &mut Lease) -> Result<Rc<Term>> {
    let mut retry = Retry::new(lease::NAME);
    let mut said_standby = false;
    let mut probe = JoinSet::new();
    let mut next_look = Instant::now();
    loop {
        // Beside the wait for the lease, so that a silent broker does not slow a takeover.
        if probe.is_empty() && Instant::now() >= next_look {
            next_look = Instant::now() + Duration::from_secs(1);
            let service = &relay.topology.service;
            match lease.look().await {
                Ok(Some(holder)) => {
                    relay.has_name.update(|had| holder.has_name.unwrap_or(had));
                    if let Some(broker) = relay.broker.clone().filter(|_| holder.is_cut_off) {
                        let publisher = Publisher::new(broker);
                        probe.spawn_local(async move { publisher.connect().await.is_ok() });
                    }
                }
                Ok(None) => drop(lease.restore(service).await),
                // The try for the lease reports what is wrong with the database.
                Err(_) => {}
            }
        }
        let has_broker = probe
            .try_join_next()
            .is_some_and(|reached| reached.unwrap_or(false));
        match try_term(relay, lease, has_broker).await {
            Ok(Some(term)) => {
                term.succeeded(lease::NAME);
                return Ok(Rc::new(term));
            }
            Ok(None) => {
                relay.failures.stand_by(lease::NAME);
                if !std::mem::replace(&mut said_standby, true) {
                    info!("another relay holds the lease; standing by");
                }
                sleep(lease::TRY_EVERY).await;
            }
            Err(error) => {
                if error.is::<Error>() {
                    lease.check_served().await?;
                }
                note_lease_failure(relay, format!("{error:#}"));
                sleep(retry.after(&error)).await;
            }
        }
    }
}

async fn try_term(relay: &Rc<Shared>, lease: &mut Lease, has_broker: bool) -> Result<Option<Term>> {
    let Some(fence) = lease.acquire(has_broker).await? else {
        return Ok(None);
    };
    let database = Database::new(&relay.address);
    let settings::Run {
        max_attempts,
        retry_base,
        max_payload,
        alert_age,
        ..
    } = relay.settings;
    let (queue, has_broker) = (relay.topology.queue.clone(), relay.broker.is_some());
    // With no broker, there is no queue that a rival could have.
    let record = "WITH no_rival AS (
            UPDATE outbox.lease SET rival_since = NULL WHERE rival_since IS NOT NULL AND NOT $6)
        UPDATE outbox.service SET queue = $1, max_attempts = $2,
            retry_base = make_interval(secs => $3), max_payload = $4,
            alert_age = make_interval(secs => $5), has_broker = $6";
    database
        .call(move |conn| {
            sql::run(
                conn,
                record,
                &[
                    &queue,
                    &max_attempts,
                    &sql::seconds(retry_base),
                    &max_payload,
                    &sql::seconds(alert_age),
                    &has_broker,
                ],
            )
        })
        .await?;
    Ok(Some(Term {
        relay: relay.clone(),
        fence,
        transport: transport(relay, fence),
        database,
        // A relay that consumes no queue has none to share.
        ownership: watch::Sender::new(if relay.settings.layout.consumes() {
            Ownership::Waiting
        } else {
            Ownership::Ours
        }),
        intake: Cell::default(),
        inbox_is_full: watch::Sender::new(false),
        has_unlinked_rows: Notify::new(),
        queue_is_gone: Notify::new(),
        heard_until: watch::Sender::new(DateTime::UNIX_EPOCH),
        subscribed: watch::Sender::new(!relay.settings.layout.consumes()),
        stopping: watch::Sender::new(false),
    }))
}

fn transport(relay: &Shared, fence: i64) -> Transport {
    match &relay.broker {
        Some(broker) => Transport::Amqp(Box::new(Publisher::new(broker.clone()))),
        None => Transport::Postgres(Rc::new(Router::new(
            &relay.topology.service,
            fence,
            &relay.address,
            relay.failures.clone(),
            relay.metrics.clone(),
        ))),
    }
}

fn spawn_duties(term: &Rc<Term>) -> JoinSet<()> {
    let mut duties = JoinSet::new();
    duties.spawn_local(supervise(publish::NAME, term.clone(), publish::run));
    duties.spawn_local(supervise(timers::NAME, term.clone(), timers::run));
    duties.spawn_local(supervise(schedules::NAME, term.clone(), schedules::run));
    duties.spawn_local(supervise(notices::NAME, term.clone(), notices::run));
    duties.spawn_local(supervise(alerts::NAME, term.clone(), alerts::run));
    duties.spawn_local(supervise(troubles::NAME, term.clone(), troubles::run));
    duties.spawn_local(supervise(retention::NAME, term.clone(), retention::run));
    duties.spawn_local(supervise(repairs::NAME, term.clone(), repairs::run));
    duties.spawn_local(supervise(lines::NAME, term.clone(), lines::run));
    if term.relay.settings.layout.publish_only {
        return duties;
    }
    duties.spawn_local(supervise(announce::NAME, term.clone(), announce::run));
    if let Some(broker) = term.relay.broker.clone() {
        let consume = async move |term: &Term| consume::run(term, &broker).await;
        duties.spawn_local(supervise(ownership::NAME, term.clone(), ownership::run));
        duties.spawn_local(supervise(consume::NAME, term.clone(), consume));
        duties.spawn_local(supervise(capacity::NAME, term.clone(), capacity::run));
    }
    duties
}

/// Starts a duty afresh after each failure. Returning ends the term.
async fn supervise(name: &'static str, term: Rc<Term>, duty: impl AsyncFn(&Term) -> Result<()>) {
    let mut retry = Retry::new(name);
    while let Err(error) = term.relay.health.watch(name, duty(&term)).await {
        let pause = retry.after(&error);
        term.relay.failures.note(name, format!("{error:#}"));
        if error.is::<Abandoned>()
            || class_of(&error) == Some(ErrorClass::Fenced)
            || !term.rest(pause).await
        {
            return;
        }
    }
}
