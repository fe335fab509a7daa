//! One service's own database, in a virtual host of its own or one shared with its neighbours.

use std::{
    collections::BTreeMap,
    process::Command,
    sync::{Arc, Mutex},
};

use diesel::{
    Connection, PgConnection, QueryableByName, RunQueryDsl,
    connection::SimpleConnection,
    r2d2::ConnectionManager,
    sql_types::{Nullable, Text},
};
use outbox_core::database::schema_name;
use serde_json::{Value, json};

use crate::{
    client::Client,
    drivers::{AnyPool, AnyWorker, Conn, Driver},
    http,
    process::{Process, output, program},
    servers::Addresses,
    wait_for, wait_until,
};

/// Every line of every saga's history, for a `FROM`.
pub const HISTORY: &str = "(SELECT h.* FROM outbox.saga, outbox.history(id) h) history";
/// The sessions of this database that wait for a lock, for a `FROM`.
pub const WAITING_FOR_A_LOCK: &str =
    "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

thread_local! {
    /// Whether the relays of this thread's new sandboxes use the broker.
    pub static HAS_BROKER: std::cell::Cell<bool> = std::env::var_os(NO_BROKER).is_none().into();
}

/// With this variable set, sandboxes have no broker unless their test calls [`needs_a_broker`].
pub const NO_BROKER: &str = "OUTBOX_DEV_NO_BROKER";

/// For a test that speaks AMQP itself, or whose services have a database each. Call it before
/// making a sandbox, on the same thread.
pub fn needs_a_broker() {
    HAS_BROKER.set(true);
}

/// Makes two tests of each function: one through the broker, and one through PostgreSQL alone.
#[macro_export]
macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            #[test]
            fn rabbitmq() {
                $crate::sandbox::needs_a_broker();
                super::$test();
            }

            #[test]
            fn no_broker() {
                $crate::sandbox::HAS_BROKER.set(false);
                super::$test();
            }
        })*
    };
}

const TEMPLATE_PREFIX: &str = "template_of_";

/// Drops the databases that tests have made their sandboxes from. The server may be someone's own.
pub fn drop_templates(servers: &Addresses) {
    let Ok(admin) = &mut PgConnection::establish(&servers.database) else {
        return;
    };
    let list = format!(
        "SELECT datname AS json FROM pg_database
         WHERE starts_with(datname, '{TEMPLATE_PREFIX}outbox_dev_')"
    );
    let templates: Vec<Cell> = diesel::sql_query(list).load(admin).unwrap_or_default();
    for template in templates.into_iter().filter_map(|cell| cell.json) {
        drop(admin.batch_execute(&format!("DROP DATABASE {template}")));
    }
}

pub fn unique_name() -> String {
    format!(
        "outbox_dev_{}",
        String::from_iter(std::iter::repeat_with(fastrand::lowercase).take(10))
    )
}

pub fn with_path(url: &str, path: &str) -> String {
    let mut url = url::Url::parse(url).expect("a URL");
    url.set_path(path);
    url.into()
}

pub fn with_login(url: &str, user: &str, password: &str) -> String {
    let mut url = url::Url::parse(url).expect("a URL");
    let _ = (url.set_username(user), url.set_password(Some(password)));
    url.into()
}

pub struct VirtualHost {
    pub name: String,
    servers: Addresses,
}

impl VirtualHost {
    fn create(servers: Addresses) -> Self {
        let host = Self {
            name: unique_name(),
            servers,
        };
        let user = url::Url::parse(&host.servers.amqp)
            .expect("a URL")
            .username()
            .to_owned();
        host.manage("PUT", &format!("vhosts/{}", host.name), json!({}));
        host.permit_everything(&user);
        host
    }

    pub fn permit_everything(&self, user: &str) {
        let everything = json!({"configure": ".*", "write": ".*", "read": ".*"});
        self.manage(
            "PUT",
            &format!("permissions/{}/{user}", self.name),
            everything,
        );
    }

    /// Adds a user with this host's name and no permissions, and returns its URL. It goes away
    /// with the host.
    pub fn add_user(&self) -> String {
        let login = json!({"password": "pw", "tags": ""});
        self.manage("PUT", &format!("users/{}", self.name), login);
        let url = format!("{}/{}", self.servers.amqp, self.name);
        with_login(&url, &self.name, "pw")
    }

    /// Calls the management API.
    #[track_caller]
    pub fn manage(&self, method: &str, path: &str, body: Value) -> Value {
        let url = format!("{}/api/{path}", self.servers.management);
        // A cluster answers 500 while one of its nodes is catching up.
        let (status, answer) = wait_for(path, || {
            http::request(method, &url, &body.to_string())
                .ok()
                .filter(|(status, _)| *status < 500)
        });
        assert!(status < 300, "{method} {path}: {status} {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }
}

impl Drop for VirtualHost {
    fn drop(&mut self) {
        for kind in ["vhosts", "users"] {
            let url = format!("{}/api/{kind}/{}", self.servers.management, self.name);
            drop(http::request("DELETE", &url, ""));
        }
    }
}

pub struct Sandbox {
    pub service: String,
    pub database: String,
    pub database_url: String,
    pub amqp_url: String,
    pub host: Arc<VirtualHost>,
    pub schema: String,
    /// Whether its relays use the broker.
    pub has_broker: bool,
    is_copy: bool,
    conn: Mutex<Option<PgConnection>>,
}

#[derive(QueryableByName)]
struct Cell {
    #[diesel(sql_type = Nullable<Text>)]
    json: Option<String>,
}

impl Sandbox {
    /// A migrated database on the servers of `./dev test`.
    pub fn new(service: &str) -> Self {
        Self::copy_of_template(Arc::new(VirtualHost::create(Addresses::shared())), service)
    }

    pub fn on(servers: Addresses, service: &str) -> Self {
        Self::empty(servers, service).migrated()
    }

    /// With no `outbox` schema yet.
    pub fn empty(servers: Addresses, service: &str) -> Self {
        Self::in_host(Arc::new(VirtualHost::create(servers)), service)
    }

    /// Another service, which can exchange messages with this one.
    pub fn neighbour(&self, service: &str) -> Self {
        match self.is_copy {
            true => Self::copy_of_template(self.host.clone(), service),
            false => self.empty_neighbour(service).migrated(),
        }
    }

    /// Another service in this same database, with a schema of its own name.
    ///
    /// A process has one schema, so only programs and SQL can use it. The methods here take SQL
    /// that is written for the schema `outbox`.
    pub fn in_same_database(&self, service: &str) -> Self {
        let other = Self {
            service: service.into(),
            database: self.database.clone(),
            database_url: self.database_url.clone(),
            amqp_url: self.amqp_url.clone(),
            host: self.host.clone(),
            schema: service.into(),
            has_broker: self.has_broker,
            is_copy: false,
            conn: Mutex::default(),
        };
        other.cli(&["migrate"]);
        other
    }

    pub fn has_default_schema(&self) -> bool {
        self.schema == schema_name::DEFAULT
    }

    fn adapt(&self, sql: &str) -> String {
        match self.has_default_schema() {
            true => sql.into(),
            false => schema_name::rename(sql, &format!("\"{}\"", self.schema)),
        }
    }

    pub fn empty_neighbour(&self, service: &str) -> Self {
        Self::in_host(self.host.clone(), service)
    }

    /// Replaces the database with an empty one that has this encoding.
    pub fn with_encoding(self, encoding: &str) -> Self {
        self.conn.lock().expect("the connection").take();
        let admin = &mut PgConnection::establish(&self.host.servers.database).expect("PostgreSQL");
        let name = &self.database;
        for statement in [
            format!("DROP DATABASE {name} WITH (FORCE)"),
            format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"),
        ] {
            admin.batch_execute(&statement).expect("a new database");
        }
        self
    }

    /// A connection that has run this, and keeps the transaction that it begins open.
    #[track_caller]
    pub fn hold(&self, sql: &str) -> PgConnection {
        let mut conn = self.connect();
        conn.batch_execute(sql).expect("the statements to run");
        conn
    }

    /// Hundreds of tests need a migrated database, and a copy takes a third of the time of a
    /// migration.
    fn copy_of_template(host: Arc<VirtualHost>, service: &str) -> Self {
        static TEMPLATES: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
        let make = || {
            let (migrated, name) = (
                Self::in_host(host.clone(), service).migrated(),
                unique_name(),
            );
            let template = format!("{TEMPLATE_PREFIX}{name}");
            migrated.conn.lock().expect("the connection").take();
            let copy = format!("CREATE DATABASE {template} TEMPLATE {}", migrated.database);
            let mut admin = PgConnection::establish(&host.servers.database).expect("PostgreSQL");
            admin.batch_execute(&copy).expect("to create a template");
            template
        };
        let template = TEMPLATES
            .lock()
            .expect("the templates")
            .entry(service.into())
            .or_insert_with(make)
            .clone();
        let mut copy = Self::from_template(host, service, &template);
        copy.is_copy = true;
        copy
    }

    fn in_host(host: Arc<VirtualHost>, service: &str) -> Self {
        Self::from_template(host, service, "template1")
    }

    fn from_template(host: Arc<VirtualHost>, service: &str, template: &str) -> Self {
        let database = unique_name();
        let mut admin =
            PgConnection::establish(&host.servers.database).expect("to reach PostgreSQL");
        admin
            .batch_execute(&format!("CREATE DATABASE {database} TEMPLATE {template}"))
            .expect("to create a database");
        Self {
            service: service.into(),
            database_url: with_path(&host.servers.database, &database),
            amqp_url: with_path(&host.servers.amqp, &host.name),
            database,
            host,
            schema: schema_name::DEFAULT.into(),
            has_broker: HAS_BROKER.get(),
            is_copy: false,
            conn: Mutex::default(),
        }
    }

    fn migrated(self) -> Self {
        self.with_conn(|conn| outbox_lib::migrate(conn, Some(&self.service)))
            .expect("to migrate");
        self
    }

    pub fn connect(&self) -> PgConnection {
        PgConnection::establish(&self.database_url).expect("to reach the database")
    }

    pub fn pool(&self) -> outbox_lib::Pool {
        pool(&self.database_url, 6)
    }

    /// A connection of the driver that this thread's test runs on.
    pub fn conn(&self) -> Conn<'static> {
        Conn::open(Driver::current(), &self.database_url)
    }

    /// A pool of that driver.
    pub fn any_pool(&self) -> AnyPool {
        AnyPool::new(Driver::current(), &self.database_url, 6)
    }

    /// A worker on that driver, with as many slots as a blocking one has by default.
    pub fn worker(&self) -> AnyWorker {
        AnyWorker::new(self.any_pool()).slots(4)
    }

    pub fn client(&self) -> Client {
        assert!(self.has_broker, "call `needs_a_broker` first");
        Client::connect(&self.amqp_url)
    }

    /// Lends the sandbox's own connection, which is opened again if its server has restarted.
    pub fn with_conn<T>(&self, body: impl FnOnce(&mut PgConnection) -> T) -> T {
        let kept = self.conn.lock().expect("the connection").take();
        let mut conn = kept
            .and_then(|mut conn| conn.batch_execute("SELECT").is_ok().then_some(conn))
            .unwrap_or_else(|| self.connect());
        let result = body(&mut conn);
        *self.conn.lock().expect("the connection") = Some(conn);
        result
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.try_run(sql)
            .unwrap_or_else(|error| panic!("{error}\nin: {}", &sql[..sql.len().min(300)]));
    }

    pub fn try_run(&self, sql: &str) -> Result<(), String> {
        let sql = &self.adapt(sql);
        self.with_conn(|conn| conn.batch_execute(sql).map_err(|error| error.to_string()))
    }

    /// The one value that a query gives.
    #[track_caller]
    pub fn value(&self, query: &str) -> Value {
        let query = self.adapt(query);
        let cell = self.with_conn(|conn| {
            diesel::sql_query(format!("SELECT to_jsonb(({query}))::text AS json"))
                .get_result::<Cell>(conn)
        });
        let json = cell
            .unwrap_or_else(|error| panic!("{error}\nin: {query}"))
            .json;
        json.map_or(Value::Null, |json| {
            serde_json::from_str(&json).expect("JSON")
        })
    }

    /// The values of a query's one column.
    #[track_caller]
    pub fn column(&self, query: &str) -> Value {
        self.value(&format!("ARRAY({query})"))
    }

    /// The number of rows in `from`, which may have a `WHERE`.
    #[track_caller]
    pub fn count(&self, from: &str) -> i64 {
        self.value(&format!("SELECT count(*) FROM {from}"))
            .as_i64()
            .unwrap_or_default()
    }

    /// How often these events, quoted as in SQL, stand in the histories of all sagas.
    #[track_caller]
    pub fn count_in_history(&self, events: &str) -> i64 {
        self.count(&format!("{HISTORY} WHERE event IN ({events})"))
    }

    #[track_caller]
    pub fn wait_for_count(&self, from: &str, count: i64) {
        wait_until(&format!("{count} rows in {from}"), || {
            self.count(from) == count
        });
    }

    #[track_caller]
    pub fn wait_in_history(&self, events: &str, count: i64) {
        self.wait_for_count(&format!("{HISTORY} WHERE event IN ({events})"), count);
    }

    pub fn schema_version(&self) -> usize {
        self.value("SELECT max(version) FROM outbox.migration")
            .as_u64()
            .unwrap_or_default() as usize
    }

    /// `outbox-relay` with this sandbox's settings.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = program("outbox-relay");
        command
            .env("DATABASE_URL", &self.database_url)
            .env("OUTBOX_SERVICE", &self.service);
        match self.has_broker {
            true => command.env("AMQP_URL", &self.amqp_url),
            false => command.env("OUTBOX_NO_BROKER", "true"),
        };
        if !self.has_default_schema() {
            command.env("OUTBOX_SCHEMA", &self.schema);
        }
        command.env("OUTBOX_HTTP", "127.0.0.1:0").args(arguments);
        command
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> String {
        output(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn cli_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&output(self.command(arguments).arg("--json"))).expect("JSON")
    }

    /// Waits until `status` names this trouble, and returns what it says of it.
    #[track_caller]
    pub fn wait_for_trouble(&self, reason: &str, words: &str) -> String {
        wait_for(&format!("the trouble {reason} with {words:?}"), || {
            let status = self.cli_json(&["status"]);
            let mut troubles = status["troubles"].as_array()?.iter();
            troubles.find_map(|trouble| {
                let text = trouble["text"].as_str()?;
                (trouble["reason"] == reason && text.contains(words)).then(|| text.into())
            })
        })
    }

    #[track_caller]
    pub fn wait_until_all_is_well(&self) {
        wait_until("all to be well", || {
            self.cli_json(&["status"])["ok"] == true
        });
    }

    /// The error of a command that must fail.
    #[track_caller]
    pub fn cli_error(&self, arguments: &[&str]) -> String {
        let output = self
            .command(arguments)
            .stdin(std::process::Stdio::null())
            .output()
            .expect("to run the relay");
        assert!(!output.status.success(), "{arguments:?} succeeded");
        String::from_utf8_lossy(&output.stderr).into()
    }

    /// Starts a relay that retries quickly, and waits until its queue is there.
    pub fn relay(&self) -> Process {
        self.relay_with(&[])
    }

    pub fn relay_with(&self, settings: &[(&str, &str)]) -> Process {
        let relay = self.spawn_relay(&[&[("OUTBOX_RETRY_BASE", "20ms")], settings].concat());
        relay.wait_for_log("publishing");
        relay
    }

    /// Starts a relay with default settings but for these, and does not wait.
    pub fn spawn_relay(&self, settings: &[(&str, &str)]) -> Process {
        Process::spawn(self.command(&["run"]).envs(settings.iter().copied()))
    }

    /// Starts one of the example programs on this database.
    pub fn start(&self, name: &str, settings: &[(&str, &str)]) -> Process {
        Process::spawn(
            program(name)
                .env("DATABASE_URL", &self.database_url)
                .env("OUTBOX_SCHEMA", &self.schema)
                .envs(settings.iter().copied()),
        )
    }
}

pub fn pool(url: &str, size: u32) -> outbox_lib::Pool {
    outbox_lib::Pool::builder()
        .max_size(size)
        .min_idle(Some(1))
        .build_unchecked(ConnectionManager::new(url))
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.has_default_schema()
            && let Ok(mut admin) = PgConnection::establish(&self.host.servers.database)
        {
            drop(admin.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.database)));
        }
    }
}
