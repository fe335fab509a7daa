//! The demo, and a short run of each soak.

use outbox_dev::process::{Process, program};

fn passes(arguments: &[&str]) {
    let mut run =
        Process::spawn_ending_with(program("outbox-dev").args(arguments), outbox_dev::process::Signal::SIGTERM);
    assert!(run.wait().success(), "{}", run.log());
}

#[test]
fn the_demo_checks_out() {
    passes(&["demo"]);
    passes(&["demo", "bank"]);
}

#[test]
fn a_short_run_of_each_soak_passes() {
    for soak in ["delivery", "sagas", "bank"] {
        passes(&["soak", soak, "--seconds", "15", "--nodes", "1", "--seed", "1"]);
    }
}
