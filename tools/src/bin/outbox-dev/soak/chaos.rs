//! Servers, links and processes, and the faults that strike them.

use std::{
    collections::BTreeMap,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use diesel::{Connection, PgConnection, connection::SimpleConnection};
use fastrand::Rng;
use outbox_dev::{
    Sandbox,
    process::{Process, Signal, free_port},
    proxy::Proxy,
    servers::{Addresses, Postgres, RabbitMq},
    wait_until,
};

use super::{
    Args,
    canary::{self, Canary},
};

static LOAD_WAITS: AtomicBool = AtomicBool::new(false);

/// A process that is started again whenever it has been killed.
struct Member {
    role: &'static str,
    command: Command,
    process: Process,
}

pub struct Rig {
    pub canary: Canary,
    members: Vec<Member>,
    /// The relays' links, one to each server. They must find the primary themselves.
    relay_database: [Proxy; 2],
    /// Services reach the primary as through a load balancer, since sqlx takes only one host. This
    /// link is cut but not frozen: how long a pool waits on a silent link is the service's setting.
    service_database: Proxy,
    broker: Vec<Proxy>,
    /// The primary is on one of these, and its next standby on the other.
    ports: [u16; 2],
    postgres: Postgres,
    pub nodes: Vec<RabbitMq>,
    pub random: Rng,
    first: Addresses,
    canary_service: Option<Sandbox>,
    pub missed_alerts: i64,
    /// What the canaries and the lasting faults have found, once the faults are over.
    findings: Vec<(&'static str, i64)>,
}

/// A fault strikes, lasts, and is mended.
pub type Fault<'a> = (&'static str, &'a dyn Fn(&mut Rig));

pub const CRASHES: [Fault; 6] = [
    ("kill a relay", &|rig| rig.kill("relay")),
    ("pause a relay", &|rig| rig.pause("relay")),
    ("kill a service", &|rig| rig.kill("service")),
    ("pause a service", &|rig| rig.pause("service")),
    ("crash PostgreSQL", &|rig| {
        rig.outage(|rig| {
            rig.postgres.crash();
            rig.linger(1);
            rig.postgres.boot();
        });
    }),
    ("crash RabbitMQ", &|rig| {
        rig.outage(|rig| {
            rig.nodes.iter_mut().for_each(RabbitMq::crash);
            // None can boot until a majority is starting.
            thread::scope(|scope| {
                for node in &mut rig.nodes {
                    scope.spawn(|| node.boot());
                    thread::sleep(Duration::from_millis(1500));
                }
            });
        });
    }),
];

pub const INFRASTRUCTURE: [Fault; 7] = [
    ("cut the database links", &|rig| {
        rig.disturb(
            |rig| {
                rig.relay_database
                    .iter()
                    .chain([&rig.service_database])
                    .for_each(Proxy::cut)
            },
            2,
        )
    }),
    ("cut the broker links", &|rig| {
        rig.disturb(Rig::cut_broker_links, 2)
    }),
    ("freeze the database links", &|rig| {
        rig.disturb(|rig| rig.relay_database.iter().for_each(Proxy::freeze), 12)
    }),
    ("freeze the broker links", &|rig| {
        rig.disturb(|rig| rig.broker.iter().for_each(Proxy::freeze), 16)
    }),
    ("raise a memory alarm", &|rig| {
        rig.outage(|rig| {
            rig.nodes[0].set_memory_alarm(true);
            rig.linger(3);
            rig.nodes[0].set_memory_alarm(false);
        });
    }),
    ("lose one broker node", &|rig| {
        let node = rig.random.usize(..rig.nodes.len());
        let lose = |rig: &mut Rig| {
            rig.nodes[node].crash();
            rig.linger(5);
            rig.boot_node(node);
        };
        // With fewer than three, no queue has a majority meanwhile.
        if rig.nodes.len() < 3 {
            rig.outage(lose)
        } else {
            lose(rig)
        }
    }),
    ("promote a standby", &|rig| rig.outage(Rig::fail_over)),
];

impl Rig {
    pub fn start(args: &Args, default_nodes: u8) -> Self {
        let (postgres, nodes) = (
            Postgres::start(),
            RabbitMq::start_cluster(args.nodes.unwrap_or(default_nodes).into()),
        );
        let ports = [postgres.port, free_port()];
        let link = |port| Proxy::to(&format!("postgres://127.0.0.1:{port}"));
        Self {
            canary: Canary::new(),
            canary_service: None,
            missed_alerts: 0,
            findings: Vec::new(),
            members: Vec::new(),
            relay_database: ports.map(link),
            service_database: link(postgres.port),
            broker: nodes.iter().map(|node| Proxy::to(&node.url())).collect(),
            ports,
            first: Addresses::of(&postgres, &nodes[0]),
            postgres,
            nodes,
            random: Rng::with_seed(args.seed),
        }
    }

    /// A service whose `database_url` follows the primary.
    pub fn sandbox(&self, service: &str, beside: Option<&Sandbox>) -> Sandbox {
        let mut sandbox = beside.map_or_else(
            || Sandbox::on(self.first.clone(), service),
            |other| other.neighbour(service),
        );
        sandbox.database_url = self.database_url(&sandbox, self.ports);
        sandbox
    }

    fn login(&self) -> &str {
        self.first.database.split('@').next().unwrap_or_default()
    }

    fn database_url(&self, sandbox: &Sandbox, ports: [u16; 2]) -> String {
        format!(
            "{}@127.0.0.1:{},127.0.0.1:{}/{}?target_session_attrs=read-write",
            self.login(),
            ports[0],
            ports[1],
            sandbox.database
        )
    }

    /// A URL that every driver can read.
    pub fn service_url(&self, sandbox: &Sandbox) -> String {
        let port = self.service_database.port;
        format!("{}@127.0.0.1:{port}/{}", self.login(), sandbox.database)
    }

    /// Starts two relays for the service, and its canaries.
    pub fn add_relays(&mut self, sandbox: &Sandbox, settings: &[(&str, &str)]) {
        let database = self.database_url(
            sandbox,
            self.relay_database.each_ref().map(|link| link.port),
        );
        let mut brokers = Vec::from_iter(
            self.broker
                .iter()
                .map(|link| format!("{}/{}", link.url, sandbox.host.name)),
        );
        for relay in 0..2 {
            brokers.rotate_left(1);
            let mut command = sandbox.command(&["run"]);
            command
                .env("DATABASE_URL", &database)
                .envs(sandbox.has_broker.then(|| ("AMQP_URL", brokers.join(","))))
                .env("OUTBOX_ALERT_URL", &self.canary.webhook.url)
                .env("OUTBOX_ALERT_AGE", format!("{:?}", canary::ALERT_AGE))
                .envs(settings.iter().copied());
            self.add("relay", command).wait_for_log(if relay == 0 {
                "publishing"
            } else {
                "started"
            });
        }
        if self.canary_service.is_none() && sandbox.has_broker {
            let service = self.sandbox(canary::SERVICE, Some(sandbox));
            let mut command = service.command(&["run"]);
            command.env("AMQP_URL", brokers.join(","));
            self.add("canary's relay", command)
                .wait_for_log("publishing");
            self.canary.answer_at(&self.service_url(&service));
            self.canary_service = Some(service);
        }
        // The canaries run in this process, which has only one schema.
        if sandbox.has_default_schema() {
            let answerer = self.canary_service.as_ref().unwrap_or(sandbox);
            self.canary.fly_from(
                &sandbox.service,
                &self.service_url(sandbox),
                &answerer.service,
            );
        }
    }

    pub fn add_service(&mut self, sandbox: &Sandbox, mut command: Command) -> &Process {
        command
            .env("DATABASE_URL", self.service_url(sandbox))
            .env("OUTBOX_SCHEMA", &sandbox.schema);
        self.add("service", command)
    }

    pub fn add(&mut self, role: &'static str, mut command: Command) -> &Process {
        self.members.push(Member {
            role,
            process: Process::spawn(&mut command),
            command,
        });
        &self.members[self.members.len() - 1].process
    }

    /// Strikes until `args` is satisfied. `made` tells how much load there has been.
    pub fn strike(&mut self, args: &Args, faults: &[Fault], made: impl Fn() -> u64) {
        let (start, mut tally, mut deck) = (Instant::now(), BTreeMap::new(), Vec::new());
        while start.elapsed().as_secs() < args.seconds
            || made() < args.count
            || tally.values().sum::<u64>() < args.faults
        {
            if deck.is_empty() {
                deck = faults.to_vec();
                self.random.shuffle(&mut deck);
            }
            self.linger(3);
            if let Some((name, fault)) = deck.pop() {
                println!("{:>5} s {:>9}  {name}", start.elapsed().as_secs(), made());
                self.canary.note_fault(name);
                fault(self);
                *tally.entry(name).or_insert(0) += 1;
            }
            self.revive();
        }
        println!(
            "{} faults in {} s: {tally:?}",
            tally.values().sum::<u64>(),
            start.elapsed().as_secs()
        );
        self.canary.hold(true);
        // If one is lost, the findings say so.
        for _ in 0..240 {
            self.revive();
            thread::sleep(Duration::from_millis(500));
            if self.canary.have_all_landed() {
                break;
            }
        }
        self.findings = self.canary.finish();
        self.findings
            .push(("lasting faults raised no alert", self.missed_alerts));
    }

    /// Like [`verdict`](super::verdict), with the canaries' findings.
    pub fn verdict(&self, wrongs: &[(&str, i64)]) -> bool {
        super::verdict(&[wrongs, &self.findings].concat())
    }

    /// Runs a fault under which nothing can move, so that the canaries are not blamed.
    pub fn outage(&mut self, fault: impl FnOnce(&mut Self)) {
        let began = Instant::now();
        fault(self);
        self.canary.note_outage(began);
    }

    pub fn boot_node(&mut self, node: usize) {
        // On a small machine, a node that boots under full load takes minutes.
        LOAD_WAITS.store(true, SeqCst);
        self.nodes[node].boot();
        LOAD_WAITS.store(false, SeqCst);
    }

    pub fn cut_broker_links(&self) {
        self.broker.iter().for_each(Proxy::cut);
    }

    /// Does what a supervisor would: a service that starts during an outage may give up.
    pub fn revive(&mut self) {
        for member in &mut self.members {
            if let Some(status) = member.process.exit_status() {
                assert!(
                    member.role != "relay",
                    "a relay exited by itself, {status}:\n{}",
                    member.process.log()
                );
                member.process = Process::spawn(&mut member.command);
            }
        }
    }

    /// Lets up to this many seconds pass.
    pub fn linger(&mut self, seconds: u64) {
        thread::sleep(Duration::from_millis(self.random.u64(200..=seconds * 1000)));
    }

    fn pick(&mut self, role: &str) -> usize {
        let candidates = Vec::from_iter(
            (0..self.members.len()).filter(|index| self.members[*index].role == role),
        );
        self.random
            .choice(candidates)
            .expect("a process of that role")
    }

    pub fn kill(&mut self, role: &str) {
        let index = self.pick(role);
        self.members[index].process.signal(Signal::SIGKILL);
        self.linger(2);
        let member = &mut self.members[index];
        member.process = Process::spawn(&mut member.command);
    }

    pub fn pause(&mut self, role: &str) {
        let index = self.pick(role);
        self.members[index].process.signal(Signal::SIGSTOP);
        self.linger(12);
        self.members[index].process.signal(Signal::SIGCONT);
    }

    fn disturb(&mut self, harm: impl Fn(&Self), seconds: u64) {
        self.outage(|rig| {
            harm(rig);
            rig.linger(seconds);
            rig.mend_links();
        });
    }

    pub fn mend_links(&self) {
        self.relay_database
            .iter()
            .chain([&self.service_database])
            .chain(&self.broker)
            .for_each(Proxy::mend);
    }

    /// The promises cover the commits that the database has kept, so the standby is synchronous.
    fn fail_over(&mut self) {
        let standby = self
            .postgres
            .standby(if self.postgres.port == self.ports[0] {
                self.ports[1]
            } else {
                self.ports[0]
            });
        let conn = &mut PgConnection::establish(&self.postgres.url()).expect("the primary");
        for statement in [
            "ALTER SYSTEM SET synchronous_standby_names = '*'",
            "SELECT pg_reload_conf()",
        ] {
            conn.batch_execute(statement)
                .expect("to set up replication");
        }
        let in_sync = "SELECT 1 / count(*) FROM pg_stat_replication WHERE sync_state = 'sync'";
        wait_until("the standby to be synchronous", || {
            conn.batch_execute(in_sync).is_ok()
        });
        self.linger(1);
        // This commit returns once the standby has all that came before it.
        conn.batch_execute("CREATE TABLE caught_up (); DROP TABLE caught_up")
            .expect("a replicated commit");
        self.postgres.crash();
        standby.promote();
        self.service_database.redirect(standby.port);
        self.postgres = standby;
    }
}

/// Runs `work` again and again until `done`, with a new connection after each error.
pub fn keep_at(
    url: &str,
    done: impl Fn() -> bool,
    mut work: impl FnMut(&mut PgConnection) -> Result<(), outbox_lib::BoxError>,
) {
    while !done() {
        if let Ok(conn) = &mut PgConnection::establish(url) {
            let is_over = || done() || LOAD_WAITS.load(SeqCst);
            while !is_over() && work(conn).is_ok() {}
        }
        thread::sleep(Duration::from_millis(100));
    }
}
