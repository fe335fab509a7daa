"""The shop's stock service, through SQL alone. It needs DATABASE_URL, and a relay beside it.

The schema's functions give it the inbox and the barrier: each command takes effect once, and never
after its undo.
"""
import json
import os
import time
from typing import Any

import psycopg

TABLES = "CREATE TABLE IF NOT EXISTS reservations (order_id bigint PRIMARY KEY, sku text NOT NULL)"


class Refused(Exception):
    """A business no."""


def reserve(db: psycopg.Connection, command: dict[str, Any]) -> None:
    db.execute("INSERT INTO reservations VALUES (%(order)s, %(sku)s)", command)


def release(db: psycopg.Connection, command: dict[str, Any]) -> None:
    db.execute("DELETE FROM reservations WHERE order_id = %(order)s", command)


def ship(db: psycopg.Connection, command: dict[str, Any]) -> None:
    if db.execute("SELECT FROM reservations WHERE order_id = %(order)s AND sku = 'piano'", command).rowcount:
        raise Refused("no courier takes a piano")
    db.execute(
        "SELECT outbox.enqueue('order.shipped', %s::json, ordering_key => %s, mandatory => false)",
        [json.dumps({"order": command["order"]}), f"order:{command['order']}"],
    )


HANDLERS = {"stock.reserve": reserve, "stock.release": release, "stock.ship": ship}


def handle_next(db: psycopg.Connection) -> bool:
    """Returns whether there was a message."""
    claim_one = "SELECT id, claim, name, payload FROM outbox.claim(%s, protocol => 2)"
    claimed = db.execute(claim_one, [list(HANDLERS)]).fetchone()
    if claimed is None:
        return False
    row, claim, name, payload = claimed
    try:
        with db.transaction():
            if db.execute("SELECT outbox.begin_handling(%s, %s)", [row, claim]).fetchone() == (True,):
                HANDLERS[name](db, json.loads(payload))
                db.execute("SELECT outbox.complete(%s, %s)", [row, claim])
    except Refused as refusal:
        db.execute("SELECT outbox.refuse(%s, %s, %s)", [row, claim, str(refusal)])
    except (psycopg.Error, KeyError, TypeError, ValueError) as error:
        db.execute("SELECT outbox.fail(%s, %s, %s)", [row, claim, repr(error)])
    return True


# Each statement outside `transaction` commits by itself, as a claim must.
with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
    connection.execute(TABLES)
    while True:
        if not handle_next(connection):
            time.sleep(0.02)
