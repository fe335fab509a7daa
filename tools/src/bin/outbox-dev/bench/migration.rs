//! How long the owner's writers wait while a large schema of release 0.1.0 is upgraded.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use diesel::{PgConnection, connection::SimpleConnection};
use outbox_dev::Sandbox;

use super::{Bench, report::Report};

const ROWS: u64 = 10_000_000;
const BACKLOG: u64 = 500_000;

type Writer = fn(&mut PgConnection, i64) -> Result<(), outbox_lib::Error>;

const WRITERS: [(&str, Writer); 5] = [
    ("an enqueue", |conn, _| {
        Ok(conn.batch_execute(r#"SELECT outbox.enqueue('e', '', headers => '{"a": 1}')"#)?)
    }),
    ("a command to itself", |conn, _| {
        Ok(conn.batch_execute("SELECT outbox.enqueue('orders', '', 'outbox.commands')")?)
    }),
    // This is the statement of release 0.1.0. The library's own start needs the new schema.
    ("a saga's start", |conn, key| {
        Ok(conn.batch_execute(&format!(
            "SELECT outbox.start_saga(id, name, version, shape, definition::text, 'new {key}', 'pay',
                 '{{}}', '0', '{{}}', jsonb_build_object('sends', jsonb_build_array(
                     jsonb_build_object('saga', id, 'step', 'pay', 'name', 'pay', 'seconds', 60,
                         'call', 'saga:' || id || ':pay:do:0', 'sends_left', 1,
                         'service', 'billing', 'headers', jsonb_build_object()))), '{{0}}')
             FROM outbox.plan, gen_random_uuid() id WHERE name = 'purchase'"
        ))?)
    }),
    ("a send and then a start", |conn, id| {
        diesel::Connection::transaction(conn, |conn| {
            WRITERS[1].1(conn, id).and_then(|()| WRITERS[2].1(conn, -id))
        })
    }),
    ("a protected row's update", |conn, _| {
        Ok(conn.batch_execute("UPDATE accounts SET id = id")?)
    }),
];

/// One in a hundred of the barrier's rows has a command to convert, and so has half of the inbox.
/// Two senders share each key of the other half.
fn fill(sandbox: &Sandbox) {
    sandbox
        .connect()
        .batch_execute(include_str!(
            "../../../../../relay/tests/formats/9/database.sql"
        ))
        .expect("format 9");
    sandbox.run(&format!(
        "CREATE TABLE accounts (id int PRIMARY KEY, version int NOT NULL);
         INSERT INTO accounts VALUES (1, 0);
         SELECT outbox.protect('accounts');
         CREATE VIEW numbers AS SELECT n, lpad(to_hex(n), 32, '0')::uuid AS id
             FROM generate_series(1, {ROWS}) n;
         INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange, routing_key,
             ordering_key, payload)
         SELECT now(), CASE WHEN n % 2 = 0 THEN 'saga:' || id || ':a:do:0' END, n % 4, id, 'n',
             '', '',
             CASE WHEN n % 2 = 1 THEN n / 100 END, '' FROM numbers LIMIT {BACKLOG}"
    ));
    let fills = [
        "INSERT INTO outbox.seen (sender, message_id) SELECT 'stock', id FROM numbers",
        "INSERT INTO outbox.barrier (step, direction, state, command)
         SELECT id || ':a', 'do', 'ok', CASE WHEN n % 100 = 0 THEN (SELECT i FROM outbox.inbox i
             WHERE call IS NOT NULL LIMIT 1) END
         FROM numbers",
        "INSERT INTO outbox.saga (id, ended_at, version, name, key, state, progress, input, data)
         SELECT id, now(), 1, 'purchase', id, 'completed', '{}', '0', '0' FROM numbers",
    ];
    thread::scope(|scope| {
        fills.iter().for_each(|fill| {
            drop(scope.spawn(|| sandbox.connect().batch_execute(fill).expect("rows")))
        });
    });
    sandbox.run("CHECKPOINT");
}

pub fn run(bench: &Bench, report: &mut Report) {
    let sandbox = Sandbox::empty(bench.servers.addresses.clone(), "orders");
    fill(&sandbox);
    let is_done = AtomicBool::new(false);
    let longest_wait = |write: Writer| {
        let (conn, mut longest) = (&mut sandbox.connect(), Duration::ZERO);
        for id in (1..).take_while(|_| !is_done.load(SeqCst)) {
            let began = Instant::now();
            write(conn, id).expect("a write");
            longest = longest.max(began.elapsed());
            thread::sleep(Duration::from_millis(2));
        }
        longest.as_secs_f64()
    };
    thread::scope(|scope| {
        let writers = WRITERS.map(|(what, write)| (what, scope.spawn(move || longest_wait(write))));
        let began = Instant::now();
        let migrated = sandbox
            .command(&["migrate"])
            .output()
            .expect("to run the relay");
        println!("the migration took {:.0} s", began.elapsed().as_secs_f64());
        is_done.store(true, SeqCst);
        assert!(
            migrated.status.success(),
            "{}",
            String::from_utf8_lossy(&migrated.stderr)
        );
        for (what, writer) in writers {
            report.at_most(
                &format!("the longest wait of {what} during a migration, s"),
                writer.join().expect("a writer"),
                2.0,
            );
        }
    });
}
