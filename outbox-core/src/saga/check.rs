//! Tells, before a deploy, whether its code can go on with the unfinished sagas.
//!
//! It only reads, and uses none of the schema's functions. So it also works before a migration.

use std::fmt;

use super::code::Code;
use crate::{
    Error,
    database::{self, Driver},
    row,
};

const PAGE: usize = 200;
const MOST_EXAMPLES: usize = 20;

/// An unfinished saga that a worker's code could not go on with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Incompatible {
    /// The id that the CLI takes.
    pub id: String,
    /// The saga's name.
    pub saga: String,
    /// The version of its plan.
    pub version: i32,
    /// What is wrong. It may quote the saga's data.
    pub problem: String,
}

impl fmt::Display for Incompatible {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            id,
            saga,
            version,
            problem,
        } = self;
        write!(f, "{saga} version {version} ({id}): {problem}")
    }
}

#[derive(Default)]
pub struct Report {
    pub checked: usize,
    pub incompatible: usize,
    /// The first few.
    pub examples: Vec<Incompatible>,
}

row! {
    struct Unfinished {
        id: String,
        name: String,
        version: i32,
        shape: Option<String>,
        data: String,
        has_items: bool,
        is_child: bool,
    }
}

/// Checks every unfinished saga that has the name of one of these definitions.
pub async fn unfinished(conn: &mut dyn Driver, definitions: &[&Code]) -> Result<Report, Error> {
    let names = Vec::from_iter(definitions.iter().map(|code| code.plan.name.as_str()));
    let list = "SELECT id::text FROM outbox.saga
        WHERE name = ANY ($1) AND state NOT IN ('completed', 'compensated')";
    let ids: Vec<String> = database::all(conn, list, &[&names]).await?;
    let read =
        "SELECT id::text, name, version, shape, data, progress ? 'items', progress ? 'as_child'
        FROM outbox.saga LEFT JOIN outbox.plan USING (name, version) WHERE id = ANY ($1::uuid[])";
    let mut report = Report::default();
    for page in ids.chunks(PAGE) {
        for saga in database::all::<Unfinished>(conn, read, &[&page]).await? {
            report.checked += 1;
            let Some(problem) = problem_of(conn, definitions, &saga).await? else {
                continue;
            };
            report.incompatible += 1;
            if report.examples.len() < MOST_EXAMPLES {
                let Unfinished {
                    id,
                    name: saga,
                    version,
                    ..
                } = saga;
                report.examples.push(Incompatible {
                    id,
                    saga,
                    version,
                    problem,
                });
            }
        }
    }
    if report.incompatible == 0 {
        check_stored_plans(conn, definitions).await?;
    }
    Ok(report)
}

/// A worker does not start with changed steps, even if no saga of that version is left.
async fn check_stored_plans(conn: &mut dyn Driver, definitions: &[&Code]) -> Result<(), Error> {
    let differs =
        "SELECT EXISTS (SELECT FROM outbox.plan WHERE name = $1 AND version = $2 AND shape <> $3)";
    for code in definitions {
        code.check()?;
        let plan = &code.plan;
        if database::one(
            conn,
            differs,
            &[&plan.name, &i32::from(plan.version), &plan.shape()],
        )
        .await?
        {
            return Err(plan.differs_from_stored());
        }
    }
    Ok(())
}

async fn problem_of(
    conn: &mut dyn Driver,
    definitions: &[&Code],
    saga: &Unfinished,
) -> Result<Option<String>, Error> {
    let is_its =
        |code: &&&Code| code.plan.name == saga.name && i32::from(code.plan.version) == saga.version;
    let Some(code) = definitions.iter().find(is_its) else {
        return Ok(Some(
            "the worker lacks this version: keep it until its sagas have ended".into(),
        ));
    };
    if saga.shape != Some(code.plan.shape()) {
        return Ok(Some(code.plan.differs_from_stored().to_string()));
    } else if saga.is_child && code.reply.is_none() {
        return Ok(Some(
            "it is a child: keep `started_by` until it has ended".into(),
        ));
    } else if let Err(error) = (code.data_decodes)(&saga.data) {
        return Ok(Some(error.to_string()));
    } else if !saga.has_items {
        return Ok(None);
    }
    let read = "SELECT step, number, value FROM outbox.saga_item
        WHERE saga_id = $1::uuid AND value IS NOT NULL";
    let items: Vec<(String, i32, String)> = database::all(conn, read, &[&saga.id]).await?;
    Ok(items.into_iter().find_map(|(path, number, value)| {
        let decodes = code.steps[code.plan.parse_path(&path)?.step]
            .items
            .as_ref()?
            .decodes;
        Some(format!("{path}[{number}]: {}", decodes(&value).err()?))
    }))
}
