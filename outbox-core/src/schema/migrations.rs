//! The migrations and the functions, and how they are put together into SQL. See
//! `migrations/README.md`.

use crate::database::schema_name;

macro_rules! files {
    ($folder:literal: $($name:literal),+ $(,)?) => {
        [$(include_str!(concat!("../../", $folder, "/", $name, ".sql"))),+]
    };
}

macro_rules! migration {
    ($folder:literal) => {
        Migration {
            before: &[],
            locks: &[],
            up: include_str!(concat!("../../migrations/", $folder, "/up.sql")),
            defines_functions: false,
        }
    };
}

/// One step of the schema's version.
pub struct Migration {
    /// Statements that run one at a time before `up`, outside any transaction. Each is safe to
    /// repeat.
    pub before: &'static [&'static str],
    /// The tables that `up` locks against writers.
    locks: &'static [&'static str],
    up: &'static str,
    /// Whether the files in `sql/` are applied in the same transaction as `up`.
    defines_functions: bool,
}

/// A schema's version is the number of these that it has had.
pub const MIGRATIONS: &[Migration] = &[
    migration!("0001_service"),
    migration!("0002_enqueue"),
    migration!("0003_publish"),
    migration!("0004_inbox"),
    migration!("0005_barrier"),
    migration!("0006_dead_letters"),
    migration!("0007_sagas"),
    migration!("0008_locks"),
    migration!("0009_upkeep"),
    Migration {
        locks: &["inbox", "barrier", "seen"],
        ..migration!("0010_add_columns")
    },
    Migration {
        before: &files!["migrations/0011_backfill":
            "1_drop_unfinished_indexes", "2_index_seen", "3_index_key_tails", "4_index_ages",
            "5_index_unlinked", "6_index_deadlines", "7_index_children", "8_convert_rows",
            "9_guard_truncate"],
        ..migration!("0011_backfill")
    },
    Migration {
        // `plan` and `service` are not altered. A saga's start and a send read them first, so
        // holding them ensures that no writer is deep inside the old functions when those are
        // replaced.
        locks: &[
            "plan",
            "service",
            "inbox",
            "barrier",
            "seen",
            "saga",
            "saga_call",
            "saga_history",
            "alert",
            "audit",
            "dead_letter",
            "subscription",
        ],
        defines_functions: true,
        ..migration!("0012_switch")
    },
    migration!("0013_split_key_lines"),
];

/// A function written in plain SQL must come after those that it calls.
const FUNCTIONS: &[&str] = &files!["sql":
    "common", "context", "calls", "lease", "subscriptions", "handovers", "intake", "enqueue",
    "withdrawals", "schedules", "read_outbox", "publish", "limits", "claims", "locks", "guard",
    "barrier", "answers", "dead_letters", "saga_events", "signals", "saga_calls", "waiting_calls",
    "saga_moves", "sagas", "local_steps", "children", "retention", "repairs", "troubles",
    "neighbours", "batches", "idle_workers",
];

const INDEXES_ONLY: &str = "SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
     SET plan_cache_mode = force_generic_plan";

const BRIEF_WAITS: &str = "SET lock_timeout = '2s'";
const SHARED_WAITS: &str = "SET lock_timeout = '100ms'";

/// The last version whose migration does not define `installed_version`.
pub const FIRST_RELEASE: usize = 9;

pub const VERSION_TABLE: &str = "DO $$ BEGIN
    IF to_regnamespace('@schema@') IS NULL THEN CREATE SCHEMA @schema@; END IF;
    -- Migrations change the settings and the grants of whatever is in the schema.
    IF '@schema@' <> 'outbox' AND (
        EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace('@schema@'))
        OR EXISTS (SELECT FROM pg_proc WHERE pronamespace = to_regnamespace('@schema@')))
    THEN
        RAISE 'outbox: the schema @schema@ has other things in it: give OUTBOX_SCHEMA a new name'
            USING ERRCODE = 'OB004';
    END IF;
END $$;
CREATE TABLE @schema@.migration (
    version    integer PRIMARY KEY,
    -- The oldest version whose programs still work after it; by default, its own.
    serves     integer,
    applied_at timestamptz NOT NULL DEFAULT now()
);
";

/// Replaces the placeholders that `sql/README.md` describes.
pub fn expand(sql: &str) -> String {
    sql.replace("@schema@", &schema_name::quoted())
        .replace("@indexes_only@", INDEXES_ONLY)
        .replace("@brief_waits@", BRIEF_WAITS)
        .replace("@shared_waits@", SHARED_WAITS)
}

impl Migration {
    /// The transaction that takes a schema in use to `version`. The statements `before` have run.
    pub fn on_live_schema(&self, version: usize) -> String {
        let [open, lock] = files!["sql/migrate": "open", "lock"];
        let mut sql = open.replace("@version@", &version.to_string());
        if !self.locks.is_empty() {
            sql += &lock.replace("@tables@", &self.locks.join(","));
        }
        expand(&(sql + &self.body(version, true)))
    }

    /// All of it, for a transaction that nobody else waits for.
    pub fn in_one_transaction(&self, version: usize) -> String {
        let before = self
            .before
            .concat()
            .replace(" CONCURRENTLY", "")
            .replace("COMMIT;", "");
        // Those statements change settings until their commit, and here the caller's transaction
        // goes on.
        let reset = if before.is_empty() {
            ""
        } else {
            "SET LOCAL lock_timeout TO DEFAULT; SET LOCAL enable_seqscan TO DEFAULT; \
             SET LOCAL enable_sort TO DEFAULT;\n"
        };
        expand(&format!(
            "{before}{reset}{}",
            self.body(version, self.defines_functions)
        ))
    }

    fn body(&self, version: usize, keeps_grants: bool) -> String {
        let [save_grants, restore_grants] = files!["sql/migrate": "save_grants", "restore_grants"];
        let record = format!("\nINSERT INTO @schema@.migration (version) VALUES ({version});\n");
        let mut functions = String::new();
        if version > FIRST_RELEASE {
            // A schema-only dump keeps this, and loses the rows of the table `migration`.
            functions += &format!(
                "CREATE OR REPLACE FUNCTION @schema@.installed_version() RETURNS integer \
                 RETURN {version};\n"
            );
        }
        if self.defines_functions {
            functions += &FUNCTIONS.join("\n");
        }
        if keeps_grants {
            [&record, save_grants, self.up, &functions, restore_grants].join("\n")
        } else {
            [&record, self.up, &functions].join("\n")
        }
    }
}
