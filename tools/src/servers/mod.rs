//! Private PostgreSQL and RabbitMQ instances, on loopback ports.

pub mod certificates;
mod postgres;
mod rabbitmq;

use std::{env, path::PathBuf, thread};

pub use postgres::{Postgres, pgbouncer, postgres_program};
pub use rabbitmq::RabbitMq;

const VARIABLES: [&str; 3] = [
    "OUTBOX_DEV_DATABASE_URL",
    "OUTBOX_DEV_AMQP_URL",
    "OUTBOX_DEV_MANAGEMENT_URL",
];

/// Where the servers are. Their users may create databases and virtual hosts.
#[derive(Clone)]
pub struct Addresses {
    pub database: String,
    pub amqp: String,
    pub management: String,
}

impl Addresses {
    /// Those that `./dev test` has started.
    pub fn shared() -> Self {
        let [database, amqp, management] = VARIABLES.map(|name| {
            env::var(name)
                .unwrap_or_else(|_| panic!("{name} is not set: run the tests with ./dev test"))
        });
        Self {
            database,
            amqp,
            management,
        }
    }

    pub fn on(self, postgres: &Postgres) -> Self {
        Self {
            database: postgres.url(),
            ..self
        }
    }

    pub fn through(self, rabbitmq: &RabbitMq) -> Self {
        Self {
            amqp: rabbitmq.url(),
            management: rabbitmq.management_url(),
            ..self
        }
    }

    pub fn of(postgres: &Postgres, rabbitmq: &RabbitMq) -> Self {
        Self {
            database: postgres.url(),
            amqp: rabbitmq.url(),
            management: rabbitmq.management_url(),
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &String)> {
        VARIABLES
            .into_iter()
            .zip([&self.database, &self.amqp, &self.management])
    }
}

/// The servers that the environment names, and private ones for those it does not.
pub struct Servers {
    pub addresses: Addresses,
    pub postgres: Option<Postgres>,
    pub rabbitmq: Option<RabbitMq>,
}

impl Servers {
    pub fn start() -> Self {
        Self::start_with(Postgres::start)
    }

    pub fn start_for_tests() -> Self {
        Self::start_with(Postgres::start_for_tests)
    }

    fn start_with(start_postgres: fn() -> Postgres) -> Self {
        let [database, amqp, management] = VARIABLES.map(|name| env::var(name).ok());
        assert_eq!(
            amqp.is_some(),
            management.is_some(),
            "set both {} and {}, or neither",
            VARIABLES[1],
            VARIABLES[2]
        );
        let (postgres, rabbitmq) = thread::scope(|scope| {
            let postgres = scope.spawn(|| database.is_none().then(start_postgres));
            let rabbitmq = amqp.is_none().then(RabbitMq::start);
            (postgres.join().expect("PostgreSQL to start"), rabbitmq)
        });
        let addresses = Addresses {
            database: postgres
                .as_ref()
                .map(Postgres::url)
                .or(database)
                .unwrap_or_default(),
            amqp: rabbitmq
                .as_ref()
                .map(RabbitMq::url)
                .or(amqp)
                .unwrap_or_default(),
            management: rabbitmq
                .as_ref()
                .map(RabbitMq::management_url)
                .or(management)
                .unwrap_or_default(),
        };
        Self {
            addresses,
            postgres,
            rabbitmq,
        }
    }
}

fn folder_named_by(variable: &str) -> PathBuf {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .unwrap_or_else(|| panic!("{variable} is not set: use ./dev"))
        .into()
}

fn password() -> String {
    std::iter::repeat_with(fastrand::alphanumeric)
        .take(20)
        .collect()
}
