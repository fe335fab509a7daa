//! The participant's side of P7, through the SQL functions that any language can call.

use outbox_dev::Sandbox;
use serde_json::json;

const STEP: &str = "saga:00000000-0000-0000-0000-000000000001:charge";

struct Participant(Sandbox);

impl Participant {
    fn new() -> Self {
        let sandbox = Sandbox::new("billing");
        sandbox.run("CREATE TABLE held (id bigint, claim uuid, label text)");
        Self(sandbox)
    }

    fn arrive_with(&self, call: &str, first_sent: &str, expires: &str) -> &Self {
        self.0.run(&format!(
            "SELECT outbox.receive('orders', gen_random_uuid()::text, 'c', 'outbox.commands',
             'billing', NULL, NULL,
                jsonb_build_object('outbox-saga-id', 's', 'outbox-first-sent',
                    outbox.rfc3339(now() + '{first_sent}'),
                    'outbox-expires', outbox.rfc3339(now() + '{expires}')),
                '{{\"correlation_id\": \"{STEP}:{call}\", \"reply_to\": \"outbox.orders\"}}', '')"
        ));
        self
    }

    fn arrive(&self, call: &str) -> &Self {
        self.arrive_with(call, "0", "1 hour")
    }

    /// Claims the waiting command, and ends with `ending` if the barrier lets it run. Returns
    /// whether it did.
    fn handle(&self, ending: &str) -> bool {
        self.0
            .run("UPDATE outbox.inbox SET run_at = now() WHERE claim IS NULL");
        self.0.count(&format!(
            "(SELECT outbox.{ending} FROM outbox.claim('{{c}}', protocol => 2)
             WHERE outbox.begin_handling(id, claim) OFFSET 0) ran"
        )) == 1
    }

    fn succeed(&self) -> bool {
        self.handle("complete(id, claim, '7')")
    }

    fn begin_external(&self) {
        self.0.run(
            "INSERT INTO held SELECT id, claim FROM outbox.claim('{c}', protocol => 2)
             WHERE outbox.begin_handling(id, claim, external => true)",
        );
        assert_eq!(self.0.count("held"), 1);
    }

    /// The replies sent since the last look.
    fn replies(&self) -> serde_json::Value {
        let replies = self.0.column(
            "SELECT concat_ws(' ', substring(properties ->> 'correlation_id'
             FROM 'charge:(.*)'), headers ->> 'outbox-outcome',
                CASE headers ->> 'outbox-outcome' WHEN 'ok' THEN encode(payload, 'escape') END)
                    FROM outbox.message ORDER BY position",
        );
        self.0.run("DELETE FROM outbox.message");
        replies
    }
}

#[test]
fn a_success_runs_once_and_its_reply_is_repeated_in_any_generation() {
    let p = Participant::new();
    assert_eq!(
        ["do:0", "do:0", "do:1", "undo:0", "undo:0"].map(|call| p.arrive(call).succeed()),
        [true, false, false, true, false]
    );
    assert_eq!(
        p.replies(),
        json!([
            "do:0 ok 7",
            "do:0 ok 7",
            "do:1 ok 7",
            "undo:0 ok 7",
            "undo:0 ok 7"
        ])
    );
}

#[test]
fn a_refusal_is_repeated_until_a_new_generation_and_an_older_one_never_runs() {
    let p = Participant::new();
    assert!(p.arrive("do:0").handle("refuse(id, claim, 'no')"));
    assert!(!p.arrive("do:0").succeed());
    assert!(p.arrive("do:2").handle("refuse(id, claim, 'no')"));
    assert!(!p.arrive("do:1").succeed());
    assert!(!p.arrive("undo:0").succeed(), "there is nothing to undo");
    assert_eq!(
        p.replies(),
        json!([
            "do:0 refused",
            "do:0 refused",
            "do:2 refused",
            "undo:0 ok null"
        ])
    );
}

#[test]
fn a_step_that_comes_after_its_undo_never_runs() {
    let p = Participant::new();
    assert_eq!(
        ["undo:0", "do:0"].map(|call| p.arrive(call).succeed()),
        [false, false]
    );
    assert_eq!(p.replies(), json!(["undo:0 ok null", "do:0 failed"]));
}

#[test]
fn an_expired_command_or_one_older_than_the_records_fails() {
    let p = Participant::new();
    assert!(!p.arrive_with("do:0", "0", "-1 second").succeed());
    p.0.run(
        "UPDATE outbox.barrier SET touched_at = '2000-01-01';
         SELECT outbox.prune('1 day', '1 day', '1 day', 10)",
    );
    assert_eq!(
        ["undo:0", "undo:0", "do:0"].map(|call| p.arrive_with(call, "-2 days", "1 hour").succeed()),
        [false; 3]
    );
    assert_eq!(
        p.replies(),
        json!([
            "do:0 failed",
            "undo:0 failed",
            "undo:0 failed",
            "do:0 failed"
        ])
    );
}

#[test]
fn running_out_of_attempts_answers_failed_and_makes_no_dead_letter() {
    let p = Participant::new();
    assert!(
        p.arrive("do:0")
            .handle("fail(id, claim, 'broken', max_attempts => 1)")
    );
    assert_eq!(
        (
            p.replies(),
            p.0.count("outbox.dead_letter"),
            p.0.count("outbox.inbox")
        ),
        (json!(["do:0 failed"]), 0, 0)
    );
}

#[test]
fn completing_a_command_without_the_barrier_is_refused() {
    let p = Participant::new();
    assert!(p.arrive("do:0").succeed());
    assert!(
        p.arrive("do:0")
            .0
            .try_run("SELECT outbox.complete(id, claim) FROM outbox.claim('{c}', protocol => 2)")
            .unwrap_err()
            .contains("outbox.begin")
    );
}

#[test]
fn an_undo_waits_for_a_live_attempt_and_runs_again_after_a_late_success() {
    let p = Participant::new();
    p.arrive("do:0").begin_external();
    assert!(!p.arrive("undo:0").succeed());
    assert_eq!((p.replies(), p.0.count("outbox.inbox")), (json!([]), 2));

    p.0.run("DELETE FROM outbox.inbox WHERE id IN (SELECT id FROM held)");
    assert!(
        p.succeed(),
        "the attempt is gone, and may have had its effect"
    );
    assert_eq!(
        p.0.value(&format!("SELECT outbox.reply('{STEP}:do:0', 'ok', '7')")),
        true
    );
    assert!(p.succeed(), "the undo runs again");
    assert_eq!(
        (p.replies(), p.0.column("SELECT reason FROM outbox.alert")),
        (json!(["undo:0 ok 7", "do:0 ok 7"]), json!(["late_success"]))
    );
}

#[test]
fn a_deferred_step_ignores_resends_and_takes_one_answer() {
    let p = Participant::new();
    assert!(p.arrive("do:0").handle("defer(id, claim)"));
    assert!(!p.arrive("do:0").succeed());
    assert_eq!(p.replies(), json!([]));
    let webhook = |outcome| {
        p.0.value(&format!(
            "SELECT outbox.reply('{STEP}:do:0', '{outcome}', '8')"
        ))
    };
    assert_eq!(
        [webhook("ok"), webhook("ok"), webhook("refused")],
        [true, false, false]
    );
    assert_eq!(p.replies(), json!(["do:0 ok 8"]));
    assert!(
        p.0.try_run("SELECT outbox.reply('made up')")
            .unwrap_err()
            .contains("token")
    );
}

#[test]
fn a_webhook_may_come_before_its_handler_has_deferred() {
    let p = Participant::new();
    p.arrive("do:0").begin_external();
    p.0.run(&format!(
        "SELECT outbox.reply('{STEP}:do:0', 'ok', '8'); SELECT outbox.defer(id, claim) FROM held"
    ));
    assert!(!p.arrive("do:0").succeed());
    assert_eq!(p.replies(), json!(["do:0 ok 8", "do:0 ok 8"]));
}
