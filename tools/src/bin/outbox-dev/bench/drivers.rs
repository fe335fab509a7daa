//! The same handlers and sagas on each driver, with and without a delay on the links.

use outbox_dev::drivers::Driver;

use super::{
    Bench,
    handlers::{Handlers, Work},
    network::Network,
    report::{Report, Rounds},
    sagas::{Sagas, Steps},
};

pub fn run(bench: &Bench, _: &mut Report) {
    for (network, title) in [(Network::Direct, "direct"), (Network::Far, "1 ms each way")] {
        let mut rounds = Rounds::default();
        // The drivers take turns within each round, so that a slow minute hits all of them.
        for _ in 0..bench.rounds {
            for work in Work::ALL {
                let count = if work == Work::Insert { 5000 } else { 30_000 };
                for driver in Driver::ALL {
                    let handlers = Handlers {
                        network,
                        ..Handlers::new(driver, work)
                    };
                    rounds.add(&handlers.label(), "/s", handlers.rate(bench, count));
                }
            }
            for steps in Steps::ALL {
                for driver in Driver::ALL {
                    let sagas = Sagas {
                        network,
                        ..Sagas::new(driver, steps)
                    };
                    sagas.measure(bench, 1000, &mut rounds);
                }
            }
        }
        println!("{title}:");
        rounds.show();
    }
}
