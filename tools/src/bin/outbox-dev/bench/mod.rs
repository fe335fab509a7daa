//! `./dev bench`: times the product and its peers in one run, in alternating rounds.

mod chart;
mod drain;
mod drivers;
mod growth;
mod handling;
mod items;
mod latency;
pub mod limits;
mod migration;
mod peers;
mod report;
mod strain;
mod wide;
mod writer;

use std::{fs, path::PathBuf, time::Duration};

use outbox_dev::{Sandbox, process::Process, proxy::Proxy, servers::Servers};
use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(BENCHMARKS.map(|(name, _)| name)))]
    names: Vec<String>,
    /// Fail if a goal is missed
    #[arg(long)]
    check: bool,
    /// Draw the drain and the sagas in this SVG file
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

type Benchmark = fn(&Bench, &mut Report);

const BENCHMARKS: [(&str, Benchmark); 18] = [
    ("drain", drain::against_peers),
    ("latency", latency::steady),
    ("idle", latency::idle),
    ("writer", writer::transaction),
    ("version", writer::versioned_update),
    ("inbox", handling::inbox),
    ("sagas", handling::sagas),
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
        self.relay_over(sandbox, &Links::new(sandbox, Duration::ZERO))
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

/// A service's links to both servers, with a delay each way, or direct if that is zero.
struct Links {
    database_url: String,
    amqp_url: String,
    _proxies: Option<[Proxy; 2]>,
}

impl Links {
    fn new(sandbox: &Sandbox, delay: Duration) -> Self {
        let direct = [&sandbox.database_url, &sandbox.amqp_url];
        let proxies = (!delay.is_zero()).then(|| direct.map(|url| Proxy::with_delay(url, delay)));
        let [database_url, amqp_url] = proxies
            .as_ref()
            .map_or(direct, |[database, broker]| [&database.url, &broker.url])
            .map(String::clone);
        Self {
            database_url,
            amqp_url,
            _proxies: proxies,
        }
    }

    fn settings(&self) -> [(&str, &str); 2] {
        [
            ("DATABASE_URL", &self.database_url),
            ("AMQP_URL", &self.amqp_url),
        ]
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
