//! The real barrier, in PostgreSQL, as a state machine whose moves are asked for once and
//! remembered.

use std::collections::HashMap;

use outbox_dev::Sandbox;

const SAGA: &str = "00000000-0000-0000-0000-000000000001";
const LONG_AGO: &str = "2000-01-01T00:00:00.000000Z";

/// Lets one command arrive, claims it, and ends it with `ending` if the barrier lets it run.
const HANDLE: &str = "
    CREATE FUNCTION handle(token text, headers jsonb, external boolean, ending text) RETURNS boolean
    LANGUAGE plpgsql AS $$
    DECLARE
        m outbox.inbox;
        ran boolean;
    BEGIN
        PERFORM outbox.receive('orders', NULL, 'c', '', '', NULL, NULL, headers,
            jsonb_build_object('correlation_id', token, 'reply_to', 'q'), '')
        WHERE token IS NOT NULL;
        UPDATE outbox.inbox SET claim = gen_random_uuid(), run_at = 'infinity'
        WHERE id = (SELECT max(id) FROM outbox.inbox
            WHERE claim IS NULL AND ((call).direction = 'undo-again') = (token IS NULL))
        RETURNING * INTO m;
        ran := outbox.begin_handling(m.id, m.claim, external);
        IF ran THEN
            EXECUTE format('SELECT %s FROM (SELECT $1, $2) m (id, claim)', ending)
            USING m.id, m.claim;
        END IF;
        -- One that was told to wait is still in the network, and can arrive again.
        DELETE FROM outbox.inbox WHERE claim IS NULL AND (call).direction <> 'undo-again';
        RETURN ran;
    END $$";

/// The replies of the last move, what tells the state apart, and the flags of a [`Node`].
const READ: &str = "jsonb_build_array(
    ARRAY(SELECT jsonb_build_array(call.direction = 'undo', call.generation, outcome = 'ok')
        FROM outbox.message, outbox.parse_call(properties ->> 'correlation_id') call,
            concat(headers ->> 'outbox-outcome') outcome
        WHERE outcome <> 'failed'),
    concat(
        ARRAY(SELECT concat_ws(' ', direction, state, generation, undone, attempt IS NULL,
            (saved_command).properties) FROM outbox.barrier ORDER BY 1),
        EXISTS (SELECT FROM outbox.released),
        (SELECT barrier_horizon > '2000-01-02' FROM outbox.service)),
    EXISTS (SELECT FROM outbox.inbox WHERE claim IS NOT NULL),
    EXISTS (SELECT FROM outbox.inbox WHERE claim IS NULL))";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A command arrives. If it runs, its handler succeeds or refuses in the same transaction.
    Handle {
        undo: bool,
        generation: u32,
        ok: bool,
    },
    /// A command arrives. If it runs, its handler defers its answer.
    Defer { undo: bool, generation: u32 },
    /// That answer is given.
    Answer {
        undo: bool,
        generation: u32,
        ok: bool,
    },
    /// A command arrives after its expiry.
    Expire { undo: bool, generation: u32 },
    /// The step arrives at an external handler.
    Open,
    /// The live external attempt records its result.
    Record { ok: bool },
    /// The live attempt's worker loses its claim.
    Vanish,
    /// An attempt that lost its claim records a success.
    LateOk,
    /// The undo that a late success asked for is handled.
    UndoAgain,
    /// The saga's release arrives.
    Release,
    /// Retention deletes whatever it may.
    Prune,
}

#[derive(Clone, Default)]
pub struct Moved {
    pub to: usize,
    pub ran: bool,
    /// Each is for an undo or not, has a generation, and is `ok` or else `refused`.
    pub replies: Vec<(bool, u32, bool)>,
}

#[derive(Clone, Default)]
pub struct Node {
    /// The statements that lead to it.
    script: String,
    pub live: bool,
    pub undo_owed: bool,
}

pub struct Barrier {
    sandbox: Sandbox,
    pub nodes: Vec<Node>,
    by_contents: HashMap<(String, bool, bool), usize>,
    moves: HashMap<(usize, Op), Moved>,
}

impl Barrier {
    pub fn new() -> Self {
        let sandbox = Sandbox::new("participant");
        sandbox.run(HANDLE);
        Self {
            sandbox,
            nodes: vec![Node::default()],
            by_contents: HashMap::new(),
            moves: HashMap::new(),
        }
    }

    pub fn step(&mut self, from: usize, op: Op) -> Moved {
        if let Some(moved) = self.moves.get(&(from, op)) {
            return moved.clone();
        }
        let (before, statement) = (&self.nodes[from].script, statement(op));
        self.sandbox
            .run(&format!("BEGIN; {before} DELETE FROM outbox.message"));
        let ran = self.sandbox.value(&statement) != false;
        let (replies, rows, live, undo_owed) =
            serde_json::from_value(self.sandbox.value(READ)).unwrap();
        self.sandbox.run("ROLLBACK");
        let script = format!("{before} {statement};");
        let to = *self
            .by_contents
            .entry((rows, live, undo_owed))
            .or_insert_with(|| {
                self.nodes.push(Node {
                    script,
                    live,
                    undo_owed,
                });
                self.nodes.len() - 1
            });
        self.moves
            .entry((from, op))
            .or_insert(Moved { to, ran, replies })
            .clone()
    }
}

/// It gives false if the barrier has stopped a command.
fn statement(op: Op) -> String {
    let token = |undo, generation| {
        format!(
            "'saga:{SAGA}:s:{}:{generation}'",
            if undo { "undo" } else { "do" }
        )
    };
    let ending = |ok| {
        if ok {
            "outbox.complete(id, claim)"
        } else {
            "outbox.refuse(id, claim, $$no$$)"
        }
    };
    let arrive = |token: String, header: &str, external: bool, ending: &str| {
        let headers = format!(
            r#"{{"outbox-saga-id": "", "outbox-first-sent": "{LONG_AGO}",
                "{header}": "{LONG_AGO}"}}"#
        );
        format!("SELECT handle({token}, '{headers}', {external}, '{ending}')")
    };
    let in_time = |token, external, ending| arrive(token, "unused", external, ending);
    let reply = |token: String, ok| {
        format!(
            "SELECT outbox.reply({token}, '{}')::text",
            if ok { "ok" } else { "refused" }
        )
    };
    match op {
        Op::Handle {
            undo,
            generation,
            ok,
        } => in_time(token(undo, generation), false, ending(ok)),
        Op::Defer { undo, generation } => {
            in_time(token(undo, generation), false, "outbox.defer(id, claim)")
        }
        Op::Answer {
            undo,
            generation,
            ok,
        } => reply(token(undo, generation), ok),
        Op::Expire { undo, generation } => arrive(
            token(undo, generation),
            "outbox-expires",
            false,
            ending(true),
        ),
        Op::Open => in_time(token(false, 0), true, "1"),
        Op::Record { ok } => format!(
            "SELECT {}::text FROM outbox.inbox WHERE claim IS NOT NULL",
            ending(ok)
        ),
        Op::Vanish => {
            "SELECT (outbox.remove_from_inbox(id)).id FROM outbox.inbox WHERE claim IS NOT NULL"
                .into()
        }
        Op::LateOk => reply(token(false, 0), true),
        Op::UndoAgain => in_time("NULL".into(), false, ending(true)),
        Op::Release => format!("SELECT outbox.release('{SAGA}')::text"),
        // With a time below zero, it takes the rows of this very transaction for old.
        Op::Prune => "SELECT outbox.prune('1 day', '-1 second', '1 day', 10)::text".into(),
    }
}
