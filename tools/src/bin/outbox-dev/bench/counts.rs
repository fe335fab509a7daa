//! Round trips, commits and rows written. These are stable where times are not.

use outbox_dev::{Sandbox, drivers::Driver};

use super::{
    Bench,
    handlers::{Handlers, Source, Work},
    network::{self, Network},
    report::Report,
    sagas::{Sagas, Steps},
};

/// Totals so far.
pub struct Counts([f64; 3]);

impl Counts {
    /// A session reports its rows when it ends. So call it while the services are not running.
    pub fn of(services: &[&Sandbox]) -> Self {
        let number = |service: &Sandbox, query| service.value(query).as_f64().expect("a number");
        let rows = services.iter().map(|service| {
            service.wait_for_count(
                "pg_stat_activity WHERE datname = current_database()
                 AND backend_type = 'client backend' AND pid <> pg_backend_pid()",
                0,
            );
            service.run("SELECT pg_stat_force_next_flush()");
            number(
                service,
                "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables
                 WHERE schemaname = 'outbox'",
            )
        });
        let rows = rows.sum();
        // Only a transaction that writes takes an id.
        let ids = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint";
        let commits = number(services[0], ids);
        Self([network::round_trips() as f64, commits, rows])
    }

    fn show(label: &str, [before, after]: [Self; 2], count: u32) {
        let [trips, commits, rows] =
            [0, 1, 2].map(|index| (after.0[index] - before.0[index]) / f64::from(count));
        println!("{label:<52}{trips:>12.2}{commits:>9.2}{rows:>7.1}");
    }
}

pub fn run(bench: &Bench, _: &mut Report) {
    println!("{:<52} round trips  commits   rows", "under load, for each");
    for (work, source) in [
        (Work::Insert, Source::Inbox),
        (Work::Batch, Source::Inbox),
        (Work::External, Source::Inbox),
        (Work::Batch, Source::Outbox),
    ] {
        let handlers = Handlers {
            network: Network::Counted,
            source,
            ..Handlers::new(Driver::Diesel, work)
        };
        Counts::show(&handlers.label(), handlers.count(bench, 20_000), 20_000);
    }
    for steps in Steps::ALL {
        let sagas = Sagas {
            network: Network::Counted,
            ..Sagas::new(Driver::Diesel, steps)
        };
        Counts::show(&sagas.label(), sagas.count(bench, 4000), 4000);
    }
}
