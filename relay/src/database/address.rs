//! `DATABASE_URL`, and how to keep its password out of errors.

use anyhow::{Context, Result, anyhow, bail};
use diesel::{Connection, PgConnection, connection::CacheSize};

/// libpq lets later settings win, so the user's own override these.
const DEFAULTS: [&str; 8] = [
    "fallback_application_name=outbox-relay",
    "connect_timeout=3",
    // Among several hosts, follow the primary.
    "target_session_attrs=read-write",
    "keepalives=1",
    "keepalives_idle=10",
    "keepalives_interval=3",
    "keepalives_count=3",
    "tcp_user_timeout=20000",
];

#[derive(Clone)]
pub struct Address {
    /// With each of the URL's hosts first. libpq goes on to the next host if one refuses, but not
    /// if a proxy in front of a dead one accepts and then hangs up.
    conninfos: Vec<String>,
    /// The words of whatever may be a password.
    secrets: Vec<String>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let mut secrets = Vec::from_iter(text.split("password").skip(1).filter_map(|rest| {
            // A stray space or `&` may have split it, so take all up to the next setting's `=`.
            rest.trim_start().strip_prefix('=')?.split('=').next()
        }));
        let conninfos = if let Some(rest) = text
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
                .chain(Some(query).filter(|query| !query.is_empty()));
            let settings = Vec::from_iter(settings).join("&");
            let (hosts, name) = place.split_once('/').unwrap_or((place, ""));
            let hosts = Vec::from_iter(hosts.split(','));
            let starting_at = |first| [&hosts[first..], &hosts[..first]].concat().join(",");
            (0..hosts.len())
                .map(|first| {
                    format!(
                        "postgresql://{}{}/{name}?{settings}",
                        &rest[..login],
                        starting_at(first)
                    )
                })
                .collect()
        } else if text.contains('=')
            && !text
                .split('=')
                .next()
                .is_some_and(|key| key.contains([':', '"', '\'']))
        {
            vec![format!("{} {text}", DEFAULTS.join(" "))]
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
            conninfos,
            secrets: words
                .filter(|word| !word.is_empty())
                .map(Into::into)
                .collect(),
        })
    }

    pub fn connect(&self) -> Result<PgConnection> {
        let mut tries = self
            .conninfos
            .iter()
            .map(|conninfo| PgConnection::establish(conninfo));
        let first = tries.next().context("DATABASE_URL names no host")?;
        let mut conn = first
            .or_else(|error| tries.find(Result::is_ok).unwrap_or(Err(error)))
            .map_err(|error| {
                anyhow!(
                    "cannot connect to DATABASE_URL: {}",
                    self.scrub(&error.to_string())
                )
            })?;
        // Named statements break behind older poolers. The plans that matter are cached in the
        // schema's functions.
        conn.set_prepared_statement_cache_size(CacheSize::Disabled);
        Ok(conn)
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
