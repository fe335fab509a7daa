//! The demo, and a short run of two soaks.

use outbox_dev::process::{Process, program};

fn passes(arguments: &[&str]) {
    let mut run = Process::spawn_ending_with(
        program("outbox-dev").args(arguments),
        outbox_dev::process::Signal::SIGTERM,
    );
    assert!(run.wait().success(), "{}", run.log());
}

#[test]
fn the_demos_check_out() {
    for example in ["shop", "marketplace", "bank"] {
        passes(&["demo", example]);
    }
}

fn soak(which: &[&str]) {
    passes(
        &[
            &["soak", "--seconds", "15", "--nodes", "1", "--seed", "1"],
            which,
        ]
        .concat(),
    );
}

#[test]
#[ignore = "part of --long"]
fn a_short_soak_of_delivery_passes() {
    soak(&["delivery"]);
}

#[test]
#[ignore = "part of --long"]
fn a_short_soak_of_the_marketplace_with_no_broker_passes() {
    soak(&["marketplace", "--count", "0", "--no-broker"]);
}
