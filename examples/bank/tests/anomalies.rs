use bank::anomalies::ANOMALIES;
use outbox_dev::{Sandbox, servers::Addresses};

#[test]
fn each_anomaly_shows_without_its_protection_and_not_with_it() {
    let sandbox = Sandbox::empty(Addresses::shared(), "bank");
    let play = |protected| ANOMALIES.map(|anomaly| anomaly.play(&mut sandbox.connect(), protected));
    assert_eq!(play(false), [1100, 1000, 1500]);
    assert_eq!(play(true), [1200, 1100, 1000]);
}
