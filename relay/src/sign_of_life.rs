//! Shows a waiting relay that this one is alive, whenever it has the name and cannot consume. See
//! `duties::ownership`.
//!
//! It runs for the life of the process, since a relay with no database has no term.

use std::{rc::Rc, time::Duration};

use tokio::time::sleep;

use crate::{
    duties::{consume, ownership},
    lease,
    term::Shared,
    transport::amqp::{Broker, SignOfLife},
};

const POLL: Duration = Duration::from_secs(1);
/// While one of these fails, the relay may have no consumer.
const INTAKE_NEEDS: [&str; 3] = [lease::NAME, consume::NAME, ownership::NAME];

pub async fn run(relay: Rc<Shared>, broker: Rc<Broker>) {
    let mut sign = None;
    loop {
        sleep(POLL).await;
        let failures = relay.failures.list();
        let has_no_intake = failures
            .iter()
            .any(|failure| INTAKE_NEEDS.contains(&failure.name));
        if relay.has_name.get() && has_no_intake {
            let sign = sign.get_or_insert_with(|| SignOfLife::new(broker.clone()));
            sign.show().await;
        } else {
            sign = None;
        }
    }
}
