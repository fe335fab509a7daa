//! Where the two servers are, and which service this is.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use outbox_core::database::schema_name;

use crate::{
    database,
    settings::{given, secret},
    transport::amqp,
};

#[derive(Args)]
#[command(next_help_heading = "Connections")]
pub struct Connections {
    /// The service's database, as libpq reads it
    #[arg(long, env, global = true, hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// A file that holds DATABASE_URL
    #[arg(long, env, global = true, value_name = "PATH")]
    database_url_file: Option<PathBuf>,
    /// The broker, or several nodes' URLs with commas between them
    #[arg(long, env, global = true, hide_env_values = true, value_name = "URL")]
    amqp_url: Option<String>,
    /// A file that holds AMQP_URL
    #[arg(long, env, global = true, value_name = "PATH")]
    amqp_url_file: Option<PathBuf>,
    /// The service's name [default: the recorded name; at first, the database's name]
    #[arg(long, env = "OUTBOX_SERVICE", global = true, value_name = "NAME")]
    service: Option<String>,
    /// The schema that holds the service's tables [default: outbox]
    #[arg(long, env = "OUTBOX_SCHEMA", global = true, value_name = "NAME")]
    schema: Option<String>,
}

impl Connections {
    /// Call it before the first statement.
    pub fn choose_schema(&self) -> Result<()> {
        let name = given(&self.schema).unwrap_or_else(|| schema_name::get());
        Ok(schema_name::choose(name)?)
    }

    pub fn database(&self) -> Result<database::Address> {
        let url = secret("DATABASE_URL", &self.database_url, &self.database_url_file)?;
        database::Address::parse(&url.context(
            "DATABASE_URL is not set: give the service's database, as in \
             postgres://user:password@host/name",
        )?)
    }

    pub fn broker(&self) -> Result<amqp::Addresses> {
        let url = secret("AMQP_URL", &self.amqp_url, &self.amqp_url_file)?;
        amqp::Addresses::parse(&url.context(
            "AMQP_URL is not set: give the broker, as in amqp://user:password@host, \
                 or run with --no-broker",
        )?)
    }

    pub fn has_database(&self) -> bool {
        given(&self.database_url).is_some() || self.database_url_file.is_some()
    }

    pub fn has_broker(&self) -> bool {
        given(&self.amqp_url).is_some() || self.amqp_url_file.is_some()
    }

    pub fn service(&self) -> Option<&str> {
        given(&self.service)
    }
}
