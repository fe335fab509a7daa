//! What a service asks of its database, as one statement with one text result. Each driver only
//! has to run that, so they all share the logic.

use chrono::{DateTime, Utc};
use diesel::{
    PgConnection, QueryResult, RunQueryDsl,
    pg::Pg,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    query_dsl::RunQueryDslSupport,
    sql_types::{Array, Binary, Bool, Nullable, Text, Timestamptz},
};

use crate::Error;

/// A value for `$1`, `$2` and so on. Other types go as text, with a cast.
pub enum Param {
    Text(Option<String>),
    Flag(bool),
    Time(Option<DateTime<Utc>>),
    Bytes(Vec<u8>),
    Payloads(Vec<Vec<u8>>),
}

impl Param {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(Some(text.into()))
    }

    pub fn json(value: &impl serde::Serialize) -> Result<Self, Error> {
        serde_json::to_string(value).map(Self::text).map_err(Error::encode("a record"))
    }
}

pub struct Request {
    pub sql: &'static str,
    pub params: Vec<Param>,
}

type Reader<T> = dyn FnOnce(Option<String>) -> Result<T, Error> + Send;

/// A request, and how to read its result.
pub struct Asking<T> {
    pub request: Request,
    pub read: Box<Reader<T>>,
}

impl<T> Asking<T> {
    pub fn new(request: Request, read: impl FnOnce(Option<String>) -> Result<T, Error> + Send + 'static) -> Self {
        Self { request, read: Box::new(read) }
    }

    pub fn ask(self, conn: &mut PgConnection) -> Result<T, Error> {
        (self.read)(self.request.get_result(conn)?)
    }
}

impl QueryFragment<Pg> for Request {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        crate::sql::push_text(&mut out, self.sql);
        self.params.iter().try_for_each(|value| match value {
            Param::Text(text) => out.push_bind_param::<Nullable<Text>, _>(text),
            Param::Flag(flag) => out.push_bind_param::<Bool, _>(flag),
            Param::Time(time) => out.push_bind_param::<Nullable<Timestamptz>, _>(time),
            Param::Bytes(bytes) => out.push_bind_param::<Binary, _>(bytes),
            Param::Payloads(payloads) => out.push_bind_param::<Array<Binary>, _>(payloads),
        })
    }
}

impl QueryId for Request {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Request {
    type SqlType = Nullable<Text>;
}

impl RunQueryDslSupport for Request {}
