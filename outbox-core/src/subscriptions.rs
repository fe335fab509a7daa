//! Subscribing handlers and listeners to events. See `sql/subscriptions.sql`.

use crate::{
    Error,
    database::{self, Driver},
};

#[derive(Clone, Copy)]
pub struct Subscription<'a> {
    pub exchange: &'a str,
    pub pattern: &'a str,
    pub listener: Option<&'a str>,
    pub replaces_handler: bool,
}

impl Subscription<'_> {
    pub async fn record(self, conn: &mut dyn Driver) -> Result<(), Error> {
        database::run(
            conn,
            "SELECT outbox.subscribe($1, $2, $3, $4)",
            &[
                &self.exchange,
                &self.pattern,
                &self.listener,
                &self.replaces_handler,
            ],
        )
        .await
    }

    /// For a new listener: an event whose plain handler it may be meant to replace. `handled` are
    /// the names of the plain handlers beside it.
    pub async fn handler_in_doubt(
        self,
        conn: &mut dyn Driver,
        handled: &[String],
    ) -> Result<Option<String>, Error> {
        database::one(
            conn,
            "SELECT outbox.handler_in_doubt($1, $2, $3, $4)",
            &[&self.exchange, &self.pattern, &self.listener, &handled],
        )
        .await
    }
}

/// The listener that has replaced this event's handler.
pub async fn successor_of(conn: &mut dyn Driver, name: &str) -> Result<Option<String>, Error> {
    database::one(conn, "SELECT outbox.successor_of($1)", &[&name]).await
}

/// Whether a routing key matches a topic pattern.
///
/// Intake decides which listeners get an event. A worker asks this only to choose among a
/// listener's handlers, since the subscriptions may be those of another release.
pub fn topic_matches(pattern: &str, routing_key: &str) -> bool {
    let words = Vec::from_iter(routing_key.split('.').filter(|_| !routing_key.is_empty()));
    // For each number of the key's first words, whether the pattern so far matches just those.
    let mut matched = Vec::from_iter((0..=words.len()).map(|count| count == 0));
    for wanted in pattern.split('.').filter(|_| !pattern.is_empty()) {
        let goes_on = |count: usize| match wanted {
            "#" => matched[..=count].contains(&true),
            _ if count == 0 => false,
            _ => matched[count - 1] && (wanted == "*" || wanted == words[count - 1]),
        };
        matched = Vec::from_iter((0..=words.len()).map(goes_on));
    }
    matched[words.len()]
}
