//! A saga's history, as one line.

use outbox_dev::Sandbox;

pub fn story(orders: &Sandbox, order: i64) -> String {
    let lines = orders.value(&format!(
        "SELECT string_agg(CASE event WHEN 'sent again' THEN 'retried' WHEN 'stuck' THEN event
         ELSE concat_ws(' ', h.step, event) END, ' > ' ORDER BY ordinality)
         FROM outbox.saga s, outbox.history(id) WITH ORDINALITY h
         WHERE key = '{order}'
           AND event NOT IN ('began', 'undo began', 'compensating', 'failed', 'skipped', 'chosen')"
    ));
    lines.as_str().unwrap_or_default().into()
}
