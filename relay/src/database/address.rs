//! `DATABASE_URL`, and how to keep its password out of errors.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Result, anyhow, bail, ensure};
use diesel::{Connection, PgConnection, connection::CacheSize};

use super::sql;

/// libpq may know of hosts that we do not see, as from `PGHOST`. Between them, these reach both
/// the host that it takes for the primary and one that it does not.
const EITHER_ROLE: [&str; 2] = ["read-write", "read-only"];

/// The values of `target_session_attrs` that ask for a server other than the primary, or allow one.
const STANDBY_ROLES: [&str; 4] = ["any", "read-only", "standby", "prefer-standby"];

const READ_ONLY: &str = "the server is read-only";
const READ_ONLY_WITH_HINT: &str =
    "the server is read-only; to read from a standby, add target_session_attrs=any";

const NAME: &str = "fallback_application_name=outbox-relay";

/// libpq lets later settings win, so the user's own override these.
const DEFAULTS: [&str; 7] = [
    NAME,
    "connect_timeout=3",
    "keepalives=1",
    "keepalives_idle=10",
    "keepalives_interval=3",
    "keepalives_count=3",
    "tcp_user_timeout=20000",
];

#[derive(Clone)]
pub struct Address {
    /// The ways to look for the primary, one for each of the URL's hosts.
    ///
    /// libpq cannot do that alone. It stops at a proxy that accepts and then hangs up. And it
    /// believes PgBouncer, which goes on saying "read-only" after its server has been promoted.
    conninfos: Arc<[String]>,
    /// The one to try first: the last that worked, or the one after a try that has not returned.
    first: Arc<AtomicUsize>,
    /// The user's own string, if its `target_session_attrs` allows a standby.
    standby_conninfo: Option<Arc<str>>,
    /// The error for a read-only server, or `None` if one will do.
    read_only_error: Option<&'static str>,
    /// The words of whatever may be a password.
    secrets: Arc<[String]>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let mut secrets = Vec::from_iter(text.split("password").skip(1).filter_map(|rest| {
            // A stray space or `&` may have split it, so take all up to the next setting's `=`.
            rest.trim_start().strip_prefix('=')?.split('=').next()
        }));
        let (as_written, conninfos): (_, Vec<_>) = if let Some(rest) = text
            .strip_prefix("postgres://")
            .or(text.strip_prefix("postgresql://"))
        {
            let login = rest
                .split('/')
                .next()
                .and_then(|authority| authority.find('@'))
                .map_or(0, |at| at + 1);
            let (place, query) = rest[login..]
                .split_once('?')
                .unwrap_or((&rest[login..], ""));
            if place.contains('@') {
                bail!(
                    "DATABASE_URL has a stray '@' or '/': in a password, write them as %40 and %2F"
                );
            }
            secrets.extend(
                rest.rsplit_once('@')
                    .and_then(|(login, _)| Some(login.split_once(':')?.1)),
            );
            let settings = DEFAULTS
                .into_iter()
                .chain(Some(query.trim_end_matches('&')).filter(|query| !query.is_empty()));
            let settings = Vec::from_iter(settings).join("&");
            let (hosts, name) = place.split_once('/').unwrap_or((place, ""));
            let url = |hosts| format!("postgresql://{}{hosts}/{name}?{settings}", &rest[..login]);
            let conninfo = |host, role| format!("{}&target_session_attrs={role}", url(host));
            let conninfos = if hosts.contains(',') {
                Vec::from_iter(hosts.split(',').map(|host| conninfo(host, "any")))
            } else {
                EITHER_ROLE.map(|role| conninfo(hosts, role)).into()
            };
            (url(hosts), conninfos)
        } else if text.contains('=')
            && !text
                .split('=')
                .next()
                .is_some_and(|key| key.contains([':', '"', '\'']))
        {
            let as_written = format!("{} {text}", DEFAULTS.join(" "));
            let conninfos =
                EITHER_ROLE.map(|role| format!("{as_written} target_session_attrs={role}"));
            (as_written, conninfos.into())
        } else {
            bail!(
                "DATABASE_URL is not a connection string: \
                 write it as postgres://user:password@host/name, with no quotes"
            );
        };
        let words = secrets
            .iter()
            .flat_map(|secret| secret.split(|c: char| !c.is_alphanumeric()));
        Ok(Self {
            conninfos: conninfos.into(),
            first: Arc::default(),
            standby_conninfo: allows_standby(text).then(|| as_written.into()),
            read_only_error: Some(READ_ONLY),
            secrets: words
                .filter(|word| !word.is_empty())
                .map(Into::into)
                .collect(),
        })
    }

    /// For a person's commands and the console, which can read from a standby if the user says so.
    pub fn or_chosen_standby(self) -> Self {
        match self.standby_conninfo.as_deref() {
            Some(conninfo) => Self {
                conninfos: [conninfo.into()].into(),
                first: Arc::default(),
                read_only_error: None,
                ..self
            },
            None => Self {
                read_only_error: Some(READ_ONLY_WITH_HINT),
                ..self
            },
        }
    }

    /// Adds to the `application_name`, unless the user has set their own.
    pub fn with_name_suffix(&self, suffix: &str) -> Self {
        let rename = |conninfo: &String| conninfo.replacen(NAME, &format!("{NAME}{suffix}"), 1);
        Self {
            conninfos: self.conninfos.iter().map(rename).collect(),
            ..self.clone()
        }
    }

    /// Connects to the primary, or to a [chosen standby](Self::or_chosen_standby).
    pub fn connect(&self) -> Result<PgConnection> {
        let count = self.conninfos.len();
        let first = self.first.load(Relaxed);
        let mut errors = Vec::new();
        for index in (0..count).cycle().skip(first).take(count) {
            // A pooler whose server is down may keep this try waiting past its caller's deadline.
            self.first.store((index + 1) % count, Relaxed);
            match establish(&self.conninfos[index], self.read_only_error) {
                Ok(conn) => {
                    self.first.store(index, Relaxed);
                    return Ok(conn);
                }
                Err(error) => errors.push(self.scrub(&error.to_string())),
            }
        }
        errors.sort();
        errors.dedup();
        bail!("cannot connect to DATABASE_URL: {}", errors.join("; "))
    }

    /// libpq quotes the parts of a connection string that it cannot read.
    fn scrub(&self, message: &str) -> String {
        let is_secret = |part: &str| {
            part.split(|c: char| !c.is_alphanumeric())
                .any(|word| self.secrets.iter().any(|s| s == word))
        };
        let parts = message.split('"').enumerate().map(|(index, part)| {
            if index > 0 && is_secret(part) {
                "…"
            } else {
                part
            }
        });
        Vec::from_iter(Vec::from_iter(parts).join("\"").split_whitespace()).join(" ")
    }
}

fn allows_standby(text: &str) -> bool {
    text.rsplit_once("target_session_attrs")
        .map(|(_, value)| value.trim_start_matches([' ', '=', '\'']))
        .is_some_and(|value| STANDBY_ROLES.iter().any(|role| value.starts_with(role)))
}

fn establish(conninfo: &str, read_only_error: Option<&'static str>) -> Result<PgConnection> {
    let mut conn = PgConnection::establish(conninfo).map_err(|error| anyhow!("{error}"))?;
    // Named statements break behind older poolers.
    conn.set_prepared_statement_cache_size(CacheSize::Disabled);
    if let Some(error) = read_only_error {
        let is_writable = "SELECT NOT current_setting('transaction_read_only')::boolean";
        ensure!(sql::one::<bool>(&mut conn, is_writable, &[])?, error);
    }
    Ok(conn)
}
