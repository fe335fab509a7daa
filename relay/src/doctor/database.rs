//! The checks of PostgreSQL, and of what its tables tell about workers.

use anyhow::Result;
use diesel::PgConnection;

use super::{Findings, Level};
use crate::{
    admin::status::{self, Retrying},
    cli::output::clipped,
    connections::Connections,
    database::{schema, sql},
    duties::subscriptions,
};

/// What the broker's checks need from the database.
pub struct Known {
    pub service: String,
    pub subscriptions: Vec<(String, String)>,
    /// The service's last relay ran with no broker.
    pub has_no_broker: bool,
}

struct Check {
    name: &'static str,
    level: Level,
    /// Gives a line for each finding.
    query: &'static str,
    remedy: &'static str,
    all_well: &'static str,
}

const CHECKS: [Check; 12] = [
    Check {
        name: "version",
        level: Level::Problem,
        query: "SELECT 'PostgreSQL is older than 15' WHERE
             current_setting('server_version_num')::integer < 150000",
        remedy: "upgrade PostgreSQL",
        all_well: "PostgreSQL is 15 or later",
    },
    Check {
        name: "grants",
        level: Level::Problem,
        query: "SELECT format('the role %s lacks %s on %s', current_user,
             string_agg(DISTINCT needed, ', '), string_agg(DISTINCT relname, ', '))
            FROM pg_class, unnest(CASE relkind WHEN 'r' THEN '{SELECT,INSERT,UPDATE,DELETE}'
                ELSE '{USAGE}'::text[] END) needed
            WHERE relnamespace = 'outbox'::regnamespace AND NOT CASE relkind
                WHEN 'r' THEN has_table_privilege(oid, needed) WHEN 'S'
                    THEN has_sequence_privilege(oid, needed) ELSE true END
            HAVING count(*) > 0
            UNION ALL SELECT format('the role %s lacks EXECUTE on %s functions, such as %s',
                current_user, count(*), min(proname))
            FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace
                AND prorettype <> 'trigger'::regtype AND NOT has_function_privilege(oid, 'EXECUTE')
            HAVING count(*) > 0",
        remedy: "as the schema's owner, GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES, USAGE \
             ON ALL SEQUENCES and EXECUTE ON ALL FUNCTIONS in that schema",
        all_well: "this role may use every table, sequence and function",
    },
    Check {
        name: "encoding",
        level: Level::Problem,
        query: "SELECT format('the encoding %s cannot hold every message', setting)
            FROM pg_settings WHERE name = 'server_encoding' AND setting <> 'UTF8'",
        remedy: "dump the database, and restore it into a UTF8 one",
        all_well: "the database is UTF8",
    },
    Check {
        name: "order",
        level: Level::Problem,
        query: "SELECT format('the sequence %s caches %s values, which breaks ordering',
             sequencename, cache_size)
            FROM pg_sequences WHERE cache_size > 1
                AND to_regnamespace(quote_ident(schemaname)) = 'outbox'::regnamespace",
        remedy: "ALTER SEQUENCE it to CACHE 1",
        all_well: "the sequences issue positions in order",
    },
    Check {
        name: "durability",
        level: Level::Warning,
        query: "SELECT name || ' is off, so a crash can lose commits whose messages have been sent'
             FROM pg_settings
            WHERE name IN ('fsync', 'synchronous_commit', 'full_page_writes') AND setting = 'off'",
        remedy: "turn it on",
        all_well: "commits wait for the disk",
    },
    Check {
        name: "pooler",
        level: Level::Warning,
        // A pooler sets the name afterwards, where a direct client gives it at the start.
        query: "SELECT 'this connection goes through a pooler; the relay is fine with that'
             FROM pg_settings
            WHERE name = 'application_name' AND source <> 'client'",
        remedy: "for the service, use PgBouncer 1.21 or later with max_prepared_statements, or \
             disable diesel's statement cache",
        all_well: "the connection is direct",
    },
    Check {
        name: "snapshots",
        level: Level::Warning,
        query: "SELECT format('the session %s (%s) has stopped vacuum for %s', pid,
             coalesce(nullif(application_name, ''), backend_type),
                date_trunc('second', now() - xact_start))
            FROM pg_stat_activity WHERE (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
                AND datname = current_database()
                AND backend_type = 'client backend' AND xact_start < now() - (SELECT alert_age
                    FROM outbox.service)
            UNION ALL SELECT format('the standby %s holds back vacuum', application_name)
                FROM pg_stat_replication WHERE age(backend_xmin) > 1000000
            UNION ALL SELECT format('the replication slot %s holds back vacuum', slot_name)
                FROM pg_replication_slots WHERE age(xmin) > 1000000
            UNION ALL SELECT format('the prepared transaction %s stops vacuum', gid)
                FROM pg_prepared_xacts WHERE prepared < now() - interval '5 minutes'",
        remedy: "end it, as with pg_terminate_backend, or the queue tables will grow",
        all_well: "nothing that this role can see holds back vacuum",
    },
    Check {
        name: "bloat",
        level: Level::Warning,
        query: "SELECT 'autovacuum is off' WHERE NOT current_setting('autovacuum')::boolean
            UNION ALL SELECT format('%s.%s takes %s for about %s rows, and has %s dead ones',
                schemaname, relname,
                pg_size_pretty(pg_relation_size(relid)), n_live_tup, n_dead_tup)
            FROM pg_stat_user_tables
            WHERE to_regnamespace(quote_ident(schemaname)) = 'outbox'::regnamespace
                AND (n_dead_tup > greatest(1000000, 2 * n_live_tup)
                    OR pg_relation_size(relid) > greatest(2 ^ 30, 16384 * n_live_tup))",
        remedy: "keep autovacuum on, and end old snapshots. \
             VACUUM FULL gives the space back, but blocks writers meanwhile",
        all_well: "the tables are in proportion to their rows",
    },
    Check {
        name: "handlers",
        level: Level::Warning,
        query: "SELECT format('messages named %s wait, and no live worker handles that name', name)
             FROM outbox.ready_names() ready
            WHERE since <= now() AND name NOT LIKE 'outbox.saga:%'
              AND NOT EXISTS (SELECT FROM outbox.handler h
                  WHERE h.name IN (ready.name, outbox.successor_of(ready.name))
                  AND seen_at > now() - interval '15 seconds') LIMIT 20",
        remedy: "start a worker that has it. For an event that is no longer wanted, call outbox.unsubscribe",
        all_well: "every waiting message has a live worker",
    },
    Check {
        name: "truncate",
        level: Level::Problem,
        query: "SELECT format('TRUNCATE would ignore the locks on %s', tgrelid::regclass) FROM (
            SELECT tgrelid FROM pg_trigger WHERE tgname = 'outbox_guard'
            EXCEPT SELECT tgrelid FROM pg_trigger
                WHERE tgname = 'outbox_guard_truncate') unguarded LIMIT 20",
        remedy: "as the table's owner, run outbox.protect on it again; for a partition, on its \
             parent",
        all_well: "every protected table is guarded against TRUNCATE",
    },
    Check {
        name: "name",
        level: Level::Problem,
        query: "SELECT 'another consumer has the queue of this service' FROM outbox.lease
             WHERE rival_since IS NOT NULL AND outbox.is_unexpired(expires_at)",
        remedy: "stop the other database's relay; or, if this database is the copy, give it its \
             own AMQP_URL",
        all_well: "no other database is known to use this service's name",
    },
    Check {
        name: "plans",
        level: Level::Problem,
        query: "SELECT plan || ' has unfinished sagas, and no live worker'
             FROM outbox.unserved_plans() plan",
        remedy: "start a worker that registers that version with `.saga(…)`",
        all_well: "every unfinished saga has a live worker",
    },
];

pub fn check(connections: &Connections, findings: &mut Findings) -> Option<Known> {
    let mut conn = match connections.database().and_then(|address| address.connect()) {
        Ok(conn) => conn,
        Err(error) => {
            findings.add(
                Level::Problem,
                "database",
                format!("{error:#}"),
                "check DATABASE_URL, and that the primary is up and admits this role",
            );
            return None;
        }
    };
    let known = learn(&mut conn, connections, findings);
    if let Err(error) = &known {
        findings.add(
            Level::Problem,
            "schema",
            error,
            "as the error says; if it is about permission, GRANT USAGE on the schema, \
             and the rights on its tables",
        );
    }
    for Check {
        name,
        level,
        query,
        remedy,
        all_well,
    } in CHECKS
    {
        // Without the schema, most checks cannot run, and that has been said.
        let lines = status::unless_locked(&mut conn, |conn| sql::all::<String>(conn, query, &[]));
        let Ok(Some(lines)) = lines else {
            continue;
        };
        lines
            .iter()
            .for_each(|line| findings.add(level, name, line, remedy));
        findings.otherwise(name, all_well);
    }
    if known.is_ok() {
        check_work(&mut conn, findings);
    }
    known.ok()
}

/// Reports the work that has stopped, or keeps failing.
fn check_work(conn: &mut PgConnection, findings: &mut Findings) {
    // These have a check of their own.
    const ELSEWHERE: [&str; 4] = [
        "no_relay",
        "name_in_use",
        "unserved_plan",
        "broker_unreachable",
    ];
    // These wait for a decision, and not for a repair.
    const FOR_A_PERSON: [&str; 3] = ["dead_letters", "stuck_sagas", "old_lock"];
    const REMEDY: &str = "see the troubleshooting guide, under";
    let read = status::troubles(conn).and_then(|troubles| Ok((troubles, status::retrying(conn)?)));
    let (troubles, retrying) = match read {
        Ok(read) => read,
        Err(error) => return findings.add(Level::Problem, "work", error, "as the error says"),
    };
    for trouble in troubles {
        if !ELSEWHERE.contains(&trouble.reason.as_str()) {
            let remedy = format!("{REMEDY} {}", trouble.reason);
            let is_for_a_person = FOR_A_PERSON.contains(&trouble.reason.as_str());
            let level = if is_for_a_person {
                Level::Warning
            } else {
                Level::Problem
            };
            findings.add(level, "work", trouble.text(), remedy);
        }
    }
    for Retrying {
        name, count, error, ..
    } in retrying
    {
        let text = format!(
            "{count} × {name} failed, and will be retried: {}",
            clipped(&error, 200)
        );
        findings.add(
            Level::Warning,
            "work",
            text,
            "mend the cause that the error names",
        );
    }
    findings.otherwise("work", "nothing is overdue or being retried");
}

fn learn(
    conn: &mut PgConnection,
    connections: &Connections,
    findings: &mut Findings,
) -> Result<Known> {
    findings.ok(
        "database",
        sql::one::<String>(
            conn,
            "SELECT 'connected to PostgreSQL ' || current_setting('server_version')",
            &[],
        )?,
    );
    let (service, subscriptions) = status::or_name_the_lock(conn, |conn| {
        Ok((
            schema::check(conn, connections.service())?,
            subscriptions::wanted(conn)?,
        ))
    })?;
    findings.ok(
        "schema",
        format!("it serves this relay, and belongs to {service}"),
    );
    let is_active = "SELECT outbox.is_unexpired(expires_at) FROM outbox.lease";
    if sql::one(conn, is_active, &[])? {
        findings.ok("relay", "one is active");
    } else {
        findings.add(
            Level::Warning,
            "relay",
            "none is active",
            "start `outbox-relay run`",
        );
    }
    Ok(Known {
        service,
        subscriptions,
        has_no_broker: sql::one(conn, "SELECT has_broker IS FALSE FROM outbox.service", &[])?,
    })
}
