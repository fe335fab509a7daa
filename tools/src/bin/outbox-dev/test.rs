//! Runs `cargo test` on private servers.

use std::{ffi::OsStr, process::Command};

use outbox_dev::{
    process::Process,
    sandbox::{NO_BROKER, drop_templates},
    servers::Servers,
};

/// These tests are ignored for another reason than the long run.
const NOT_IN_THE_LONG_RUN: [&str; 3] = [
    "record_the_current_format",
    "a_worker_that_dies_on_13",
    "no_interleaving_breaks_a_larger_saga",
];

/// The modules of promises whose subject is the broker, or a client of it.
const ABOUT_THE_BROKER: [&str; 6] = [
    "clones::",
    "foreign::",
    "frameworks::",
    "outages::",
    "publishing::",
    "requeues::",
];

pub fn run(arguments: &[String]) -> bool {
    on_servers(|servers| passes(&mut cargo_test(servers, arguments)))
}

pub fn long() -> bool {
    on_servers(|servers| {
        let mut whole = cargo_test(servers, &["--tests", "--", "--include-ignored"]);
        whole.args(NOT_IN_THE_LONG_RUN.map(|name| format!("--skip={name}")));
        let mut no_broker = cargo_test(servers, &["--test", "promises", "--"]);
        no_broker
            .args(ABOUT_THE_BROKER.map(|name| format!("--skip={name}")))
            .env(NO_BROKER, "1");
        passes(&mut whole) && passes(&mut no_broker)
    })
}

fn on_servers(test: impl FnOnce(&Servers) -> bool) -> bool {
    let servers = Servers::start_for_tests();
    let passed = test(&servers);
    drop_templates(&servers.addresses);
    passed
}

fn cargo_test(servers: &Servers, arguments: &[impl AsRef<OsStr>]) -> Command {
    let mut cargo = Command::new("cargo");
    cargo
        .args(["test", "--workspace"])
        .args(arguments)
        .envs(servers.addresses.variables());
    // `sqlx::test` makes its databases through this.
    cargo.env("DATABASE_URL", &servers.addresses.database);
    // The tests mostly wait, so more of them than there are cores can run at once.
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        cargo.env("RUST_TEST_THREADS", "8");
    }
    cargo
}

fn passes(cargo: &mut Command) -> bool {
    Process::spawn_aloud(cargo).wait().success()
}
