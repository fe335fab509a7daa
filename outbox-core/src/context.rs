//! Headers that follow the work from message to message. See `sql/context.sql`.

use serde_json::Value;

use crate::{
    Error,
    database::{self, Driver},
    inbox::Claimed,
};

/// The header in which a send passes on the headers of the message that caused it.
pub const INHERIT: &str = "outbox-inherit";

/// A message's headers, if some of them are context.
pub fn headers_of(job: &Claimed) -> Option<&Value> {
    let headers = job.headers.as_ref()?;
    headers.get("outbox-context").and(Some(headers))
}

/// Whether this header of a message says what its context is.
pub fn includes(job: &Claimed, header: &str) -> bool {
    let names = job
        .headers
        .as_ref()
        .and_then(|all| all.get("outbox-context")?.as_str());
    header == "outbox-context"
        || names.is_some_and(|names| names.split(',').any(|name| name.trim() == header))
}

pub async fn set(conn: &mut dyn Driver, name: &str, value: &str) -> Result<(), Error> {
    if conn.depth() == 0 {
        return Err(Error::Invalid(
            "a context ends with its transaction, and none is open: \
             begin one with the driver's own call"
                .into(),
        ));
    } else if name.contains('\0') || value.contains('\0') {
        return Err(Error::Invalid(
            "outbox: the context has a zero character: remove or encode it".into(),
        ));
    }
    database::run(conn, "SELECT outbox.set_context($1, $2)", &[&name, &value]).await
}
