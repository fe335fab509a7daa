//! The real barrier, in PostgreSQL, as a state machine whose moves are asked for once and
//! remembered.

use std::collections::HashMap;

use outbox_dev::Sandbox;

const STEP: &str = "saga:00000000-0000-0000-0000-000000000001:s";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A command arrives. If it runs, its handler succeeds or refuses in the same transaction.
    Handle {
        undo: bool,
        generation: u32,
        ok: bool,
    },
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
    path: Vec<Op>,
    pub live: bool,
    pub undo_owed: bool,
}

pub struct Barrier {
    sandbox: Sandbox,
    pub nodes: Vec<Node>,
    by_contents: HashMap<String, usize>,
    moves: HashMap<(usize, Op), Moved>,
}

impl Barrier {
    pub fn new() -> Self {
        Self {
            sandbox: Sandbox::new("participant"),
            nodes: vec![Node::default()],
            by_contents: HashMap::new(),
            moves: HashMap::new(),
        }
    }

    pub fn step(&mut self, from: usize, op: Op) -> Moved {
        if let Some(moved) = self.moves.get(&(from, op)) {
            return moved.clone();
        }
        let path = [&self.nodes[from].path[..], &[op]].concat();
        self.sandbox.run("BEGIN");
        let ran = path
            .iter()
            .map(|op| self.perform(*op))
            .collect::<Vec<_>>()
            .pop()
            .unwrap();
        let replies = serde_json::from_value(self.sandbox.column(
            "SELECT jsonb_build_array(call.direction = 'undo', call.generation, outcome = 'ok')
             FROM outbox.message, outbox.parse_call(properties ->> 'correlation_id') call,
                 concat(headers ->> 'outbox-outcome') outcome
             WHERE outcome <> 'failed'",
        ));
        let rows = self.sandbox.column(
            "SELECT concat_ws(' ', direction, state, generation, undone, attempt IS NULL,
             (saved_command).properties) FROM outbox.barrier ORDER BY 1",
        );
        let live = self.sandbox.count("outbox.inbox WHERE claim IS NOT NULL") > 0;
        let undo_owed = self.sandbox.count("outbox.inbox WHERE claim IS NULL") > 0;
        self.sandbox.run("ROLLBACK");
        let to = *self
            .by_contents
            .entry(format!("{rows} {live} {undo_owed}"))
            .or_insert_with(|| {
                self.nodes.push(Node {
                    path,
                    live,
                    undo_owed,
                });
                self.nodes.len() - 1
            });
        self.moves
            .entry((from, op))
            .or_insert(Moved {
                to,
                ran,
                replies: replies.unwrap(),
            })
            .clone()
    }

    fn perform(&self, op: Op) -> bool {
        let ending = |ok| {
            if ok {
                "outbox.complete(id, claim)"
            } else {
                "outbox.refuse(id, claim, 'no')"
            }
        };
        let arrive = |direction: &str, generation: u32| {
            self.sandbox.run(&format!(
                "SELECT outbox.receive('orders', NULL, 'c', '', '', NULL, NULL,
                 '{{\"outbox-saga-id\": \"\"}}',
                    '{{\"correlation_id\": \"{STEP}:{direction}:{generation}\", \"reply_to\": \"q\"}}', '')"
            ));
        };
        let claim = |which: &str, external: bool, ending: &str| {
            let claimed = self.sandbox.value(&format!(
                "SELECT max(id) FROM outbox.inbox WHERE claim IS NULL
                 AND (call).direction {which} '%again%'"
            ));
            self.sandbox.run(&format!(
                "UPDATE outbox.inbox SET claim = gen_random_uuid(), run_at = 'infinity'
                 WHERE id = {claimed}"
            ));
            let row =
                format!("(SELECT id, claim FROM outbox.inbox WHERE id = {claimed} OFFSET 0) i");
            let ran = self.sandbox.value(&format!(
                "SELECT outbox.begin_handling(id, claim, {external}) FROM {row}"
            )) == true;
            if ran {
                self.sandbox.run(&format!("SELECT {ending} FROM {row}"));
            }
            // One that was told to wait is still in the network, and can arrive again.
            self.sandbox.run(
                "DELETE FROM outbox.inbox WHERE claim IS NULL
                 AND (call).direction NOT LIKE '%again%'",
            );
            ran
        };
        self.sandbox.run("DELETE FROM outbox.message");
        match op {
            Op::Handle {
                undo,
                generation,
                ok,
            } => {
                arrive(if undo { "undo" } else { "do" }, generation);
                return claim("NOT LIKE", false, ending(ok));
            }
            Op::Open => {
                arrive("do", 0);
                return claim("NOT LIKE", true, "1");
            }
            Op::UndoAgain => return claim("LIKE", false, ending(true)),
            Op::Record { ok } => self.sandbox.run(&format!(
                "SELECT {} FROM outbox.inbox WHERE claim IS NOT NULL",
                ending(ok)
            )),
            Op::Vanish => self
                .sandbox
                .run("DELETE FROM outbox.inbox WHERE claim IS NOT NULL"),
            Op::LateOk => self
                .sandbox
                .run(&format!("SELECT outbox.reply('{STEP}:do:0')")),
        }
        true
    }
}
