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
        format!("{prelude} pub fn f(worker: Worker) {{ let _ = {body}; }}"),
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
    String::from_utf8_lossy(&output.stderr)
        .lines()
        .next()
        .unwrap_or_default()
        .into()
}

#[test]
fn the_compiler_names_the_mistake() {
    let saga = r#"Saga::<Order>::named("s")"#;
    let (ship, refund) = ("|o| Ship { order: o.id }", "|o| Refund { order: o.id }");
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
            format!(r#"{saga}.step("a", {ship}).on_reply(|o, reply| o.receipt = reply)"#),
            "mismatched types",
        ),
        (
            "worker.command(|_, _: Charge, _| Ok(7_u8))".into(),
            "this handler answers `u8`, but its command's `Reply` is `Receipt`",
        ),
    ] {
        let said = complaint(&body);
        assert!(
            said.contains(words) && said.is_empty() == words.is_empty(),
            "{body}\n{said}"
        );
    }
}
