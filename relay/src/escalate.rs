//! Turns this process's lasting failures into alerts. It runs from the start, and on standbys too.
//!
//! The usual way is through the database: `status` shows a failure from there, and the active relay
//! raises its alert. If that way is what fails, this logs and posts the alert by itself.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use anyhow::Result;
use tokio::time::sleep;

use crate::{
    alert::{Alerter, Group},
    database::{Address, Database, sql},
    duties::{alerts, troubles},
    failures::{DUTY_FAILING, Failure, Failures},
    lease,
};

const POLL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(4);
/// As in `outbox.troubles_of`.
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);

/// A failure's reason and name.
type Subject = (&'static str, &'static str);
type Subjects = BTreeSet<Subject>;

pub async fn run(noted: Failures, address: Address, alerter: Rc<Alerter>, alert_age: Duration) {
    let patience = LONGEST_PATIENCE.min(alert_age / 2);
    let (mut database, mut stored) = (None, Subjects::new());
    let (mut logged, mut posted) = (None, None);
    loop {
        sleep(POLL).await;
        let failures = noted.list();
        // Deleting its row would announce a recovery. The row lapses unless the next term renews it.
        stored.retain(|(_, name)| !noted.is_suspended(name));
        let mut is_stored = true;
        if failures.is_empty() && stored.is_empty() {
            database = None;
        } else {
            let database =
                database.get_or_insert_with(|| Database::with_deadline(&address, DEADLINE));
            is_stored = store(database, &failures, &mut stored).await.is_ok();
        }

        let is_lasting = |failure: &&Failure| {
            failure.reason != DUTY_FAILING || failure.since.elapsed() > patience
        };
        let breaks_alerts = |failure: &&Failure| {
            [lease::NAME, alerts::NAME, troubles::NAME].contains(&failure.name)
        };
        let can_alert = is_stored && !failures.iter().any(|failure| breaks_alerts(&failure));
        // When the database fails, so does every duty. That is one trouble, so one is named.
        let lasting = failures.iter().filter(is_lasting);
        let cause = lasting
            .filter(|failure| !is_stored || breaks_alerts(failure))
            .max_by_key(|failure| failure.name == lease::NAME);
        if let Some((group, told)) = change(logged, cause, can_alert) {
            alerter.log(&[group]);
            logged = told;
        }
        if let Some((group, told)) = change(posted, cause, can_alert)
            && alerter.post(vec![group]).await.is_ok()
        {
            posted = told;
        }
    }
}

fn subject(failure: &Failure) -> Subject {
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

/// The alert to give next, if any, and what will have been told then.
fn change(
    told: Option<Subject>,
    cause: Option<&Failure>,
    can_alert: bool,
) -> Option<(Group, Option<Subject>)> {
    match (told, cause) {
        (None, Some(failure)) => {
            let group = Group::one(failure.reason, failure.name, Some(&failure.error));
            Some((group, Some(subject(failure))))
        }
        (Some((reason, name)), _) if can_alert => Some((
            Group::one("recovered", &format!("{reason} {name}"), None),
            None,
        )),
        _ => None,
    }
}
