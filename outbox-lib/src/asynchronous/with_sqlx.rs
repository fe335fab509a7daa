//! Runs requests on sqlx.

use sqlx::{PgConnection, Postgres, Transaction, pool::PoolConnection, postgres::PgDatabaseError};

use super::AsyncLink;
use crate::{
    Error,
    request::{Param, Request},
};

pub struct Sqlx;

macro_rules! links {
    ($($link:ty),*) => { $(
        impl AsyncLink<Sqlx> for $link {
            fn run_request(&mut self, request: Request) -> impl Future<Output = Result<Option<String>, Error>> + Send {
                run(self, request)
            }
        }
    )* };
}
links!(PgConnection, PoolConnection<Postgres>, Transaction<'_, Postgres>);

async fn run(conn: &mut PgConnection, request: Request) -> Result<Option<String>, Error> {
    let query = request.params.into_iter().fold(sqlx::query_scalar(request.sql), |query, param| match param {
        Param::Text(text) => query.bind(text),
        Param::Flag(flag) => query.bind(flag),
        Param::Time(time) => query.bind(time),
        Param::Bytes(bytes) => query.bind(bytes),
        Param::Payloads(payloads) => query.bind(payloads),
    });
    Ok(query.fetch_one(conn).await?)
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let raised = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
        raised
            .and_then(|e| Self::raised_by_schema(e.code(), e.message(), [e.table(), e.column(), e.constraint()]))
            .unwrap_or(Self::Sqlx(error))
            .noted()
    }
}
