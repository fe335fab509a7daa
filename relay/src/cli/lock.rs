//! `outbox-relay lock`.

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use diesel::PgConnection;

use super::{
    bulk::Signature,
    output::{Listing, age, say, table},
};
use crate::admin::locks::{self, Lock};

#[derive(Subcommand)]
pub enum Command {
    /// List locks, oldest first, with their holders and waiters
    List(Listing),
    /// Take a lock from its saga. Others may then see changes that it later undoes
    Break {
        resource: String,
        #[command(flatten)]
        signature: Signature,
    },
}

pub fn run(conn: &mut PgConnection, command: Command) -> Result<()> {
    match command {
        Command::List(listing) => {
            listing.print(locks::list(conn, None, listing.limit)?, "locks", list)
        }
        Command::Break {
            resource,
            signature,
        } => {
            let lock = locks::list(conn, Some(&resource), 1)?.pop();
            let lock = lock.with_context(|| {
                format!("{resource:?} is not locked: `outbox-relay lock list` shows what is")
            })?;
            signature.consent.ask(&format!(
                "The saga {} ({}) may still undo its change to {resource}. Break its lock?",
                lock.saga, lock.saga_id
            ))?;
            ensure!(
                locks::break_lock(conn, &lock, &signature.person())?,
                "that saga has let go of it meanwhile"
            );
            say("The lock is broken.")
        }
    }
}

fn list(locks: &[Lock]) -> String {
    let rows = locks.iter().flat_map(|lock| {
        let holder = [
            lock.resource.clone(),
            "holds".into(),
            lock.saga.clone(),
            lock.saga_id.clone(),
            age(lock.age_seconds),
        ];
        let waiters = lock.waiters.as_array().into_iter().flatten().map(|waiter| {
            let text = |field| waiter[field].as_str().unwrap_or_default().into();
            [
                String::new(),
                "waits".into(),
                text("saga"),
                text("saga_id"),
                age(waiter["age_seconds"].as_f64().unwrap_or_default()),
            ]
        });
        std::iter::once(holder).chain(waiters)
    });
    table(["RESOURCE", "", "SAGA", "ID", "FOR"], rows)
}
