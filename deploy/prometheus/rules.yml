# Alert rules for outbox-relay. docs/troubleshooting.md has an entry for each.
# Every relay of a service reports the same database, so the rules take the maximum.
groups:
  - name: outbox
    rules:
      # This feeds on itself, so a service stays known after its last relay has gone.
      # When you retire a service, put its name in place of "retired".
      - record: outbox_service:known
        expr: >
          group by (outbox_service) (outbox_relay_active)
          or last_over_time(outbox_service:known{outbox_service!~"retired"}[1d])
      - alert: OutboxSagaStuck
        expr: max by (outbox_service) (outbox_sagas{state="stuck"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.outbox_service }} has {{ $value }} stuck sagas. Next: outbox-relay saga list --state stuck"
      - alert: OutboxDeadLetters
        expr: max by (outbox_service) (outbox_dead_letters) - max by (outbox_service) (outbox_sagas{state="stuck"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.outbox_service }} has {{ $value }} dead letters. Next: outbox-relay dead summary"
      - alert: OutboxNoActiveRelay
        expr: max by (outbox_service) (outbox_relay_active) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No relay of {{ $labels.outbox_service }} is active. Next: outbox-relay doctor"
      - alert: OutboxRelayGone
        expr: outbox_service:known unless group by (outbox_service) (outbox_relay_active)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No relay of {{ $labels.outbox_service }} answers. Next: start outbox-relay run"
      - alert: OutboxBrokerUnreachable
        expr: max by (outbox_service) (outbox_broker_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The relay of {{ $labels.outbox_service }} cannot reach RabbitMQ. Next: outbox-relay doctor"
      - alert: OutboxDatabaseDown
        expr: max by (outbox_service) (outbox_database_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No relay of {{ $labels.outbox_service }} can read its database. Next: outbox-relay doctor"
      - alert: OutboxDutyFailing
        expr: max by (outbox_service, duty) (outbox_duty_failing_seconds) > 60
        labels: { severity: critical }
        annotations:
          summary: "The duty {{ $labels.duty }} of {{ $labels.outbox_service }} keeps failing. Next: outbox-relay status"
      # Whatever `status` finds wrong, and no other rule covers.
      - alert: OutboxTrouble
        expr: >
          max by (outbox_service, reason) (outbox_troubles{reason!~"no_relay|broker_unreachable|name_in_use|duty_failing|old_outbox|old_inbox|dead_letters|stuck_sagas|webhook_failing"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.outbox_service }} has the trouble {{ $labels.reason }}. Next: outbox-relay status"
      - alert: OutboxNameInUse
        expr: max by (outbox_service) (outbox_name_in_use) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Another database uses the name {{ $labels.outbox_service }}, so a relay waits. Next: outbox-relay status"
      - alert: OutboxOldOutbox
        expr: max by (outbox_service) (outbox_pending_oldest_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "Messages of {{ $labels.outbox_service }} have waited over 5 minutes to be published. Next: outbox-relay doctor"
      - alert: OutboxOldInbox
        expr: max by (outbox_service) (outbox_inbox_oldest_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "Messages for {{ $labels.outbox_service }} have waited over 5 minutes for a worker. Next: outbox-relay doctor"
      - alert: OutboxWebhookFailing
        expr: max by (outbox_service) (outbox_webhook_failing) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Alerts of {{ $labels.outbox_service }} do not get through to the webhook. Next: check OUTBOX_ALERT_URL"
