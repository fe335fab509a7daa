# promtool test rules rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: a healthy active relay and its standby raise nothing
    interval: 1m
    input_series:
      - { series: 'outbox_relay_active{outbox_service="orders",instance="a"}', values: 1+0x30 }
      - { series: 'outbox_relay_active{outbox_service="orders",instance="b"}', values: 0+0x30 }
      - { series: 'outbox_broker_up{outbox_service="orders"}', values: 1+0x30 }
      - { series: 'outbox_dead_letters{outbox_service="orders"}', values: 0+0x30 }
      - { series: 'outbox_sagas{outbox_service="orders",state="stuck"}', values: 0+0x30 }
      - { series: 'outbox_sagas{outbox_service="orders",state="running"}', values: 9+0x30 }
      - { series: 'outbox_pending_oldest_seconds{outbox_service="orders"}', values: 2+0x30 }
    alert_rule_test:
      - { alertname: OutboxSagaStuck, eval_time: 25m, exp_alerts: [] }
      - { alertname: OutboxDeadLetters, eval_time: 25m, exp_alerts: [] }
      - { alertname: OutboxNoActiveRelay, eval_time: 25m, exp_alerts: [] }
      - { alertname: OutboxRelayGone, eval_time: 25m, exp_alerts: [] }
      - { alertname: OutboxBrokerUnreachable, eval_time: 25m, exp_alerts: [] }
      - { alertname: OutboxOldOutbox, eval_time: 25m, exp_alerts: [] }
      - { alertname: OutboxOldInbox, eval_time: 25m, exp_alerts: [] }
  - name: each trouble raises its alert once
    interval: 1m
    input_series:
      - { series: 'outbox_relay_active{outbox_service="orders"}', values: 0+0x30 }
      - { series: 'outbox_relay_active{outbox_service="billing"}', values: 1+0x15 }
      - { series: 'outbox_broker_up{outbox_service="orders"}', values: 0+0x30 }
      - { series: 'outbox_dead_letters{outbox_service="orders",instance="a"}', values: 5+0x30 }
      - { series: 'outbox_dead_letters{outbox_service="orders",instance="b"}', values: 5+0x30 }
      - { series: 'outbox_sagas{outbox_service="orders",state="stuck"}', values: 2+0x30 }
      - { series: 'outbox_pending_oldest_seconds{outbox_service="orders"}', values: 0+60x30 }
      - { series: 'outbox_webhook_failing{outbox_service="orders"}', values: 1+0x30 }
      - { series: 'outbox_inbox_oldest_seconds{outbox_service="orders"}', values: 0+60x30 }
    alert_rule_test:
      - alertname: OutboxSagaStuck
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: orders }
            exp_annotations: { summary: "orders has 2 stuck sagas. Next: outbox-relay saga list --state stuck" }
      - alertname: OutboxDeadLetters
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: orders }
            exp_annotations: { summary: "orders has 3 dead letters. Next: outbox-relay dead summary" }
      - alertname: OutboxNoActiveRelay
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: orders }
            exp_annotations: { summary: "No relay of orders is active. Next: outbox-relay doctor" }
      - alertname: OutboxRelayGone
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: billing }
            exp_annotations: { summary: "No relay of billing answers. Next: start outbox-relay run" }
      - alertname: OutboxBrokerUnreachable
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: orders }
            exp_annotations: { summary: "The relay of orders cannot reach RabbitMQ. Next: outbox-relay doctor" }
      - alertname: OutboxOldOutbox
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, outbox_service: orders }
            exp_annotations: { summary: "Messages of orders have waited over 5 minutes to be published. Next: outbox-relay doctor" }
      - alertname: OutboxOldInbox
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, outbox_service: orders }
            exp_annotations: { summary: "Messages for orders have waited over 5 minutes for a worker. Next: outbox-relay doctor" }
      - alertname: OutboxWebhookFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, outbox_service: orders }
            exp_annotations: { summary: "Alerts of orders do not get through to the webhook. Next: check OUTBOX_ALERT_URL" }
  - name: a relay that has gone stays gone
    interval: 1m
    input_series:
      - { series: 'outbox_relay_active{outbox_service="billing"}', values: 1+0x5 }
    alert_rule_test:
      - alertname: OutboxRelayGone
        eval_time: 3d
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: billing }
            exp_annotations: { summary: "No relay of billing answers. Next: start outbox-relay run" }
  - name: a failing duty, a lost database and any other trouble raise an alert
    interval: 1m
    input_series:
      - { series: 'outbox_duty_failing_seconds{outbox_service="orders",duty="consume"}', values: 0+60x10 }
      - { series: 'outbox_duty_failing_seconds{outbox_service="orders",duty="publish"}', values: 3+0x10 }
      - { series: 'outbox_database_up{outbox_service="stock"}', values: 0+0x10 }
      - { series: 'outbox_troubles{outbox_service="orders",reason="inbox_full"}', values: 1+0x10 }
      - { series: 'outbox_troubles{outbox_service="orders",reason="duty_failing"}', values: 1+0x10 }
    alert_rule_test:
      - alertname: OutboxDutyFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: orders, duty: consume }
            exp_annotations: { summary: "The duty consume of orders keeps failing. Next: outbox-relay status" }
      - alertname: OutboxDatabaseDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: stock }
            exp_annotations: { summary: "No relay of stock can read its database. Next: outbox-relay doctor" }
      - alertname: OutboxTrouble
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, outbox_service: orders, reason: inbox_full }
            exp_annotations: { summary: "orders has the trouble inbox_full. Next: outbox-relay status" }
