//! Answering a command after its handler has returned.

use diesel::PgConnection;
use serde::Serialize;

use crate::{
    Error,
    request::{Asking, Param, Request},
    sql,
};

/// Gives a deferred command its `ok` reply, if the transaction commits. `token` is the
/// [`Context::idempotency_key`](crate::Context::idempotency_key) that its handler got.
///
/// Returns `false` if the command had its answer already, so a webhook may come twice. A success
/// after a refusal is a fact, so it is recorded and returns `true`, with the alert `late_success`.
pub fn reply(conn: &mut PgConnection, token: &str, reply: &impl Serialize) -> Result<bool, Error> {
    succeeding(token, encode(reply)?).ask(conn)
}

/// Refuses a deferred command, if the transaction commits. Otherwise like [`reply()`].
pub fn refuse(conn: &mut PgConnection, token: &str, reason: &str) -> Result<bool, Error> {
    refusing(token, reason).ask(conn)
}

pub(crate) fn encode(reply: &impl Serialize) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(reply).map_err(Error::encode("the reply"))
}

pub(crate) fn succeeding(token: &str, reply: Vec<u8>) -> Asking<bool> {
    answering("SELECT outbox.reply($1, 'ok', $2)::text", token, reply)
}

pub(crate) fn refusing(token: &str, reason: &str) -> Asking<bool> {
    answering("SELECT outbox.reply($1, 'refused', $2, 'text/plain')::text", token, reason.into())
}

fn answering(sql: &'static str, token: &str, body: Vec<u8>) -> Asking<bool> {
    let request = Request { sql, params: vec![Param::text(sql::storable(token)), Param::Bytes(body)] };
    Asking::new(request, |counted| Ok(counted.as_deref() == Some("true")))
}
