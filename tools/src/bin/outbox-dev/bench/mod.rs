//! `./dev bench`: times the product and its peers in one run, in alternating rounds.

mod chart;
mod counts;
mod drain;
mod drivers;
mod growth;
mod handlers;
mod idle_workers;
mod items;
mod latency;
pub mod limits;
mod migration;
mod network;
mod peers;
mod report;
mod sagas;
mod service;
mod strain;
mod wide;
mod writer;

use std::{fs, path::PathBuf};

use network::{Links, Network};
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
    /// Draw the rates beside the peers in this SVG file
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

type Benchmark = fn(&Bench, &mut Report);

const BENCHMARKS: [(&str, Benchmark); 22] = [
    ("drain", drain::against_peers),
    ("latency", latency::steady),
    ("idle", latency::idle),
    ("writer", writer::transaction),
    ("version", writer::versioned_update),
    ("handlers", handlers::against_peers),
    ("pipeline", handlers::through_the_broker),
    ("sagas", sagas::in_one_process),
    ("services", sagas::across_services),
    ("counts", counts::run),
    ("workers", idle_workers::run),
    ("items", items::run),
    ("limits", limits::run),
    ("drivers", drivers::run),
    ("neighbours", latency::neighbours),
    ("large", strain::large_payloads),
    ("strain", strain::run),
    ("failover", latency::failover),
    ("growth", growth::rates),
    ("operator", growth::operator),
    ("migration", migration::run),
    ("wide", wide::run),
];

pub struct Bench {
    servers: Servers,
    rounds: u8,
}

impl Bench {
    /// One with default settings, once it is publishing.
    fn relay(&self, sandbox: &Sandbox) -> Process {
        self.relay_over(sandbox, &Links::new(sandbox, Network::Direct))
    }

    fn relay_over(&self, sandbox: &Sandbox, links: &Links) -> Process {
        let relay = sandbox.spawn_relay(&links.settings());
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
    let bench = Bench {
        servers: Servers::start(),
        rounds: args.rounds,
    };
    let mut report = Report::default();
    for (name, benchmark) in BENCHMARKS {
        if args.names.is_empty() || args.names.iter().any(|wanted| wanted == name) {
            println!("\n## {name}");
            benchmark(&bench, &mut report);
        }
    }
    args.chart
        .iter()
        .for_each(|path| fs::write(path, report.chart.svg()).expect("to write the chart"));
    report.finish() || !args.check
}
