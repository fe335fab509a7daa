//! Tests for your messages, handlers and sagas, with no broker, no relay and no sleeps.
//!
//! One database plays every service. A [`Kit`] works inside diesel's `test_transaction`.

mod faults;

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::{PgConnection, connection::SimpleConnection, r2d2::ConnectionManager};
pub use faults::Broken;
use serde_json::Value;

use crate::{
    Command, Context, Error, Message, Pool, Worker,
    inbox::{self, Names},
    row,
    saga::operate,
    schema, sql,
    worker::{Handlers, run},
};

/// A worker with no database of its own, to give handlers and sagas to.
pub fn worker() -> Worker {
    Worker::new(Pool::builder().min_idle(Some(0)).build_unchecked(ConnectionManager::new("")))
}

row! {
    /// A message that has been enqueued.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Sent {
        /// Its id.
        pub id: String,
        /// Its name.
        pub name: String,
        /// Its exchange.
        pub exchange: String,
        /// Its routing key.
        pub routing_key: String,
        /// Its ordering key.
        pub ordering_key: Option<String>,
        /// Its headers.
        pub headers: Option<Value>,
        /// Its body.
        pub payload: Vec<u8>,
        call: Option<String>,
    }
}

/// Stands in for the relay, the broker and the clock.
pub struct Kit<'a> {
    conn: &'a mut PgConnection,
    handlers: Handlers,
    names: Names,
    sent: Vec<Sent>,
    outside: Option<Box<Outside<'a>>>,
}

type Outside<'a> = dyn FnMut(&mut PgConnection) -> Result<(), Error> + 'a;

/// Decides a claimed message's fate. Returns whether its handler should run.
type Meddler<'m> = dyn FnMut(&mut PgConnection, &Context) -> Result<bool, Error> + 'm;

impl<'a> Kit<'a> {
    /// Makes the `outbox` schema if it is missing. Call this first in the test's transaction:
    /// tests that share a database take turns from here on.
    pub fn new(conn: &'a mut PgConnection, worker: Worker) -> Result<Self, Error> {
        let service = (schema::version(conn)? == 0).then_some("test");
        schema::all_at_once(conn, service)?;
        schema::check(conn, service)?;
        let handlers = if worker.is_empty() { Handlers::new() } else { worker.register(conn)? };
        Ok(Self { conn, names: handlers.values().collect(), handlers, sent: Vec::new(), outside: None })
    }

    /// The test's connection.
    pub fn conn(&mut self) -> &mut PgConnection {
        self.conn
    }

    /// Calls `act` whenever the handlers have gone quiet. It plays the outside world, such as a
    /// provider that calls a webhook.
    pub fn when_quiet(&mut self, act: impl FnMut(&mut PgConnection) -> Result<(), Error> + 'a) {
        self.outside = Some(Box::new(act));
    }

    /// Everything that would have been published so far, in order. Commands to the service itself
    /// go straight to its inbox, and are not among these.
    pub fn all_sent(&mut self) -> Result<&[Sent], Error> {
        self.publish()?;
        Ok(&self.sent)
    }

    /// The messages of one type that would have been published so far.
    pub fn sent<M: Message>(&mut self) -> Result<Vec<M>, Error> {
        let of_type = self.all_sent()?.iter().filter(|sent| sent.name == M::NAME);
        of_type.map(|sent| M::decode(&sent.payload).map_err(Error::decode(M::NAME))).collect()
    }

    /// Delivers messages to the handlers, and runs them, until nothing more can happen now.
    pub fn run(&mut self) -> Result<(), Error> {
        self.run_with(&mut |_, _| Ok(true))
    }

    /// Answers the last command of this type that a saga sent, and runs.
    pub fn reply<C: Command>(&mut self, reply: &C::Reply) -> Result<(), Error> {
        self.answer(C::NAME, "ok", &crate::reply::encode(reply)?)
    }

    /// Refuses the last command of this type that a saga sent, and runs.
    pub fn refuse<C: Command>(&mut self, reason: &str) -> Result<(), Error> {
        self.answer(C::NAME, "refused", reason.as_bytes())
    }

    /// Lets time pass. Retries, delays, sleeps and timeouts happen in their order.
    pub fn advance(&mut self, time: Duration) -> Result<(), Error> {
        let mut left = sql::seconds(time);
        self.run()?;
        while let Some(wait) = self.next_timer()?.filter(|wait| *wait <= left) {
            left -= wait;
            self.shift(wait)?;
            self.run()?;
        }
        self.shift(left)
    }

    /// The errors of handlers that have failed and not yet succeeded, and of all dead letters.
    pub fn errors(&mut self) -> Result<Vec<String>, Error> {
        sql::all(
            self.conn,
            "SELECT name || ': ' || error FROM outbox.inbox WHERE error IS NOT NULL AND NOT dead
             UNION ALL SELECT name || ': ' || error FROM outbox.dead_letter",
            &[],
        )
    }

    fn answer(&mut self, name: &str, outcome: &str, body: &[u8]) -> Result<(), Error> {
        self.run()?;
        let call = self.sent.iter().rev().filter(|sent| sent.name == name).find_map(|sent| sent.call.as_ref());
        let call =
            call.ok_or_else(|| Error::Invalid(format!("no saga has sent {name}, so there is nothing to answer")))?;
        sql::run(self.conn, "SELECT outbox.post_reply(outbox.parse_call($1), $2, $3)", &[call, &outcome, &body])?;
        self.run()
    }

    fn run_with(&mut self, meddle: &mut Meddler) -> Result<(), Error> {
        let mut outside_has_acted = false;
        for _ in 0..100_000 {
            // The test's transaction outlives those that these settings were meant for.
            self.conn
                .batch_execute("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL outbox.acting = ''")?;
            self.publish()?;
            if let Some(job) = inbox::claim(self.conn, &self.names, 1, false, None)?.pop() {
                outside_has_acted = false;
                if let Some(handler) = self.handlers.get(&job.name)
                    && meddle(self.conn, &job)?
                {
                    run::run(self.conn, handler, &job)?;
                }
            } else if self.fire_deadline()? {
                outside_has_acted = false;
            } else if let Some(act) = self.outside.as_mut().filter(|_| !std::mem::replace(&mut outside_has_acted, true))
            {
                act(self.conn)?;
            } else {
                return Ok(());
            }
        }
        Err(Error::Invalid("the handlers never go quiet: look for messages that keep causing each other".into()))
    }

    /// Takes what is due from the outbox, and puts what has a handler in the inbox.
    fn publish(&mut self) -> Result<(), Error> {
        let sent: Vec<Sent> = sql::all(
            self.conn,
            "SELECT message_id, coalesce(nullif(name, ''), nullif(routing_key, ''), exchange), exchange, routing_key, ordering_key, headers, payload,
                 CASE WHEN properties ? 'saga_command' THEN properties ->> 'correlation_id' END
             FROM outbox.message WHERE due <= clock_timestamp() ORDER BY greatest(due, created_at), position",
            &[],
        )?;
        for message in &sent {
            // `receive` would take a command of a saga in this same database for its reply.
            sql::run(
                self.conn,
                "WITH m AS (
                     DELETE FROM outbox.message WHERE position = (
                         SELECT position FROM outbox.message WHERE message_id = $1 AND due <= clock_timestamp()
                         ORDER BY greatest(due, created_at), position LIMIT 1)
                     RETURNING *, (SELECT name FROM outbox.service) AS sender),
                 command AS (
                     INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
                     SELECT clock_timestamp(), outbox.parse_call($3), sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload
                     FROM m WHERE $2 AND $3 IS NOT NULL)
                 SELECT outbox.receive(sender, message_id, $4, exchange, routing_key, ordering_key,
                     content_type, headers, properties, payload)
                 FROM m WHERE $2 AND $3 IS NULL",
                &[&message.id, &self.names.all.contains(&message.name), &message.call, &message.name],
            )?;
        }
        self.sent.extend(sent);
        Ok(())
    }

    fn fire_deadline(&mut self) -> Result<bool, Error> {
        let due: Option<(String, String, DateTime<Utc>)> = sql::optional(
            self.conn,
            "SELECT saga_id::text, step, deadline FROM outbox.saga_call c
             WHERE deadline <= clock_timestamp() AND NOT outbox.is_held(c) ORDER BY deadline LIMIT 1",
            &[],
        )?;
        due.map(|(saga, step, deadline)| operate::fire(self.conn, &saga, &step, deadline))
            .transpose()
            .map(|fired| fired.is_some())
    }

    /// Seconds until something falls due.
    fn next_timer(&mut self) -> Result<Option<f64>, Error> {
        sql::one(
            self.conn,
            "SELECT CASE WHEN min(at) IS NOT NULL THEN greatest(extract(epoch FROM min(at) - clock_timestamp())::float8, 0) END
             FROM (SELECT deadline FROM outbox.saga_call c WHERE NOT outbox.is_held(c)
                   UNION ALL SELECT run_at FROM outbox.inbox WHERE name = ANY ($1)
                   UNION ALL SELECT due FROM outbox.message) timers (at) WHERE isfinite(at)",
            &[&self.names.all],
        )
    }

    /// The clock cannot be moved, so all that is timed moves the other way.
    fn shift(&mut self, seconds: f64) -> Result<(), Error> {
        sql::run(
            self.conn,
            "WITH shift AS (SELECT make_interval(secs => $1) AS by),
             calls AS (UPDATE outbox.saga_call SET deadline = deadline - by, expires_at = expires_at - by FROM shift),
             messages AS (UPDATE outbox.message SET due = due - by FROM shift)
             UPDATE outbox.inbox SET run_at = run_at - by, wait_until = wait_until - by, headers = headers || jsonb_strip_nulls(
                 jsonb_build_object('outbox-expires', outbox.rfc3339((headers ->> 'outbox-expires')::timestamptz - by)))
             FROM shift",
            &[&seconds],
        )
        .map(drop)
    }
}
