//! `outbox-relay saga`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use diesel::PgConnection;
use outbox_core::saga::operate::{Operation, Resolution};

use super::{
    bulk::{Bulk, Common, Signature},
    output::{Format, Listing, say},
    saga_text::{list, show, standing},
};
use crate::admin::{
    Filter,
    sagas::{self, STATES},
};

#[derive(Subcommand)]
pub enum Command {
    /// List sagas: stuck ones first, then unfinished ones, newest first
    List {
        #[command(flatten)]
        listing: Listing,
        #[command(flatten)]
        filters: Filters,
    },
    /// Show one, with its steps, data and timeline
    Show {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Give stuck sagas a fresh budget of retries
    Retry(Choice),
    /// State what really happened to the step that a saga waits for
    #[command(group = clap::ArgGroup::new("outcome").required(true))]
    Resolve {
        id: String,
        /// It took effect. Give its reply, if the saga reads one
        #[arg(long, group = "outcome", value_name = "JSON")]
        ok: Option<Option<String>>,
        /// It had no effect, and will have none
        #[arg(long, group = "outcome")]
        refused: bool,
        /// Even though a command that nobody answered may still start
        #[arg(long)]
        force: bool,
        /// Which step, if several wait [default: the one that `saga list` shows]
        #[arg(long, value_name = "PATH")]
        step: Option<String>,
        /// Only if this is still its last move, as `saga show` gave it
        #[arg(long, value_name = "N")]
        at_move: Option<i64>,
        #[command(flatten)]
        signature: Signature,
    },
    /// Undo sagas that have not sent their pivot
    Cancel(Choice),
    /// Delete finished sagas now, with their data and history
    Forget(Choice),
}

#[derive(Args)]
pub struct Filters {
    #[command(flatten)]
    common: Common,
    #[arg(long, value_parser = STATES)]
    state: Option<String>,
    /// The step that the saga waits for. `lines[].reserve` stands for any item
    #[arg(long)]
    step: Option<String>,
    /// The version of the saga's plan
    #[arg(long, value_name = "N")]
    version: Option<u16>,
    /// Running, compensating or stuck
    #[arg(long)]
    unfinished: bool,
}

impl Filters {
    fn filter(&self) -> Filter {
        Filter {
            state: self.state.clone(),
            step: self.step.clone(),
            version: self.version,
            is_unfinished: self.unfinished,
            ..self.common.filter()
        }
    }
}

#[derive(Args)]
pub struct Choice {
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only if this is still the saga's last move, as `saga show` gave it
    #[arg(long, value_name = "N", requires = "ids")]
    at_move: Option<i64>,
    #[command(flatten)]
    bulk: Bulk,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(conn: &mut PgConnection, command: Command) -> Result<()> {
    match command {
        Command::List { listing, filters } => listing.print(
            sagas::list(conn, &filters.filter(), listing.limit)?,
            "sagas",
            list,
        ),
        Command::Show { id, format } => format.print(&sagas::show(conn, &id)?, show),
        Command::Retry(choice) => act(conn, &choice, Operation::Retry, "retry", &["stuck"]),
        Command::Cancel(choice) => act(
            conn,
            &choice,
            Operation::Cancel,
            "undo",
            &["stuck", "running"],
        ),
        Command::Forget(choice) => act(
            conn,
            &choice,
            Operation::Forget,
            "delete, for good,",
            &["completed", "compensated"],
        ),
        Command::Resolve {
            id,
            ok,
            force,
            step,
            at_move,
            signature,
            ..
        } => {
            let saga = sagas::as_seen(conn, &id, at_move)?;
            let (resolution, word) = match ok {
                Some(reply) => {
                    let reply = reply
                        .map(|json| serde_json::from_str(&json))
                        .transpose()
                        .context("the reply after --ok is not JSON")?;
                    (Resolution::Ok(reply), "done")
                }
                None => (Resolution::Refused, "refused"),
            };
            signature.consent.ask(&format!(
                "{} {:?} is {}. Count {} as {word}?",
                saga.name,
                saga.key,
                standing(&saga),
                step.as_deref().unwrap_or("that step"),
            ))?;
            match sagas::act_and_watch(
                conn,
                &saga,
                Operation::Resolve {
                    resolution,
                    force,
                    step,
                },
                &signature.person(),
            )? {
                Some(after) => say(&format!("The saga is now {}.", standing(&after))),
                None => say("The saga will move when a worker has read the reply. \
                     `saga show` tells if it could not."),
            }
        }
    }
}

/// `states` are those in which the action can apply.
fn act(
    conn: &mut PgConnection,
    Choice {
        ids,
        at_move,
        bulk,
        filters,
    }: &Choice,
    action: Operation,
    verb: &str,
    states: &[&str],
) -> Result<()> {
    let (filter, limit) = (filters.filter(), bulk.limit.unwrap_or(i64::MAX));
    let chooses = bulk.chooses(!ids.is_empty(), &filter)?;
    let mut chosen = ids
        .iter()
        .map(|id| sagas::as_seen(conn, id, *at_move))
        .collect::<Result<Vec<_>, _>>()?;
    for state in states
        .iter()
        .filter(|state| chooses && filter.allows_state(state))
    {
        chosen.extend(sagas::list(
            conn,
            &Filter {
                state: Some((*state).into()),
                ..filter.clone()
            },
            limit - chosen.len() as i64,
        )?);
    }
    // So that the question, and a dry run, speak only of what can be done.
    let ask = chooses || !matches!(action, Operation::Retry);
    let needs_rehearsal = ask || bulk.dry_run || chosen.len() > 1;
    let (mut allowed, mut objections) = (Vec::new(), Vec::new());
    for saga in chosen {
        match if needs_rehearsal {
            sagas::rehearse(conn, &saga, action.clone())
        } else {
            Ok(())
        } {
            Ok(()) => allowed.push(saga),
            Err(objection @ outbox_core::Error::NotAllowed { .. }) if chooses => {
                objections.push(objection)
            }
            Err(outbox_core::Error::NoRow) if chooses => {}
            Err(error) => return Err(error.into()),
        }
    }
    if let Some(first) = objections.first() {
        say(&format!(
            "{} do not allow it. For one, {first}.",
            objections.len()
        ))?;
    }
    let chosen = allowed;
    let what = match chosen.as_slice() {
        [saga] => format!(
            "{verb} {} {:?}, which is {}",
            saga.name,
            saga.key,
            standing(saga)
        ),
        many => format!("{verb} {} sagas", many.len()),
    };
    let done = bulk.run(&what, ask, &chosen, |batch, person| {
        if chooses {
            return Ok(sagas::act_on_each(conn, batch, &action, person)?);
        }
        batch
            .iter()
            .try_for_each(|saga| sagas::act(conn, saga, action.clone(), person))?;
        Ok(batch.len())
    })?;
    match (done, chosen.as_slice()) {
        (None, _) => Ok(()),
        (Some(1), [saga]) if !matches!(action, Operation::Forget) => say(&format!(
            "The saga is now {}.",
            standing(&sagas::find(conn, &saga.id)?)
        )),
        (Some(done), _) if done < chosen.len() => say(&format!(
            "Done for {done} sagas. The other {} have moved meanwhile.",
            chosen.len() - done
        )),
        (Some(done), _) => say(&format!("Done for {done} saga(s).")),
    }
}
