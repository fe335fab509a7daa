//! What each choice of features makes a service compile.

use std::process::Command;

use outbox_dev::process::output;

/// The names of all crates that a package is built from.
fn crates(package: &str, features: Option<&str>) -> Vec<String> {
    let mut tree = Command::new("cargo");
    tree.args(["tree", "--offline", "--edges", "no-dev", "--prefix", "none"])
        .args(["--package", package]);
    if let Some(features) = features {
        tree.args(["--no-default-features", "--features", features]);
    }
    let lines = output(&mut tree);
    let names = lines.lines().filter_map(|line| line.split(' ').next());
    names.map(String::from).collect()
}

#[test]
fn a_service_compiles_only_its_own_driver() {
    let watched = ["diesel", "lapin", "pq-sys", "sqlx", "tokio"];
    for (package, features, expected) in [
        ("outbox-lib", None, &["diesel", "pq-sys"][..]),
        ("outbox-lib", Some(""), &[]),
        ("outbox-lib", Some("sqlx"), &["sqlx", "tokio"]),
        ("outbox-lib", Some("diesel-async"), &["diesel", "tokio"]),
        ("marketplace-orders", None, &["sqlx", "tokio"]),
    ] {
        let crates = crates(package, features);
        let found = watched
            .into_iter()
            .filter(|name| crates.iter().any(|other| other == name));
        assert_eq!(
            Vec::from_iter(found),
            expected,
            "{package} with {features:?}"
        );
    }
}
