//! `./dev bench`: times the product and its peers in one run, in alternating rounds.

mod drain;
mod growth;
mod handling;
mod latency;
mod peers;
mod report;
mod wide;
mod writer;

use outbox_dev::{Sandbox, process::Process, servers::Servers};
use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(BENCHMARKS.map(|(name, _)| name)))]
    names: Vec<String>,
    /// Fail if a goal is missed
    #[arg(long)]
    check: bool,
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

type Benchmark = fn(&Bench, &mut Report);

const BENCHMARKS: [(&str, Benchmark); 12] = [
    ("drain", drain::against_peers),
    ("latency", latency::steady),
    ("idle", latency::idle),
    ("writer", writer::transaction),
    ("version", writer::versioned_update),
    ("inbox", handling::inbox),
    ("sagas", handling::sagas),
    ("neighbours", latency::neighbours),
    ("failover", latency::failover),
    ("growth", growth::rates),
    ("operator", growth::operator),
    ("wide", wide::run),
];

pub struct Bench {
    servers: Servers,
    rounds: u8,
}

impl Bench {
    /// One with default settings, once it is publishing.
    fn relay(&self, sandbox: &Sandbox) -> Process {
        let relay = sandbox.spawn_relay(&[]);
        relay.wait_for_log("publishing");
        relay
    }

    fn postgres_pid(&self) -> Option<u32> {
        self.servers.postgres.as_ref()?.pid()
    }

    fn sandbox(&self, service: &str) -> Sandbox {
        Sandbox::on(self.servers.addresses.clone(), service)
    }
}

pub fn run(args: &Args) -> bool {
    let bench = Bench { servers: Servers::start(), rounds: args.rounds };
    let mut report = Report::default();
    for (name, benchmark) in BENCHMARKS {
        if args.names.is_empty() || args.names.iter().any(|wanted| wanted == name) {
            println!("\n## {name}");
            benchmark(&bench, &mut report);
        }
    }
    report.finish() || !args.check
}
