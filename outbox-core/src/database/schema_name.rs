//! The name of the schema that this process uses.
//!
//! A message is sent on a bare connection, and behind a pooler a connection can keep no setting. So
//! the name is the process's, and goes into the text of each statement.

use std::{
    collections::BTreeMap,
    env,
    sync::{OnceLock, PoisonError, RwLock},
};

use crate::Error;

pub const DEFAULT: &str = "outbox";

static NAME: OnceLock<String> = OnceLock::new();

/// Unless one has been chosen before its first use, it is `OUTBOX_SCHEMA`, or else the default.
pub fn get() -> &'static str {
    NAME.get_or_init(|| {
        let given = env::var_os("OUTBOX_SCHEMA").unwrap_or_default();
        match given.to_string_lossy().trim() {
            "" => DEFAULT.into(),
            name => name.into(),
        }
    })
}

pub fn choose(name: &str) -> Result<(), Error> {
    check(name)?;
    match NAME.get_or_init(|| name.into()) {
        chosen if chosen == name => Ok(()),
        chosen => Err(Error::Invalid(format!(
            "this process already uses the schema {chosen:?}, so it cannot use {name:?}: \
             choose the schema before anything else, and run each service as a process of its own"
        ))),
    }
}

pub fn check(name: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    if (1..=63).contains(&name.len())
        && name.chars().all(is_allowed)
        && !name.starts_with("pg_")
        && name != "public"
    {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} cannot be the schema's name: set OUTBOX_SCHEMA to 1 to 63 small letters, digits \
         or '_', such as orders_outbox. It may not be public, or start with pg_"
    )))
}

/// The name as an identifier. It is quoted, since it may be a keyword.
pub fn quoted() -> String {
    match get() {
        DEFAULT => DEFAULT.into(),
        name => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}

/// A statement that was written for the default schema, for this process's.
pub fn adapt(sql: &'static str) -> Result<&'static str, Error> {
    // Drivers cache statements by a text that lives for ever. A program has a fixed number of them.
    static ADAPTED: RwLock<BTreeMap<(usize, usize), &'static str>> = RwLock::new(BTreeMap::new());
    if get() == DEFAULT {
        return Ok(sql);
    }
    let key = (sql.as_ptr().addr(), sql.len());
    if let Some(adapted) = ADAPTED
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .get(&key)
    {
        return Ok(adapted);
    }
    check(get())?;
    let mut adapted = ADAPTED.write().unwrap_or_else(PoisonError::into_inner);
    Ok(adapted
        .entry(key)
        .or_insert_with(|| rename(sql, &quoted()).leak()))
}

/// Replaces `outbox.` outside string literals. Inside one it names something else, such as an
/// exchange, unless the literal is cast to a `regclass` or the like.
pub fn rename(sql: &str, schema: &str) -> String {
    let parts = Vec::from_iter(sql.split('\''));
    let renamed = parts.iter().enumerate().map(|(index, part)| {
        let is_object = || {
            parts
                .get(index + 1)
                .is_some_and(|next| next.starts_with("::reg"))
        };
        match index % 2 {
            0 => part.replace("outbox.", &format!("{schema}.")),
            _ if is_object() => part.replacen(DEFAULT, schema, 1),
            _ => part.to_string(),
        }
    });
    Vec::from_iter(renamed).join("'")
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_schema_is_renamed() {
        assert_eq!(
            super::rename(
                "SELECT outbox.f('outbox.events', 'it''s', 'outbox.t'::regclass), outbox.in_outbox()",
                "s"
            ),
            "SELECT s.f('outbox.events', 'it''s', 's.t'::regclass), s.in_outbox()"
        );
    }
}
