//! What lies between a service and its servers.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use outbox_dev::{Sandbox, proxy::Proxy};

static ROUND_TRIPS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Direct,
    /// With 1 ms of delay each way, on the links to both servers.
    Far,
    /// Requests to the database are counted in [`round_trips`].
    Counted,
}

pub fn round_trips() -> usize {
    ROUND_TRIPS.load(SeqCst)
}

/// One service's links.
pub struct Links {
    pub database_url: String,
    amqp_url: String,
    _proxies: [Option<Proxy>; 2],
}

impl Links {
    pub fn new(sandbox: &Sandbox, network: Network) -> Self {
        let (database, broker) = (&sandbox.database_url, &sandbox.amqp_url);
        let far = |url| Some(Proxy::with_delay(url, Duration::from_millis(1)));
        let proxies = match network {
            Network::Direct => [None, None],
            Network::Far => [far(database), far(broker)],
            Network::Counted => [Some(Proxy::counting(database, b"", &ROUND_TRIPS)), None],
        };
        let url = |proxy: &Option<Proxy>, direct: &String| {
            proxy.as_ref().map_or(direct, |proxy| &proxy.url).clone()
        };
        Self {
            database_url: url(&proxies[0], database),
            amqp_url: url(&proxies[1], broker),
            _proxies: proxies,
        }
    }

    pub fn settings(&self) -> [(&str, &str); 2] {
        [
            ("DATABASE_URL", &self.database_url),
            ("AMQP_URL", &self.amqp_url),
        ]
    }
}
