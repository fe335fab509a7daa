//! Runs requests and versioned writes on diesel-async.

use std::ops::Add;

use diesel::{
    Expression, dsl,
    expression::AsExpression,
    pg::Pg,
    query_builder::{AsChangeset, AsQuery, IntoUpdateTarget},
    query_dsl::{
        RunQueryDslSupport,
        methods::{FilterDsl, SelectDsl},
    },
};
use diesel_async::{
    AsyncConnectionCore, RunQueryDsl,
    methods::{ExecuteDsl, LoadQuery},
};

use super::AsyncLink;
use crate::{
    AtVersion, Error, Expecting,
    request::Request,
    version::{Number, Raise, Unchanged, Version, only},
};

pub struct DieselAsync;

impl<Conn: AsyncConnectionCore<Backend = Pg>> AsyncLink<DieselAsync> for Conn {
    async fn run_request(&mut self, request: Request) -> Result<Option<String>, Error> {
        Ok(request.get_result(self).await?)
    }
}

impl<Row> Expecting<Row>
where
    Row: AtVersion + Clone + FilterDsl<dsl::Eq<Version<Row>, Number<Row>>> + SelectDsl<Version<Row>>,
    Unchanged<Row>: IntoUpdateTarget<Table = Row::Table>,
    dsl::Select<Row, Version<Row>>: RunQueryDslSupport,
    Number<Row>: Send,
{
    /// [`update`](Self::update), on a connection of diesel-async.
    pub async fn update_async<'q, New, Changes, Conn>(self, conn: &mut Conn, changes: Changes) -> Result<New, Error>
    where
        Conn: AsyncConnectionCore<Backend = Pg>,
        New: Send,
        Version<Row>: Add<Number<Row>, Output: AsExpression<<Version<Row> as Expression>::SqlType>>,
        (Changes, Raise<Row>): AsChangeset<Target = Row::Table>,
        dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>: AsQuery + LoadQuery<'q, Conn, New> + 'q,
        dsl::Select<Row, Version<Row>>: LoadQuery<'q, Conn, Number<Row>> + 'q,
    {
        match only(self.updating(changes).load(conn).await?)? {
            Some(row) => Ok(row),
            None => Err(self.conflict(self.version().get_result(conn).await)),
        }
    }

    /// [`delete`](Self::delete), on a connection of diesel-async.
    pub async fn delete_async<'q, Conn>(self, conn: &mut Conn) -> Result<(), Error>
    where
        Conn: AsyncConnectionCore<Backend = Pg>,
        dsl::delete<Unchanged<Row>>: ExecuteDsl<Conn> + 'q,
        dsl::Select<Row, Version<Row>>: LoadQuery<'q, Conn, Number<Row>> + 'q,
    {
        match only(vec![(); ExecuteDsl::execute(diesel::delete(self.unchanged()), conn).await?])? {
            Some(()) => Ok(()),
            None => Err(self.conflict(self.version().get_result(conn).await)),
        }
    }
}
