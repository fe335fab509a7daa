//! Stores deliveries in an inbox.

mod columns;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
pub use columns::Columns;
use diesel::PgConnection;
use foldhash::HashMap;
use outbox_core::{Error, ErrorClass};

use crate::database::{Database, class_of, sql};

const MOST_TAILS: usize = 20_000;
const LONGEST_REMEMBERED_KEY: usize = 255;
/// The database's encoding lacks a character.
const UNTRANSLATABLE: &str = "22P05";

#[derive(Default)]
pub struct Inbox {
    /// With none, it is the relay's own.
    schema: Option<Arc<str>>,
    /// For a sender and a key, an id that none of their lines ends before. See
    /// `outbox.receive_all`.
    tails: HashMap<(String, String), i64>,
}

impl Inbox {
    pub fn of_schema(schema: &str) -> Self {
        Self {
            schema: Some(schema.into()),
            ..Self::default()
        }
    }

    /// Returns whether it has left a row unlinked. While the inbox is locked, it tries again for
    /// as long as `on_contention` returns `Ok`.
    pub async fn store(
        &mut self,
        database: &Database,
        fence: i64,
        columns: Columns,
        on_contention: impl Fn(anyhow::Error) -> Result<()>,
    ) -> Result<bool> {
        let lines = Vec::from_iter(columns.lines().map(|line| {
            let (sender, key) = line.filter(|(_, key)| key.len() <= LONGEST_REMEMBERED_KEY)?;
            Some((sender.to_owned(), key.to_owned()))
        }));
        let known_tails = lines.iter().any(Option::is_some).then(|| {
            let tail = |line: &Option<_>| self.tails.get(line.as_ref()?).copied();
            Vec::from_iter(lines.iter().map(tail))
        });
        let batch = Arc::new(Mutex::new((columns, known_tails)));
        let (tails, has_unlinked) = loop {
            let (schema, batch) = (self.schema.clone(), batch.clone());
            let stored = database.call_as_it_is(move |conn, isolation| {
                let (columns, tails) = &mut *batch.lock().unwrap_or_else(PoisonError::into_inner);
                let store = |conn: &mut _, columns: &_| {
                    sql::at_read_committed(conn, isolation, |conn| {
                        store(conn, fence, schema.as_deref(), columns, tails)
                    })
                };
                match store(conn, columns) {
                    Err(error) if error.sqlstate() == Some(UNTRANSLATABLE) => {
                        escape_what_cannot_be_stored(conn, columns)?;
                        store(conn, columns)
                    }
                    stored => stored,
                }
            });
            match stored.await {
                Err(error) if class_of(&error) == Some(ErrorClass::Contention) => {
                    on_contention(error)?;
                }
                stored => break stored?,
            }
        };
        if self.tails.len() > MOST_TAILS {
            self.tails.clear();
        }
        let stored = lines.into_iter().zip(tails.unwrap_or_default());
        self.tails
            .extend(stored.filter_map(|(line, id)| Some((line.filter(|_| id > 0)?, id))));
        Ok(has_unlinked)
    }
}

fn store(
    conn: &mut PgConnection,
    fence: i64,
    schema: Option<&str>,
    c: &Columns,
    tails: &Option<Vec<Option<i64>>>,
) -> Result<(Option<Vec<i64>>, bool), Error> {
    sql::one(
        conn,
        "SELECT * FROM outbox.store($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12,
            nullif($13, '{}'))",
        &[
            &fence,
            &schema,
            &c.senders,
            &c.message_ids,
            &c.names,
            &c.exchanges,
            &c.routing_keys,
            &c.content_types,
            &c.headers,
            &c.properties,
            &c.payloads,
            &c.deaths,
            tails.as_ref().unwrap_or(&Vec::new()),
        ],
    )
}

/// Release 0.1.0 could be installed in a database that is not UTF8. One header that such a database
/// cannot hold must not stop all intake. So that text is percent-encoded, and a person is told.
fn escape_what_cannot_be_stored(
    conn: &mut PgConnection,
    columns: &mut Columns,
) -> Result<(), Error> {
    let mut unstorable = BTreeSet::new();
    columns.change_texts(&mut |text| {
        if !text.is_ascii() {
            unstorable.insert(text.clone());
        }
    });
    unstorable.retain(|text| {
        sql::run(conn, "SELECT $1", &[text])
            .is_err_and(|error| error.sqlstate() == Some(UNTRANSLATABLE))
    });
    columns.change_texts(&mut |text| {
        if unstorable.contains(text) {
            let escape = |byte: u8| match byte.is_ascii() {
                true => char::from(byte).to_string(),
                false => format!("%{byte:02X}"),
            };
            *text = text.bytes().map(escape).collect();
        }
    });
    let alert = "INSERT INTO outbox.alert (reason, name) VALUES ('text_escaped', '')";
    sql::run(conn, alert, &[]).map(drop)
}
