//! Faults that last until they have raised their alert, and long enough to make a canary late.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use diesel::connection::SimpleConnection;
use lapin::types::AMQPValue;
use outbox_dev::{
    Sandbox,
    client::{table, text},
    drivers::AnyWorker,
    sandbox::pool,
    wait_until, wait_up_to,
};
use outbox_lib::{Message, Worker};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    canary::{ALERT_AGE, POSTED_WITHIN, PROMPT},
    chaos::Rig,
};

const LENGTH: Duration = PROMPT.saturating_add(Duration::from_secs(10));
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Lasting<'a> {
    pub sender: &'a Sandbox,
    pub receiver: &'a Sandbox,
}

#[derive(Serialize, Deserialize)]
struct Slow(i64);

impl Message for Slow {
    const NAME: &str = "slow";
}

impl Lasting<'_> {
    /// An alert is raised only when a trouble begins, so none of these faults' may be left from an
    /// earlier one. The load has troubles of its own, since some of its keys have long bursts.
    /// Returns how many posts there have been.
    fn wait_for_calm(&self, rig: &mut Rig) -> usize {
        let left = "outbox.trouble
            WHERE reason = 'broker_unreachable' OR name IN ('confirm', 'job', 'slow')";
        wait_up_to(PATIENCE, "earlier troubles to end", || {
            rig.revive();
            let troubles = [self.sender, self.receiver].map(|service| service.count(left));
            (troubles == [0, 0] && !rig.canary.is_recovering()).then_some(())
        });
        rig.canary.webhook.posts().len()
    }

    /// Waits for `status` and the webhook to tell of a fault that has just begun, and calls
    /// `meanwhile` again and again.
    fn expect_alert(
        rig: &mut Rig,
        (service, earlier_posts): (&Sandbox, usize),
        (reason, name): (&str, &str),
        mut meanwhile: impl FnMut(),
    ) {
        let began = Instant::now();
        let (mut was_shown, mut was_posted) = (false, false);
        while began.elapsed() < LENGTH
            || !(was_shown && was_posted) && began.elapsed() < ALERT_AGE + POSTED_WITHIN
        {
            meanwhile();
            rig.revive();
            thread::sleep(Duration::from_millis(500));
            if !was_shown {
                let status = service.command(&["status", "--check", "--json"]).output();
                let status = status.expect("the status");
                let report: Value = serde_json::from_slice(&status.stdout).unwrap_or_default();
                let is_it = |trouble: &Value| {
                    trouble["reason"] == reason && trouble["text"].to_string().contains(name)
                };
                was_shown = !status.status.success() && items(&report["troubles"]).any(is_it);
            }
            was_posted = rig.canary.webhook.posts()[earlier_posts..]
                .iter()
                .any(|post| {
                    let is_it = |alert: &Value| alert["reason"] == reason && alert["name"] == name;
                    post["service"] == service.service && items(&post["alerts"]).any(is_it)
                });
        }
        if !(was_shown && was_posted) {
            println!("{reason}: in status {was_shown}, posted {was_posted}");
            rig.missed_alerts += 1;
        }
    }

    fn send(&self, name: &str, count: u32, key: &str) {
        self.sender.run(&format!(
            "SELECT count(outbox.enqueue('{}', n::text, 'outbox.commands', {key},
                properties => jsonb_build_object('type', '{name}')))
             FROM generate_series(1, {count}) n",
            self.receiver.service
        ));
    }

    /// The queue has two members, so it cannot lose a node. Every other queue has three.
    pub fn lose_a_queues_majority(&self, rig: &mut Rig) {
        let (sender, posts) = (self.sender, self.wait_for_calm(rig));
        let arguments = table([
            ("x-queue-type", text("quorum")),
            ("x-quorum-initial-group-size", AMQPValue::LongInt(2)),
        ]);
        let name = format!("fragile{}", rig.random.u32(..));
        sender
            .client()
            .queue_with(&name, arguments)
            .bind(&name, "outbox.events", &name);
        let queue = format!("queues/{}/{name}", sender.host.name);
        let members = sender.host.manage("GET", &queue, json!({}))["members"].to_string();
        // The soak's own clients use the first node.
        let node = (1..rig.nodes.len()).find(|node| members.contains(&rig.nodes[*node].name()));
        let node = node.unwrap_or_else(|| panic!("no other node among the members {members}"));
        let mut sent = 0;
        let mut send = || {
            sender.run(&format!(
                "SELECT count(outbox.enqueue('{name}', n::text)) FROM generate_series(1, 200) n"
            ));
            sent += 200;
        };
        send();
        rig.nodes[node].crash();
        Self::expect_alert(rig, (sender, posts), ("duty_failing", "confirm"), send);
        rig.boot_node(node);
        wait_up_to(PATIENCE, "the queue to get its messages", || {
            (sender.client().depth(&name) >= sent && sender.count("outbox.parked") == 0)
                .then_some(())
        });
        sender.client().delete_queue(&name);
    }

    pub fn pause_a_sql_worker(&self, rig: &mut Rig) {
        let (receiver, posts) = (self.receiver, self.wait_for_calm(rig));
        let (waiting, claim) = (
            "outbox.inbox WHERE name = 'job'",
            "outbox.claim('{job}', protocol => 2)",
        );
        self.send("job", 1, "'paused'");
        receiver.wait_for_count(waiting, 1);
        receiver.run(&format!("SELECT {claim}"));
        let mut paused = receiver.hold(&format!(
            "BEGIN; SELECT outbox.complete(id, claim) FROM {waiting}"
        ));
        self.send("job", 1, "'paused'");
        Self::expect_alert(rig, (receiver, posts), ("old_inbox", "job"), || {});
        paused.batch_execute("COMMIT").expect("the worker's commit");
        wait_until("the next of its key", || {
            receiver.count(&format!("{claim}, outbox.complete(id, claim)")) == 1
        });
    }

    pub fn flood_a_slow_handler(&self, rig: &mut Rig) {
        let (receiver, posts) = (self.receiver, self.wait_for_calm(rig));
        let is_slow = Arc::new(AtomicBool::new(true));
        let still_slow = is_slow.clone();
        let worker = Worker::new(pool(&rig.service_url(receiver), 2)).threads(1);
        let worker = worker.event(move |_, _: Slow, _| {
            thread::sleep(Duration::from_millis(if still_slow.load(SeqCst) {
                100
            } else {
                0
            }));
            Ok(())
        });
        let _worker = AnyWorker::from(worker).start().expect("the slow worker");
        for _ in 0..20 {
            self.send(Slow::NAME, 2000, "NULL");
            thread::sleep(Duration::from_millis(500));
        }
        Self::expect_alert(rig, (receiver, posts), ("old_inbox", Slow::NAME), || {});
        is_slow.store(false, SeqCst);
        wait_up_to(PATIENCE, "the flood to drain", || {
            (receiver.count("outbox.inbox WHERE name = 'slow'") == 0).then_some(())
        });
    }

    pub fn lose_the_broker(&self, rig: &mut Rig) {
        let posts = self.wait_for_calm(rig);
        rig.outage(|rig| {
            rig.cut_broker_links();
            Self::expect_alert(rig, (self.sender, posts), ("broker_unreachable", ""), || {});
            rig.mend_links();
        });
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
