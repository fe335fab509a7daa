//! The checks of RabbitMQ that AMQP itself allows.

use std::rc::Rc;

use anyhow::Result;

use super::{Args, Findings, Level, database::Known, policies};
use crate::{
    connections::Connections,
    transport::amqp::{Broker, COMMANDS, DEAD, DLX, EVENTS, Publisher, Topology},
};

const SET_UP: &str = "start the relay, which declares what is missing; \
     or have `outbox-relay topology print` applied by an administrator";

pub async fn check(
    connections: &Connections,
    args: &Args,
    known: Option<Known>,
    findings: &mut Findings,
) {
    let service = known
        .as_ref()
        .map(|known| known.service.as_str())
        .or(connections.service());
    let (broker, publisher) = match connect(connections, args, service.unwrap_or("doctor")).await {
        Ok(connected) => connected,
        Err(error) => {
            return findings.add(
                Level::Problem,
                "broker",
                format!("{error:#}"),
                "check AMQP_URL, and that the user may use that virtual host",
            );
        }
    };
    findings.ok("broker", "connected");
    if !args.layout.publish_only && service.is_some() {
        check_topology(&broker.topology, &publisher, findings).await;
    }
    if publisher.is_blocked() {
        findings.add(
            Level::Problem,
            "alarms",
            "the broker blocks publishers",
            "free its memory or its disk",
        );
    }
    match args.management_url.as_deref() {
        Some(url) => policies::check(url, &broker, known.as_ref(), findings),
        None => {
            let remedy = "set OUTBOX_MANAGEMENT_URL, as in http://user:password@host:15672";
            findings.add(
                Level::Warning,
                "policies",
                "not checked, nor the broker's version, alarms and bindings",
                remedy,
            );
        }
    }
}

async fn connect(
    connections: &Connections,
    args: &Args,
    service: &str,
) -> Result<(Rc<Broker>, Publisher)> {
    let mut topology = Topology::new(service, &args.layout)?;
    topology.declares = false;
    let broker = Rc::new(Broker::new(connections.broker()?, topology));
    let publisher = Publisher::new(broker.clone());
    publisher.connect().await?;
    Ok((broker, publisher))
}

async fn check_topology(topology: &Topology, publisher: &Publisher, findings: &mut Findings) {
    let mut note = |what: String, tried: Result<()>| {
        if let Err(error) = tried {
            findings.add(
                Level::Problem,
                "topology",
                format!("cannot {what}: {error}"),
                SET_UP,
            );
        }
    };
    for exchange in [EVENTS, COMMANDS, DLX, ""] {
        if !publisher.is_blocked() {
            note(
                format!("publish to the exchange {exchange:?}"),
                publisher.try_exchange(exchange).await,
            );
        }
    }
    // RabbitMQ may want a permission even to look, and the relay needs none on this queue.
    let dead = publisher.look_at_queue(DEAD).await.map(drop);
    note(
        format!("find the queue {DEAD}"),
        dead.or_else(|error| {
            if error.to_string().contains("NOT_FOUND") {
                Err(error)
            } else {
                Ok(())
            }
        }),
    );
    let look = publisher.look_at_queue(&topology.queue).await;
    let consumable = match &look {
        Ok(queue) if queue.consumers > 0 => Ok(()),
        _ => publisher.try_consuming(&topology.queue).await,
    };
    let may_only_consume = consumable.is_ok() && look.is_err();
    note(format!("consume the queue {}", topology.queue), consumable);
    if may_only_consume {
        findings.add(
            Level::Warning,
            "topology",
            "this user may not look at its queue, so a second database under this name is noticed \
             only after 45 s",
            "upgrade RabbitMQ from 4.2.6 or 4.3.0, which want the right to configure for a look",
        );
    }
    findings.otherwise(
        "topology",
        "the exchanges and queues are there, and this user may use them",
    );
}
