//! What each trouble means and what to do about it, for alerts, `status` and the console alike.

/// What is wrong, and the next step. `ID` stands for a saga's id.
pub fn about(reason: &str) -> (&'static str, &'static str) {
    match reason {
        "no_relay" => (
            "No relay is active, so nothing moves",
            "start `outbox-relay run`",
        ),
        "broker_unreachable" => ("The relay cannot reach RabbitMQ", "outbox-relay doctor"),
        "name_in_use" => (
            "Another consumer has the service's queue, so this relay does not consume, publish or \
             fire timers",
            "stop the other database's relay; or, if this database is the copy, give it its own \
             AMQP_URL",
        ),
        "outdated_worker" => (
            "Messages wait for a worker that the schema no longer serves",
            "upgrade the service",
        ),
        "old_outbox" => (
            "Messages have waited long to be published",
            "outbox-relay doctor",
        ),
        "old_inbox" => (
            "Messages have waited long for a worker",
            "check that the service runs, then outbox-relay doctor",
        ),
        "duty_failing" => ("A duty of the relay keeps failing", "outbox-relay doctor"),
        "unchecked" => (
            "A check could not run, so work may have stopped",
            "outbox-relay doctor",
        ),
        "inbox_full" => (
            "The inbox is full, so new messages stay in the broker's queue",
            "add workers, or raise OUTBOX_MAX_INBOX",
        ),
        "handler_overdue" => (
            "A handler has run past its timeout, and cannot be cancelled",
            "restart that service, and give the handler's calls a timeout",
        ),
        "late_timers" => (
            "Sagas' deadlines have long passed, and have not fired",
            "outbox-relay doctor",
        ),
        "neighbour_unreachable" => (
            "This service cannot exchange messages with another in its database",
            "grant the services rights on each other's schemas, \
             and run all relays with --no-broker",
        ),
        "failing_schedule" => (
            "A schedule cannot send its message",
            "save it again without that fault, or remove it with outbox.unschedule",
        ),
        "late_schedule" => (
            "A schedule's tick has long passed, and has not fired",
            "outbox-relay doctor",
        ),
        "clock_jumped" => (
            "The database's clock has jumped, so timers go by the old time for 2 minutes",
            "check the time on the database's host",
        ),
        "still_bound" => (
            "A subscription has ended, but the relay may not unbind it",
            "remove that binding of the service's queue in RabbitMQ",
        ),
        "text_escaped" => (
            "A message had text that the database's encoding lacks, and was stored with it \
             percent-encoded",
            "move to a UTF8 database",
        ),
        "dead_letters" => (
            "Dead letters wait for a person",
            "outbox-relay dead summary",
        ),
        "stuck_sagas" => (
            "Stuck sagas wait for a person",
            "outbox-relay saga list --state stuck",
        ),
        "old_lock" => (
            "A saga has held a lock for over 15 minutes",
            "outbox-relay lock list",
        ),
        "undecodable_saga" => (
            "A worker cannot decode a saga's data",
            "outbox-relay status shows the error: mend the code, or roll the deploy back",
        ),
        "unserved_plan" => (
            "Unfinished sagas have no live worker",
            "start a worker that registers that version",
        ),
        "webhook_failing" => (
            "Alerts do not get through to the webhook",
            "check OUTBOX_ALERT_URL; the relay's log has the error",
        ),
        "saga_stuck" => ("Sagas got stuck", "outbox-relay saga show ID"),
        "saga_delayed" => (
            "Sagas are held up by an unsent command or an unread reply",
            "outbox-relay status",
        ),
        "saga_contradicted" => (
            "A reply contradicts what a person resolved",
            "outbox-relay saga show ID",
        ),
        "late_success" => (
            "A step succeeded after it was undone or refused",
            "check that its effect has been reversed",
        ),
        _ => ("Messages became dead letters", "outbox-relay dead summary"),
    }
}
