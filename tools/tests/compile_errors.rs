//! Mistakes that must not compile, and what the compiler says of each.

use std::{fs, path::PathBuf, process::Command};

use outbox_dev::process::{Folder, build_folder};

/// Cargo gives each build of each package a folder of its own.
fn outputs() -> Vec<PathBuf> {
    let inside = |folder: PathBuf| {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    let builds = inside(build_folder().join("build")).flat_map(inside);
    builds.map(|build| build.join("out")).collect()
}

/// The newest build of the shop's library.
fn shop(outputs: &[PathBuf]) -> PathBuf {
    let files = outputs
        .iter()
        .filter_map(|folder| fs::read_dir(folder).ok())
        .flatten()
        .flatten();
    let libraries = files.filter(|file| {
        let name = file.file_name().into_string().unwrap();
        name.starts_with("libshop-") && name.ends_with(".rlib")
    });
    libraries
        .max_by_key(|file| file.metadata().unwrap().modified().unwrap())
        .unwrap()
        .path()
}

fn complaint(body: &str) -> String {
    let (outputs, folder) = (outputs(), Folder::create());
    let prelude = "use shop::{messages::*, orders::Order, outbox_lib::*};";
    let source = folder.write(
        "mistake.rs",
        format!("{prelude} pub fn f(worker: Worker, on_sqlx: Worker<Sqlx>) {{ {body}; }}"),
    );
    let mut rustc = Command::new("rustc");
    rustc.args([
        "--edition=2024",
        "--crate-type=lib",
        "--emit=metadata",
        "-Awarnings",
        "--extern",
        &format!("shop={}", shop(&outputs).display()),
    ]);
    let output = rustc
        .args(
            outputs
                .iter()
                .map(|folder| format!("-Ldependency={}", folder.display())),
        )
        .arg("--out-dir")
        .arg(folder.path())
        .arg(source)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn the_compiler_names_the_mistake() {
    let saga = r#"Saga::<Order>::named("s")"#;
    let (ship, refund) = ("|o| Ship { order: o.id }", "|o| Refund { order: o.id }");
    let on_sqlx = |method: &str, arguments: &str, body: &str| {
        format!(
            "async fn h({arguments}) -> Result<(), Failure> {{ {body} Ok(()) }} on_sqlx.{method}(h)"
        )
    };
    for (body, words) in [
        (format!(r#"{saga}.step("a", {ship}).undo({refund})"#), ""),
        (
            format!(r#"{saga}.pivot("a", {ship}).undo({refund})"#),
            "only a step before the pivot can have an undo",
        ),
        (
            format!(r#"{saga}.pivot("a", {ship}).then("b", {ship}).undo({refund})"#),
            "only a step before the pivot can have an undo",
        ),
        (
            format!(r#"{saga}.pivot("a", {ship}).step("b", {ship})"#),
            "must come before the pivot",
        ),
        (
            format!(
                r#"{saga}.pivot("a", {ship}).choose("b", |by| by.otherwise("c", |then| then.then("d", {ship}).undo({refund})))"#
            ),
            "only a step before the pivot can have an undo",
        ),
        (
            format!(
                r#"{saga}.pivot("a", {ship}).for_each("b", |_| vec![1], |each| each.step("c", |o, _| Ship {{ order: o.id }}))"#
            ),
            "must come before the pivot",
        ),
        (
            format!(
                r#"{saga}.pivot("a", {ship}).first_of("b", |race| race.signal::<Ship>(|then| then.refuse("c")))"#
            ),
            "must come before the pivot",
        ),
        (
            format!(
                r#"{saga}.choose("a", |by| by.otherwise("b", |then| then.pivot("c", {ship})))"#
            ),
            "no method named `pivot`",
        ),
        (
            format!(r#"{saga}.choose("a", |by| by.when("b", |_| true, |then| then))"#),
            "expected `HasOtherwise<Order>`",
        ),
        (
            format!(
                r#"{saga}.repeat("a", |again| again.step("b", {ship})).until(|_| true).finish()"#
            ),
            "NeedsAtMost",
        ),
        (
            format!(r#"{saga}.step("a", {ship}).on_reply(|o, reply| o.receipt = reply)"#),
            "mismatched types",
        ),
        (
            "worker.command(|_, _: Charge, _| Ok(7_u8))".into(),
            "this handler answers `u8`, but its command's `Reply` is `Receipt`",
        ),
        (on_sqlx("external_command", "_: Ship", ""), ""),
        (
            on_sqlx("external_command", "_: Charge", ""),
            "this handler answers `()`, but its command's `Reply` is `Receipt`",
        ),
        (
            on_sqlx("command", "_: Ship", ""),
            "this is not a handler for a worker whose connection is",
        ),
        (
            on_sqlx("external_command", "_: Ship, _: &Context, _: &String", ""),
            "this is not an external handler for a worker whose state is `()`",
        ),
        (
            on_sqlx(
                "external_command",
                "_: Ship",
                "let _rc = std::rc::Rc::new(1); async {}.await;",
            ),
            "its future must be `Send`",
        ),
    ] {
        let said = complaint(&body);
        assert!(
            said.contains(words) && said.is_empty() == words.is_empty(),
            "{body}\n{said}"
        );
    }
}
