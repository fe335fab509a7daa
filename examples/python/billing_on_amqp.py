"""The shop's billing service, on plain AMQP. It needs Python 3.11 and AMQP_URL, and no relay or PostgreSQL.

It keeps the barrier's rules itself, in the SQLite file BILLING_FILE, with its own writes.
"""
import json
import os
import sqlite3
from datetime import UTC, datetime
from typing import Any

import pika

db = sqlite3.connect(os.environ.get("BILLING_FILE", "billing.sqlite"))
db.executescript("""
    CREATE TABLE IF NOT EXISTS charges (order_id INTEGER PRIMARY KEY, cents INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS answers (call TEXT PRIMARY KEY, outcome TEXT NOT NULL, body TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS undone (step TEXT PRIMARY KEY);
""")


def act(name: str, step: str, command: dict[str, Any]) -> tuple[str, str]:
    """Returns the outcome and the reply's body."""
    if name == "billing.refund":
        db.execute("INSERT OR IGNORE INTO undone VALUES (?)", [step])
        db.execute("DELETE FROM charges WHERE order_id = :order", command)
    elif db.execute("SELECT 1 FROM undone WHERE step = ?", [step]).fetchone():
        return "failed", "the step came after its undo"
    elif name == "billing.charge":
        if command["cents"] > 100_000:
            return "refused", "over the limit"
        db.execute("INSERT INTO charges VALUES (:order, :cents)", command)
        return "ok", json.dumps({"receipt": f"r-{command['order']}"})
    return "ok", "null"


def answer(properties: pika.BasicProperties, body: bytes) -> tuple[str, str]:
    call, headers = properties.correlation_id, properties.headers
    with db:
        # A resend has the same correlation id, and gets the same answer.
        if earlier := db.execute("SELECT outcome, body FROM answers WHERE call = ?", [call]).fetchone():
            return earlier[0], earlier[1]
        if datetime.fromisoformat(headers["outbox-expires"]) < datetime.now(UTC):
            return "failed", "the command expired"
        outcome, reply = act(properties.type, f"{headers['outbox-saga-id']}:{headers['outbox-step']}", json.loads(body))
        db.execute("INSERT INTO answers VALUES (?, ?, ?)", [call, outcome, reply])
        return outcome, reply


channel = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])).channel()
channel.confirm_delivery()
channel.exchange_declare("outbox.commands", "direct", durable=True)
channel.queue_declare("billing", durable=True)
channel.queue_bind("billing", "outbox.commands", "billing")
print("ready", flush=True)
for delivery, properties, body in channel.consume("billing"):
    if properties.type in ("billing.charge", "billing.refund", "billing.invoice"):
        outcome, reply = answer(properties, body)
        about = pika.BasicProperties(
            correlation_id=properties.correlation_id, headers={"outbox-outcome": outcome}, delivery_mode=2
        )
        channel.basic_publish("", properties.reply_to, reply, about)
    channel.basic_ack(delivery.delivery_tag)
