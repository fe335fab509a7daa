//! Turns this process's lasting failures into alerts. It runs on standbys too.
//!
//! The usual way is through the database: `status` shows a failure from there, and the active relay
//! raises its alert. If that way is what fails, this logs and posts the alert by itself.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use anyhow::Result;
use tokio::time::sleep;

use crate::{
    alert::{self, Group},
    database::{Database, sql},
    duties::{alerts, troubles},
    failures::{DUTY_FAILING, Failure},
    term::Shared,
};

const POLL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(4);
/// As in `outbox.troubles_of`.
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);

type Subjects = BTreeSet<(&'static str, &'static str)>;

pub async fn run(relay: Rc<Shared>) {
    let patience = LONGEST_PATIENCE.min(relay.settings.alert_age / 2);
    let (mut database, mut stored) = (None, Subjects::new());
    let (mut logged, mut posted) = (Subjects::new(), Subjects::new());
    loop {
        sleep(POLL).await;
        let failures = relay.failures.list();
        let mut is_stored = true;
        if failures.is_empty() && stored.is_empty() {
            database = None;
        } else {
            let database =
                database.get_or_insert_with(|| Database::with_deadline(&relay.address, DEADLINE));
            is_stored = store(database, &failures, &mut stored).await.is_ok();
        }

        let lasting = Vec::from_iter(failures.iter().filter(|failure| {
            failure.reason != DUTY_FAILING || failure.since.elapsed() > patience
        }));
        let can_alert = is_stored
            && !lasting
                .iter()
                .any(|failure| [alerts::NAME, troubles::NAME].contains(&failure.name));
        let (groups, told) = changes(&lasting, &logged, can_alert);
        alert::log(&relay, &groups);
        logged = told;
        let (groups, told) = changes(&lasting, &posted, can_alert);
        if groups.is_empty() || alert::post(&relay, groups).await.is_ok() {
            posted = told;
        }
    }
}

fn subject(failure: &Failure) -> (&'static str, &'static str) {
    (failure.reason, failure.name)
}

/// Makes the table `failure` agree with this process. `stored` is what it has from us.
async fn store(database: &Database, failures: &[Failure], stored: &mut Subjects) -> Result<()> {
    let present = Subjects::from_iter(failures.iter().map(subject));
    let over = Vec::from_iter(stored.difference(&present).copied());
    *stored = present;
    let failures = failures.to_vec();
    database
        .call(move |conn| {
            let report = "SELECT outbox.report_failure($1, $2, $3, make_interval(secs => $4))";
            for failure in &failures {
                let (error, lasting) = (sql::storable(&failure.error), failure.since.elapsed());
                let seconds = sql::seconds(lasting);
                sql::run(
                    conn,
                    report,
                    &[&failure.reason, &failure.name, &error, &seconds],
                )?;
            }
            let forget = "DELETE FROM outbox.failure WHERE reason = $1 AND name = $2";
            for (reason, name) in &over {
                sql::run(conn, forget, &[reason, name])?;
            }
            Ok(())
        })
        .await
}

/// The alerts to give, after those in `told`. Also returns what will have been told then.
fn changes(lasting: &[&Failure], told: &Subjects, can_alert: bool) -> (Vec<Group>, Subjects) {
    let ours = lasting
        .iter()
        .filter(|failure| !can_alert || told.contains(&subject(failure)));
    let now_told = Subjects::from_iter(ours.clone().map(|failure| subject(failure)));
    let begun = ours
        .filter(|failure| !told.contains(&subject(failure)))
        .map(|failure| Group::one(failure.reason, failure.name, Some(&failure.error)));
    let ended = told
        .difference(&now_told)
        .map(|(reason, name)| Group::one("recovered", &format!("{reason} {name}"), None));
    (begun.chain(ended).collect(), now_told)
}
