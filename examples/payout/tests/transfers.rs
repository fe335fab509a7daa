use outbox_dev::{Sandbox, http, process::free_port, wait_for};
use serde_json::json;

#[test]
fn a_transfer_is_paid_once_or_given_back() {
    let sandbox = Sandbox::new("payout");
    let provider = sandbox.neighbour("provider");
    let [ours, theirs] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let addresses = [("PAYOUT_HTTP", ours.as_str()), ("PROVIDER_HTTP", theirs.as_str())];
    let _processes =
        (sandbox.relay(), sandbox.start("payout", &addresses), provider.start("payout-provider", &addresses));
    let transfer = |id: i64, cents: i64| {
        let body = json!({"id": id, "account": 1, "cents": cents}).to_string();
        wait_for("the transfer to end", || {
            http::request("POST", &format!("http://{ours}/transfers"), &body).ok().filter(|(status, _)| *status != 202)
        })
    };
    assert_eq!([transfer(1, 500), transfer(1, 500)], [(200, "p-1".to_owned()), (200, "p-1".to_owned())]);
    assert_eq!(transfer(2, 113), (402, "pay was refused: the provider declined it".into()));
    assert_eq!(transfer(3, 9_000_000), (402, "debit was refused: not enough money".into()));
    provider.wait_for_count("payments WHERE notices = 2", 2);
    assert_eq!(
        (sandbox.value("SELECT cents FROM accounts WHERE id = 1"), provider.count("payments WHERE paid")),
        (json!(999_500), 1)
    );
}
