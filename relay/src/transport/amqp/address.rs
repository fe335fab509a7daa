//! `AMQP_URL`.

use std::{fmt, fs};

use anyhow::{Context, Result, anyhow, bail};
use lapin::{
    tcp::{OwnedIdentity, OwnedTLSConfig},
    uri::{AMQPScheme, AMQPUri, SASLMechanism},
};

/// A silent link is given up after two of these.
const HEARTBEAT_SECONDS: u16 = 5;

pub struct Addresses(Vec<Node>);

pub struct Node {
    pub uri: AMQPUri,
    ca_file: Option<String>,
    identity_files: Option<(String, String)>,
}

impl Addresses {
    pub fn parse(text: &str) -> Result<Self> {
        // A password may have a comma, so only one that precedes a scheme separates.
        let mut urls = Vec::<String>::new();
        for part in text.split(',') {
            match urls.last_mut() {
                Some(url) if !part.trim_start().starts_with("amqp") || !part.contains("://") => {
                    *url += &format!(",{part}")
                }
                _ => urls.push(part.into()),
            }
        }
        urls.iter()
            .map(|url| Node::parse(url.trim().trim_end_matches(',')))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.0
    }

    /// `None` under a login by certificate. The broker's settings then decide the name.
    pub fn user(&self) -> Option<&str> {
        let uri = &self.0.first()?.uri;
        (uri.query.auth_mechanism != Some(SASLMechanism::External))
            .then_some(&uri.authority.userinfo.username)
    }

    pub fn virtual_host(&self) -> &str {
        self.0.first().map_or("/", |node| &node.uri.vhost)
    }
}

impl Node {
    fn parse(url: &str) -> Result<Self> {
        const FORM: &str = "write it as amqp://user:password@host:5672/vhost, with no quotes, \
             and with '/', '?' and '#' in a password as %2F, %3F and %23";
        // Part of the password would be read as the host, and show up in errors.
        let after_scheme = url.split_once("://").map_or("", |(_, rest)| rest);
        if after_scheme
            .split_once(['/', '?', '#'])
            .is_some_and(|(_, rest)| rest.contains('@'))
        {
            bail!("AMQP_URL has an '@' after its host: {FORM}");
        }
        let mut uri: AMQPUri = url
            .parse()
            .map_err(|error| anyhow!("cannot read AMQP_URL ({error}): {FORM}"))?;
        if uri.authority.host.contains(',') {
            bail!(
                "AMQP_URL has several hosts in one URL: \
                 give a whole URL for each, with commas between them"
            );
        }
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);

        let query = url.split_once('?').map_or("", |(_, query)| query);
        let param = |name| {
            url::form_urlencoded::parse(query.as_bytes())
                .find(|(key, _)| key == name)
                .map(|(_, value)| value.into_owned())
        };
        let identity_files = match (param("certfile"), param("keyfile")) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => bail!(
                "AMQP_URL has only one of certfile and keyfile: a client certificate needs both"
            ),
        };
        let node = Self {
            uri,
            ca_file: param("cacertfile"),
            identity_files,
        };
        if node.uri.scheme == AMQPScheme::AMQP
            && (node.ca_file.is_some() || node.identity_files.is_some())
        {
            bail!(
                "AMQP_URL names certificates, but amqp:// does not encrypt: start it with amqps://"
            );
        }
        node.tls()?;
        Ok(node)
    }

    /// Read for each connection, so that renewed certificates are picked up.
    pub fn tls(&self) -> Result<OwnedTLSConfig> {
        let read = |path: &String| {
            fs::read_to_string(path)
                .with_context(|| format!("cannot read {path:?}, named in AMQP_URL, as a PEM file"))
        };
        let identity = match &self.identity_files {
            Some((cert, key)) => Some(OwnedIdentity::PKCS8 {
                pem: read(cert)?.into(),
                key: read(key)?.into(),
            }),
            None => None,
        };
        Ok(OwnedTLSConfig {
            identity,
            cert_chain: self.ca_file.as_ref().map(read).transpose()?,
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_default_virtual_host_reaches_it() {
        for url in [
            "amqp://host",
            "amqp://host/",
            "amqp://host/%2f",
            "amqp://host/%2F?heartbeat=9",
        ] {
            assert_eq!(Addresses::parse(url).unwrap().virtual_host(), "/", "{url}");
        }
    }

    #[test]
    fn commas_separate_urls_but_not_passwords() {
        let addresses = Addresses::parse("amqp://u:a,b@one, amqp://u:a,amqp@two:1/v,").unwrap();
        let nodes = addresses.nodes().iter().map(|node| {
            (
                node.to_string(),
                node.uri.authority.userinfo.password.as_str(),
            )
        });
        assert_eq!(
            Vec::from_iter(nodes),
            [("one:5672".into(), "a,b"), ("two:1".into(), "a,amqp")]
        );
    }
}
