//! The manual's examples that are not Rust doctests.

use std::{fs, path::Path};

use outbox_dev::{
    Sandbox,
    process::{output, program},
};

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

#[test]
fn the_readmes_program_is_the_balance_example_and_delivers_its_message() {
    assert!(read("README.md").contains(&read("examples/balance/src/main.rs")));
    let sandbox = Sandbox::new("example");
    sandbox.run(&read("examples/balance/setup.sql"));
    let _relay = sandbox.relay();
    output(program("balance").env("DATABASE_URL", &sandbox.database_url));
    sandbox.wait_for_count(
        r#"outbox.inbox WHERE payload = '{"id":1,"balance":100}'"#,
        1,
    );
}

#[test]
fn the_sql_examples_run() {
    let sandbox = Sandbox::new("example");
    for page in [
        "sending",
        "receiving",
        "listeners",
        "scheduling",
        "limits",
        "context",
    ] {
        let text = read(&format!("docs/{page}.md"));
        let blocks = Vec::from_iter(
            text.split("```")
                .filter_map(|block| block.strip_prefix("sql\n")),
        );
        assert!(!blocks.is_empty(), "{page}");
        blocks.iter().for_each(|block| sandbox.run(block));
    }
}

#[test]
fn every_setting_is_documented() {
    let (help, page) = (
        output(program("outbox-relay").args(["run", "--help"])),
        read("docs/configuration.md"),
    );
    for variable in help
        .split("[env: ")
        .skip(1)
        .filter_map(|rest| rest.split(['=', ']']).next())
    {
        assert!(page.contains(&format!("`{variable}`")), "{variable}");
    }
}

#[test]
fn every_alert_has_a_troubleshooting_entry() {
    let (page, advice, rules) = (
        read("docs/troubleshooting.md"),
        read("relay/src/advice.rs"),
        read("deploy/prometheus/rules.yml"),
    );
    let reasons = advice
        .lines()
        .filter_map(|line| Some(line.trim().strip_prefix('"')?.split_once("\" =>")?.0));
    for alert in reasons.chain(
        rules
            .lines()
            .filter_map(|line| line.trim().strip_prefix("- alert: ")),
    ) {
        assert!(page.contains(&format!("`{alert}`")), "{alert}");
    }
}
