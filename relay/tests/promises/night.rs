//! 3 a.m.: 5,000 dead letters of three kinds and 200 stuck sagas, mended with no SQL of ours.

use std::{process::Command, thread, time::Duration};

use outbox_dev::{
    Sandbox,
    browser::Browser,
    http::{self, Webhook},
    process::{Folder, Process, free_port, is_installed, output},
    sandbox::HISTORY,
    shop::Orders,
    wait_for, wait_until,
};
use outbox_lib::Worker;
use serde_json::{Value, json};

use crate::{Working, record, start};

struct Night {
    _worker: Working,
    _processes: Vec<Process>,
    webhook: Webhook,
    orders: Sandbox,
    billing: Sandbox,
    _stock: Sandbox,
}

impl Night {
    fn falls() -> Self {
        outbox_dev::needs_a_broker();
        let (orders, webhook, shop) = (
            Sandbox::new("orders"),
            Webhook::start(),
            Orders::new("10min"),
        );
        let (stock, billing) = (orders.neighbour("stock"), orders.neighbour("billing"));
        let worker = start(Worker::new(orders.pool()).event(record));
        let mut processes = vec![
            stock.relay(),
            billing.relay(),
            stock.start("shop-stock", &[]),
            billing.start("shop-billing", &[]),
        ];
        processes[3].wait_for_log("ready");
        processes.extend([
            orders.relay_with(&[
                ("OUTBOX_MAX_ATTEMPTS", "1"),
                ("OUTBOX_ALERT_URL", &webhook.url),
            ]),
            shop.start(&orders),
        ]);
        billing.run("UPDATE printers SET jammed = true");
        (1..=200).for_each(|id| assert_eq!(shop.post(id, id % 100 + 1, "tea", 500), 202));
        orders.run(
            "SELECT count(outbox.enqueue('order.exported', jsonb_build_object('order', n),
             ordering_key => 'order:' || n % 3000)) FROM generate_series(1, 3040) n;
             SELECT count(outbox.enqueue('mail.receipt', jsonb_build_object('to',
                 'a@example.com', 'note', '<b>thanks</b>'), 'mail'))
                 FROM generate_series(1, 1500);
             SELECT count(outbox.enqueue('tick', n::text)) FROM generate_series(1, 500) n",
        );
        // Beside other tests this takes long, so only a stall may fail it. The sagas move side by
        // side, and have no dead letters until their last step.
        let progress = || (orders.count("outbox.dead_letter"), orders.count(HISTORY));
        while let before @ (..5200, _) = progress() {
            wait_until("the night to go on", || progress() != before);
            thread::sleep(Duration::from_millis(200));
        }
        assert_eq!(orders.count("outbox.dead_letter"), 5200);
        Self {
            _worker: worker,
            _processes: processes,
            webhook,
            orders,
            billing,
            _stock: stock,
        }
    }

    fn mend_the_causes(&self) {
        let client = self.orders.client();
        client
            .listen("exports", "order.exported")
            .exchange("mail", lapin::ExchangeKind::Fanout)
            .queue("mail")
            .bind("mail", "mail", "");
        self.orders.run("CREATE TABLE ticks (n bigint)");
        self.billing.run("UPDATE printers SET jammed = false");
    }

    fn is_over(&self, mails: u32) {
        self.orders
            .wait_for_count("orders WHERE status = 'approved'", 200);
        self.orders.wait_for_count("ticks", 500);
        let client = self.orders.client();
        wait_until("all to arrive", || {
            (client.depth("exports"), client.depth("mail")) == (3040, mails)
        });
        assert_eq!(self.billing.count("charges WHERE invoices = 1"), 200);
        assert!(
            self.orders
                .cli(&["status", "--check"])
                .contains("all is well")
        );
    }
}

#[test]
#[ignore = "part of --long"]
fn through_the_cli() {
    let night = Night::falls();
    let orders = &night.orders;
    night.webhook.wait_for("outbox-relay dead summary");
    assert!(
        !orders
            .command(&["status", "--check"])
            .output()
            .unwrap()
            .status
            .success()
    );
    let status = orders.cli(&["status"]);
    assert!(
        status.contains("dead summary")
            && status.contains("saga list --state stuck")
            && status.lines().count() < 24,
        "{status}"
    );
    let groups = orders.cli_json(&["dead", "summary"]);
    let brief = Vec::from_iter(
        groups
            .as_array()
            .unwrap()
            .iter()
            .map(|group| json!([group["reason"], group["count"], group["held"]])),
    );
    assert_eq!(
        json!(brief),
        json!([
            ["unroutable", 3000, 40],
            ["refused", 1500, 0],
            ["handler_failed", 500, 0],
            ["saga_stuck", 200, 0]
        ])
    );
    let saga = orders.cli_json(&["saga", "list", "--step", "invoice", "--key", "7"])[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        orders
            .cli(&["saga", "show", &saga])
            .contains("the invoice printer is jammed")
    );

    assert!(
        orders
            .cli(&["dead", "discard", "--reason", "refused", "--dry-run"])
            .contains("would discard, for good, 1500")
    );
    assert!(
        orders
            .cli(&["dead", "discard", "--older-than", "1h", "--yes"])
            .contains("Discarded 0")
    );
    assert!(
        orders
            .cli_error(&["dead", "discard", "--name", "", "--yes"])
            .contains("the filter name is empty")
    );
    assert!(
        orders
            .cli_error(&["dead", "replay", "--name", "tick"])
            .contains("--yes")
    );
    let rehearsal = orders.cli(&["saga", "cancel", "--all", "--dry-run"]);
    assert!(
        rehearsal.contains("pivot has been sent") && rehearsal.contains("would undo 0"),
        "{rehearsal}"
    );
    assert!(
        orders
            .cli_error(&["saga", "forget", &saga, "--dry-run"])
            .contains("has not ended")
    );
    assert!(
        orders
            .cli(&[
                "dead",
                "discard",
                "--group",
                "no queue is bound",
                "--dry-run"
            ])
            .contains(" 0 dead")
    );
    assert_eq!(orders.count("outbox.dead_letter"), 5200);

    night.mend_the_causes();
    let began = std::time::Instant::now();
    assert!(
        orders
            .cli(&[
                "dead",
                "replay",
                "--group",
                groups[2]["error"].as_str().unwrap(),
                "--limit",
                "20",
                "--rate",
                "40",
                "--yes"
            ])
            .contains("Replayed 20")
    );
    assert!(began.elapsed().as_millis() >= 400);
    orders.cli(&[
        "dead",
        "replay",
        "--all",
        "--yes",
        "--operator",
        "on call",
        "--why",
        "the queues are back",
    ]);
    orders.cli(&[
        "saga",
        "retry",
        "--name",
        "place_order",
        "--step",
        "invoice",
        "--yes",
    ]);
    night.is_over(1500);
    let audit = orders.cli_json(&["audit"]);
    assert_eq!(
        json!([
            audit[0]["count"],
            audit[1]["count"],
            audit[1]["who"],
            audit[1]["why"],
            audit[2]["count"]
        ]),
        json!([200, 4980, "on call", "the queues are back", 20])
    );
    assert!(audit[2]["targets"][0].as_str().unwrap().contains(" tick "));
    assert!(orders.cli(&["completions", "bash"]).contains("replay"));
}

pub fn console(sandbox: &Sandbox, settings: &[(&str, &str)]) -> (Process, String) {
    let address = format!("127.0.0.1:{}", free_port());
    let process = Process::spawn(
        sandbox
            .command(&["console", "--listen", &address])
            .envs(settings.iter().copied()),
    );
    process.wait_for_log("the console is at");
    (process, format!("http://{address}"))
}

#[test]
#[ignore = "part of --long"]
fn through_the_console() {
    let Some(browser) = Browser::start() else {
        return;
    };
    let night = Night::falls();
    let (_console, url) = console(&night.orders, &[]);
    let confirm = |label: &str| {
        browser.click(label);
        browser.type_in("//details[@open]//input[@name='why']", "night shift\n");
    };
    let look = |name: &str| {
        browser.emulate(390, 1300, "dark");
        assert_eq!(
            browser.evaluate("document.documentElement.scrollWidth"),
            390,
            "{name} fits a phone"
        );
        browser.screenshot(&format!("{name}-phone"));
        browser.emulate(1280, 960, "light");
        browser.screenshot(name);
    };
    browser.open(&format!("{url}/?span=10+min"));
    browser.sees("This needs a person");
    browser.sees("3,000");
    look("overview");

    browser.click("mail.receipt");
    browser.click("#");
    browser.sees("<b>thanks</b>");
    browser.sees("no exchange");
    look("dead-letter");
    confirm("Discard");
    browser.sees("Done for 1.");
    browser.type_in("//input[@name='q']", "7\n");
    browser.click("place_order 7");
    browser.sees("the invoice printer is jammed");
    assert_eq!(
        browser.evaluate(
            "[...document.querySelectorAll('.step:not(.undo)')].map(step => \
             step.classList[1]).join()"
        ),
        "done,done,done,stuck"
    );
    look("saga");

    night.mend_the_causes();
    confirm("Retry");
    browser.sees("retried");
    for (group, action, count) in [
        ("order.exported", "Replay all", "3,000"),
        ("mail.receipt", "Replay all", "1,499"),
        ("tick", "Replay all", "500"),
        ("place_order", "Retry all", "199"),
    ] {
        browser.open(&url);
        browser.click(group);
        confirm(action);
        browser.sees(&format!("Done for {count}."));
    }
    night.is_over(1499);
    browser.open(&url);
    browser.sees("All is well");
    browser.open(&format!("{url}/audit"));
    browser.sees("night shift");
}

#[test]
fn the_console_answers_only_its_own_pages_and_people() {
    let sandbox = Sandbox::new("orders");
    assert!(
        sandbox
            .cli_error(&["console", "--listen", "0.0.0.0:0"])
            .contains("needs a password")
    );
    let (_open, open) = console(&sandbox, &[]);
    let (_guarded, guarded) = console(
        &sandbox,
        &[
            ("OUTBOX_CONSOLE_PASSWORD", "pw"),
            ("OUTBOX_CONSOLE_READ_ONLY", "true"),
            ("OUTBOX_CONSOLE_HOSTS", "ops.test"),
        ],
    );
    let (form, login) = (
        ("content-type", "application/x-www-form-urlencoded"),
        ("authorization", "Basic YTpwdw=="),
    );
    let status = |method, url: &str, headers: &[(&str, &str)]| {
        http::request_with(
            method,
            &format!("{url}/dead"),
            headers,
            if method == "POST" {
                "action=replay"
            } else {
                ""
            },
        )
        .unwrap()
        .0
    };
    assert_eq!(
        [
            status("GET", &open, &[]),
            status("GET", &open, &[("host", "elsewhere.test")])
        ],
        [200, 403]
    );
    assert_eq!(
        [
            &[form][..],
            &[form, ("origin", "http://elsewhere.test")],
            &[form, ("origin", &open)]
        ]
        .map(|headers| status("POST", &open, headers)),
        [403, 403, 303]
    );
    assert_eq!(
        [
            &[][..],
            &[("authorization", "Basic YTp4")],
            &[login],
            &[login, ("host", "ops.test")]
        ]
        .map(|headers| status("GET", &guarded, headers)),
        [401, 401, 200, 200]
    );
    assert_eq!(
        status("POST", &guarded, &[form, login, ("origin", &guarded)]),
        403
    );
}

#[test]
fn prometheus_scrapes_the_relay_and_a_shipped_rule_fires_for_a_stuck_saga() {
    if !is_installed("promtool") {
        return;
    }
    let deploy = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
    output(Command::new("promtool").args([
        "test",
        "rules",
        &format!("{deploy}/prometheus/rules.test.yml"),
    ]));

    let (sandbox, folder, shop) = (
        Sandbox::new("orders"),
        Folder::create(),
        Orders::new("10min"),
    );
    let [relay, prometheus] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let _processes = (
        sandbox.relay_with(&[("OUTBOX_HTTP", &relay), ("OUTBOX_MAX_ATTEMPTS", "1")]),
        shop.start(&sandbox),
    );
    let settings = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{deploy}/prometheus/rules.yml")],
        "scrape_configs": [{"job_name": "relay", "static_configs": [{"targets": [relay]}]}],
    });
    folder.write("prometheus.yml", settings.to_string());
    let _prometheus = Process::spawn(Command::new("prometheus").current_dir(folder.path()).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={prometheus}"),
    ]));
    // Nobody plays stock, so even the undo fails.
    assert_eq!(shop.post(1, 1, "tea", 500), 202);
    let ask = |query: &str| {
        let url = url::Url::parse_with_params(
            &format!("http://{prometheus}/api/v1/query"),
            [("query", query)],
        )
        .unwrap();
        serde_json::from_str::<Value>(&http::request("GET", url.as_str(), "").ok()?.1).ok()?["data"]
            ["result"]
            .get(0)
            .cloned()
    };
    assert_eq!(
        wait_for("the alert", || ask(
            "ALERTS{alertstate='firing', alertname='OutboxSagaStuck'}"
        ))["metric"]["outbox_service"],
        "orders"
    );

    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(format!("{deploy}/grafana/dashboard.json")).unwrap())
            .unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$service", "orders")
            .replace("$__rate_interval", "1m");
        wait_for(&query, || ask(&query));
    }
}
