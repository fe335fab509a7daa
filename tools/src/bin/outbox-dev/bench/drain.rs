//! How fast a backlog reaches a queue.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use lapin::types::FieldTable;
use outbox_dev::{Sandbox, client::Client};

use super::{
    Bench, peers,
    report::{Report, Series, figure},
};

const COUNT: u32 = 100_000;

#[derive(Clone, Copy)]
pub struct Backlog {
    pub count: u32,
    pub bytes: u32,
    /// 0 for none.
    pub keys: u32,
}

pub struct Drained {
    pub per_second: f64,
    /// Microseconds for each message: the relay's, PostgreSQL's and RabbitMQ's.
    pub cpu: [f64; 3],
    pub memory: f64,
}

impl Backlog {
    pub const USUAL: Self = Self {
        count: COUNT,
        bytes: 256,
        keys: 10_000,
    };

    pub fn enqueue(self, sandbox: &Sandbox) {
        let Self { count, bytes, keys } = self;
        sandbox.run(&format!(
            "SELECT count(outbox.enqueue('drain', convert_to(rpad(n::text, {bytes}), 'UTF8'),
             exchange => '',
                 ordering_key => (n % nullif({keys}, 0))::text)) FROM generate_series(1, {count}) n;
             ANALYZE outbox.message"
        ));
    }
}

/// The CPU time of a process and its children, in microseconds. Linux only.
pub fn cpu_time(pid: Option<u32>) -> f64 {
    let Some(pid) = pid else { return f64::NAN };
    let Ok(stat) = fs::read_to_string(format!("/proc/{pid}/stat")) else {
        return 0.0;
    };
    let ticks: f64 = stat
        .rsplit(") ")
        .next()
        .unwrap_or_default()
        .split(' ')
        .skip(11)
        .take(4)
        .filter_map(|field| field.parse::<f64>().ok())
        .sum();
    let children =
        fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    ticks * 10_000.0
        + children
            .split_whitespace()
            .map(|child| cpu_time(child.parse().ok()))
            .sum::<f64>()
}

/// Polls as the peer's script does.
pub fn depth_reaches(client: &Client, wanted: u32) -> u32 {
    for _ in 0..30_000 {
        let depth = client.depth("drain");
        if depth >= wanted {
            return depth;
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("fewer than {wanted} messages arrived")
}

/// Times a relay from its first arrival to its `count`th.
pub fn time(
    bench: &Bench,
    sandbox: &Sandbox,
    count: u32,
    queue: FieldTable,
    settings: &[(&str, &str)],
) -> Drained {
    let client = sandbox.client();
    client.queue_with("drain", queue);
    let relay = sandbox.spawn_relay(settings);
    let pids = [
        Some(relay.id()),
        bench.postgres_pid(),
        bench.servers.rabbitmq.as_ref().and_then(|s| s.pid()),
    ];
    let head = depth_reaches(&client, 1);
    let (start, before) = (Instant::now(), pids.map(cpu_time));
    let messages = f64::from(depth_reaches(&client, count) - head);
    let per_second = messages / start.elapsed().as_secs_f64();
    let after = pids.map(cpu_time);
    Drained {
        per_second,
        cpu: [0, 1, 2].map(|i| (after[i] - before[i]) / messages),
        memory: relay.peak_memory().unwrap_or(f64::NAN),
    }
}

pub fn drain(bench: &Bench, backlog: Backlog) -> Drained {
    let sandbox = bench.sandbox("orders");
    backlog.enqueue(&sandbox);
    let drained = time(bench, &sandbox, backlog.count, FieldTable::default(), &[]);
    check_arrivals(&sandbox, backlog);
    drained
}

/// Every message arrived once, and each key's in order.
pub fn check_arrivals(sandbox: &Sandbox, backlog: Backlog) {
    let client = sandbox.client();
    assert_eq!(client.depth("drain"), backlog.count);
    let mut seen = vec![false; backlog.count as usize + 1];
    for message in client
        .stream("drain", Duration::from_secs(60))
        .take(backlog.count as usize)
    {
        let number: usize = message.text().trim_end().parse().expect("a number");
        assert!(
            !std::mem::replace(&mut seen[number], true),
            "message {number} came twice"
        );
        assert!(
            backlog.keys == 0
                || number <= backlog.keys as usize
                || seen[number - backlog.keys as usize],
            "message {number} came early"
        );
    }
    assert!(seen[1..].iter().all(|seen| *seen), "messages are missing");
}

/// Prints the rate and the CPU, and returns the rate.
pub fn show(label: &str, rounds: &[Drained]) -> f64 {
    let rate = Series::from_iter(rounds.iter().map(|round| round.per_second)).show(label, "/s");
    let [relay, postgres, rabbitmq] = [0, 1, 2]
        .map(|i| figure(Series::from_iter(rounds.iter().map(|round| round.cpu[i])).median()));
    let memory = figure(rounds.iter().map(|round| round.memory).fold(0.0, f64::max));
    println!(
        "    CPU µs a message: relay {relay}, PostgreSQL {postgres}, RabbitMQ {rabbitmq}; \
         relay's memory {memory} MiB"
    );
    rate
}

pub fn against_peers(bench: &Bench, report: &mut Report) {
    let (mut keyed, mut unkeyed, mut peer, mut tuned, mut ceiling) =
        (vec![], vec![], vec![], vec![], vec![]);
    let mq_bridge = |more: &[&str]| {
        let count = COUNT.to_string();
        peers::mq_bridge(&bench.sandbox("peer"), &[&["drain", &count], more].concat())
    };
    for _ in 0..bench.rounds {
        peer.push(mq_bridge(&[]));
        keyed.push(drain(bench, Backlog::USUAL));
        ceiling.push(peers::ceiling(&bench.sandbox("peer"), COUNT));
        unkeyed.push(drain(
            bench,
            Backlog {
                keys: 0,
                ..Backlog::USUAL
            },
        ));
        tuned.push(mq_bridge(&["4"]));
    }
    let field = |rounds: &[peers::Timed], name| {
        Series::from_iter(rounds.iter().map(|round| round.get(name)))
    };
    let peer_rate = field(&peer, "per_second").show("mq-bridge, defaults", "/s");
    let peer_cpu = field(&peer, "cpu_us").show("    its CPU a message", "µs");
    let tuned = field(&tuned, "per_second").show("mq-bridge, concurrency 4", "/s");
    let ceiling = Series::from_iter(ceiling).show("the ceiling: lapin alone, no database", "/s");
    let [keyed, unkeyed] = [
        ("10,000 ordering keys", keyed),
        ("no ordering keys", unkeyed),
    ]
    .map(|(label, rounds)| {
        let rate = show(&format!("outbox-relay, {label}"), &rounds);
        report.at_least(
            &format!("drain with {label}, × mq-bridge"),
            rate / peer_rate,
            (0.9 * ceiling / peer_rate).min(2.0),
        );
        let cpu = Series::from_iter(rounds.iter().map(|round| round.cpu[0])).median();
        report.at_most(
            &format!("relay's CPU with {label}, × mq-bridge's"),
            cpu / peer_cpu,
            0.45,
        );
        rate
    });
    let bars = [
        ("mq-bridge, defaults", peer_rate),
        ("mq-bridge, tuned", tuned),
        ("outbox, 10,000 ordering keys", keyed),
        ("outbox, no keys", unkeyed),
        ("the broker's ceiling", ceiling),
    ];
    report
        .chart
        .panel("Draining a backlog, in messages a second", &bars);
}
