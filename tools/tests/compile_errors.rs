//! Mistakes that must not compile, and what the compiler says of each.

use std::{env, fs, path::Path, process::Command};

use outbox_dev::process::Folder;

/// The newest build of a library, beside this test.
fn library(deps: &Path, name: &str) -> String {
    let files = fs::read_dir(deps).unwrap().flatten().filter(|file| {
        let file = file.file_name().into_string().unwrap();
        file.starts_with(&format!("lib{name}-")) && file.ends_with(".rlib")
    });
    format!(
        "{name}={}",
        files
            .max_by_key(|file| file.metadata().unwrap().modified().unwrap())
            .unwrap()
            .path()
            .display()
    )
}

fn complaint(body: &str) -> String {
    let (exe, folder) = (env::current_exe().unwrap(), Folder::create());
    let deps = exe.parent().unwrap();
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
        &library(deps, "shop"),
    ]);
    let output = rustc
        .arg("-L")
        .arg(deps)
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
            "expected `Chosen<Order>`",
        ),
        (
            format!(
                r#"{saga}.repeat("a", |again| again.step("b", {ship})).until(|_| true).finish()"#
            ),
            "RepeatUntil",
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
