//! `./dev packages`: what a user gets from the built packages, and from git, delivers a message.

use std::{fs, path::Path, process::Command};

use outbox_dev::{
    Sandbox,
    process::{Folder, Process, output},
    servers::Servers,
};

const PACKAGES: [&str; 3] = ["outbox-core", "outbox-lib", "outbox-relay"];
/// The workspace turns every feature on, which hides code that builds only with another feature.
const FEATURE_SETS: [(&str, &str); 5] = [
    ("outbox-lib", ""),
    ("outbox-lib", "diesel"),
    ("outbox-lib", "diesel-async"),
    ("outbox-lib", "sqlx"),
    ("outbox-relay", ""),
];
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn check() -> bool {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .canonicalize()
        .expect("the checkout");
    let (servers, folder) = (Servers::start(), Folder::create());
    let (outside, target) = (folder.path(), root.join("target/packages"));
    let cargo = |from: &Path, arguments: &[&str]| {
        println!("cargo {}", arguments.join(" "));
        output(
            Command::new("cargo")
                .args(arguments)
                .current_dir(from)
                .env("CARGO_TARGET_DIR", &target),
        )
    };
    for (package, features) in FEATURE_SETS {
        let lint = format!("clippy -p {package} --no-default-features --features={features}");
        let lint = Vec::from_iter(lint.split(' ').chain(["--", "-D", "warnings"]));
        cargo(&root, &lint);
    }
    let mut package = vec!["package", "--no-verify", "--allow-dirty"];
    package.extend(PACKAGES.iter().flat_map(|name| ["--package", name]));
    cargo(&root, &package);
    let [core, library, relay] = PACKAGES.map(|name| {
        output(
            Command::new("tar")
                .arg("-xf")
                .arg(target.join(format!("package/{name}-{VERSION}.crate")))
                .current_dir(outside),
        );
        format!("{}/{name}-{VERSION}", outside.display())
    });
    // Each package asks the registry for those that it depends on.
    let patches = [("outbox-core", &core), ("outbox-lib", &library)]
        .map(|(name, path)| format!("patch.crates-io.{name}.path = {path:?}"));
    let url = format!("file://{}", root.display());
    for (dependency, source, patch) in [
        (
            format!("path = {library:?}"),
            vec![
                "--path",
                &relay,
                "--config",
                &patches[0],
                "--config",
                &patches[1],
            ],
            vec!["--config", &patches[0]],
        ),
        (
            format!("git = {url:?}"),
            vec!["outbox-relay", "--locked", "--git", &url],
            vec![],
        ),
    ] {
        cargo(
            outside,
            &[
                &["install", "--debug", "--force", "--root", "."],
                source.as_slice(),
            ]
            .concat(),
        );
        let manifest = format!(
            r#"package = {{ name = "newcomer", edition = "2024" }}
            bin = [{{ name = "newcomer", path = "main.rs" }}]
            [dependencies]
            diesel = {{ version = "2.4", features = ["postgres"] }}
            outbox-lib = {{ {dependency} }}
            serde = {{ version = "1", features = ["derive"] }}"#
        );
        let project = Folder::create();
        project.write("Cargo.toml", manifest);
        project.write(
            "main.rs",
            include_str!("../../../../examples/balance/src/main.rs"),
        );
        cargo(project.path(), &[&["build"], patch.as_slice()].concat());
        delivers(
            &servers,
            &outside.join("bin/outbox-relay"),
            &target.join("debug/newcomer"),
        );
        fs::remove_file(outside.join("bin/outbox-relay")).expect("to remove the relay");
    }
    true
}

fn delivers(servers: &Servers, relay: &Path, program: &Path) {
    let sandbox = Sandbox::empty(servers.addresses.clone(), "example");
    let settings = [
        ("DATABASE_URL", sandbox.database_url.as_str()),
        ("AMQP_URL", &sandbox.amqp_url),
        ("OUTBOX_HTTP", "127.0.0.1:0"),
    ];
    let relay = Process::spawn(
        Command::new(relay)
            .arg("run")
            .envs(settings)
            .current_dir("/"),
    );
    relay.wait_for_log("publishing");
    let client = sandbox.client();
    client.listen("ledger", "balance.changed");
    sandbox.run(include_str!("../../../../examples/balance/setup.sql"));
    output(Command::new(program).envs(settings));
    assert_eq!(client.get("ledger").text(), r#"{"id":1,"balance":100}"#);
    println!("It delivered the README's message.");
}
