//! The checks that need RabbitMQ's management API.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::{Findings, Level, database::Known};
use crate::{http, transport::amqp::Broker};

pub fn check(url: &str, broker: &Broker, known: Option<&Known>, findings: &mut Findings) {
    if let Err(error) = ask(url, broker, known, findings) {
        let remedy = "check OUTBOX_MANAGEMENT_URL, and that its user has the tag monitoring";
        findings.add(
            Level::Warning,
            "policies",
            format!("not checked: {error}"),
            remedy,
        );
    }
}

fn ask(url: &str, broker: &Broker, known: Option<&Known>, findings: &mut Findings) -> Result<()> {
    let get = |path: &[&str]| -> Result<(u16, Value)> {
        let not_a_url = || anyhow!("OUTBOX_MANAGEMENT_URL is not a URL");
        let mut url = url::Url::parse(url).map_err(|_| not_a_url())?;
        url.path_segments_mut()
            .map_err(|()| not_a_url())?
            .pop_if_empty()
            .push("api")
            .extend(path);
        let (status, body) = http::get(url.as_str())?;
        ensure!(
            status != 401 && status != 403,
            "the management API refused the login"
        );
        Ok((status, serde_json::from_str(&body).unwrap_or_default()))
    };
    let (_, overview) = get(&["overview"])?;
    let version = overview["rabbitmq_version"]
        .as_str()
        .ok_or_else(|| anyhow!("that is not RabbitMQ's management API"))?;
    if Vec::from_iter(
        version
            .split('.')
            .map_while(|part| part.parse::<u32>().ok()),
    ) < vec![3, 10]
    {
        findings.add(
            Level::Problem,
            "version",
            format!("RabbitMQ {version} is older than 3.10"),
            "upgrade RabbitMQ",
        );
    } else {
        findings.ok("version", format!("RabbitMQ is {version}"));
    }
    if get(&["health", "checks", "alarms"])?.0 == 503 {
        findings.add(
            Level::Problem,
            "alarms",
            "a memory or disk alarm blocks publishers",
            "free the broker's memory or its disk",
        );
    }
    let Some(known) = known else { return Ok(()) };
    let (vhost, name) = (broker.virtual_host(), broker.topology.queue.as_str());
    let (200, queue) = get(&["queues", vhost, name])? else {
        return Ok(());
    };

    let mut definitions = Vec::new();
    for (kind, field) in [
        ("policies", "policy"),
        ("operator-policies", "operator_policy"),
    ] {
        // With its metrics off, the broker does not say which policy applies, so work that out.
        let (_, all) = get(&[kind, vhost])?;
        let applies = |policy: &&Value| match queue[field].as_str() {
            Some(applied) => policy["name"] == applied,
            None => {
                [
                    "all",
                    "queues",
                    &format!("{}_queues", queue["type"].as_str().unwrap_or_default()),
                ]
                .iter()
                .any(|kind| policy["apply-to"] == *kind)
                    && policy["pattern"]
                        .as_str()
                        .and_then(|pattern| regex_lite::Regex::new(pattern).ok())
                        .is_some_and(|pattern| pattern.is_match(name))
            }
        };
        let winner = all
            .as_array()
            .into_iter()
            .flatten()
            .filter(applies)
            .max_by_key(|policy| policy["priority"].as_i64());
        definitions.extend(winner.map(|policy| policy["definition"].clone()));
    }
    judge_queue(name, &queue, &definitions, findings);

    let (_, bindings) = get(&["queues", vhost, name, "bindings"])?;
    let own = broker
        .topology
        .bindings()
        .into_iter()
        .filter(|(.., queue)| *queue == name)
        .map(|(exchange, pattern, _)| (exchange.to_owned(), pattern));
    let wanted = Vec::from_iter(own.chain(known.subscriptions.iter().cloned()));
    // A queue that existed before may have bindings of its owner's.
    let existing = bindings.as_array().into_iter().flatten();
    for binding in existing.filter(|_| broker.topology.own_queue) {
        let [exchange, pattern] =
            ["source", "routing_key"].map(|field| binding[field].as_str().unwrap_or_default());
        if !exchange.is_empty() && !wanted.contains(&(exchange.into(), pattern.into())) {
            findings.add(
                Level::Warning,
                "bindings",
                format!("{name} is bound to {exchange} for {pattern:?}, with no subscription"),
                "remove that binding, unless you made it on purpose",
            );
        }
    }
    for (exchange, pattern) in wanted {
        if !bindings
            .as_array()
            .into_iter()
            .flatten()
            .any(|binding| binding["source"] == *exchange && binding["routing_key"] == *pattern)
        {
            let remedy = "create the exchange if it is missing, and let the relay bind; \
                 or apply `outbox-relay topology print`";
            findings.add(
                Level::Problem,
                "bindings",
                format!("{name} is not bound to {exchange} for {pattern:?}"),
                remedy,
            );
        }
    }
    findings.otherwise("bindings", "every subscription is bound");
    Ok(())
}

fn judge_queue(name: &str, queue: &Value, policies: &[Value], findings: &mut Findings) {
    let values = |key: &str| {
        let all = policies
            .iter()
            .map(|policy| &policy[key])
            .chain([&queue["arguments"][format!("x-{key}")]]);
        Vec::from_iter(all.filter(|value| !value.is_null()).cloned())
    };
    let has = |key| !values(key).is_empty();
    let is_quorum = queue["type"] == "quorum";
    let low_limit = values("delivery-limit")
        .iter()
        .filter_map(Value::as_i64)
        .any(|limit| (0..100_000).contains(&limit));
    let drops_oldest = (has("max-length") || has("max-length-bytes"))
        && !values("overflow")
            .iter()
            .any(|overflow| overflow == "reject-publish");
    for (found, level, harm, remedy) in [
        (
            has("message-ttl"),
            Level::Problem,
            "drops messages after a message-ttl",
            "remove that setting",
        ),
        (
            has("expires"),
            Level::Problem,
            "is deleted, with its messages, when the relay is down for long",
            "remove the setting expires",
        ),
        (
            drops_oldest,
            Level::Problem,
            "drops its oldest messages when it is full",
            "set overflow to reject-publish",
        ),
        (
            is_quorum && (low_limit || !has("delivery-limit")),
            Level::Problem,
            "may drop or reorder a message that is delivered again",
            "set delivery-limit to 1000000000",
        ),
        (
            queue["durable"] == false,
            Level::Problem,
            "does not outlast a restart of the broker",
            "declare it as durable",
        ),
        (
            !has("single-active-consumer"),
            Level::Warning,
            "may deliver out of order when relays change",
            "declare it with x-single-active-consumer",
        ),
    ] {
        if found {
            findings.add(
                level,
                "policies",
                format!("{name} {harm}"),
                format!("in the queue's policy or arguments, {remedy}"),
            );
        }
    }
    findings.otherwise("policies", "none defeats a promise");
}
