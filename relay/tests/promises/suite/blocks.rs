//! `for_each`, `choose` and `repeat`, their limits, and commands that choose their service.

use outbox_dev::{
    Sandbox,
    client::Received,
    drivers::{DefineEachOnAny, DefineOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Command, Message, Saga,
    saga::{State, Why},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    sagas::{Do, Stage, says},
    steps::{DAY, PATIENCE, named},
};
use crate::{Tick, start};

on_each_driver!(
    in_turn:
    items_run_a_few_at_once_and_a_refusal_undoes_all_that_may_have_run,
    nested_loops_keep_each_reply_with_its_item_and_undo_in_reverse,
    a_repeat_ends_on_its_condition_or_at_its_bound,
);

/// The next commands, in the order of their bodies.
fn expect_all<const N: usize>(stage: &Stage, bodies: [&str; N]) -> [Received; N] {
    let mut commands = bodies.map(|_| stage.client.get("plain"));
    commands.sort_by_key(Received::text);
    assert_eq!(commands.each_ref().map(Received::json), bodies);
    commands
}

/// The tree that `saga show` prints, with one space between its columns.
fn tree(sandbox: &Sandbox, id: &str) -> Vec<String> {
    let shown = sandbox.cli(&["saga", "show", id]);
    assert!(!shown.contains("skipped"), "{shown}");
    let rows = shown.split("\n\n").nth(1).unwrap().lines().skip(1);
    let indent = |row: &str| " ".repeat(row.len() - row.trim_start().len());
    rows.map(|row| indent(row) + &Vec::from_iter(row.split_whitespace()).join(" "))
        .collect()
}

fn items_run_a_few_at_once_and_a_refusal_undoes_all_that_may_have_run() {
    let saga = named()
        .step("first", says("first"))
        .undo(says("undo first"));
    let saga = saga.for_each(
        "lines",
        |_| vec![10, 11, 12, 13, 14],
        |each| {
            each.choose("kind", |by| {
                by.when(
                    "even",
                    |_, n| n % 2 == 0,
                    |then| {
                        then.step("take", |_, n| Do(format!("even {n}")))
                            .on_reply(|n, reply| *n = reply)
                            .undo(|_, n| Do(format!("undo even {n}")))
                    },
                )
                .otherwise("odd", |then| {
                    then.step("take", |_, n| Do(format!("odd {n}")))
                        .undo(|_, n| Do(format!("undo odd {n}")))
                })
            })
        },
    );
    let stage = Stage::new(saga.at_once(2).pivot("never", says("never")).finish());
    stage.answer(&["first"]);
    let [first, second] = expect_all(&stage, ["even 10", "odd 11"]);
    assert_eq!(
        second.correlation_id(),
        format!("saga:{}:lines[1].kind.odd.take:do:0", stage.id)
    );
    // The reply makes the item odd. Its branch has been chosen, and stays.
    stage.client.reply(&first, "ok", "7");
    stage
        .client
        .reply(&stage.expect("even 12"), "refused", "sold out");

    let undos = expect_all(&stage, ["undo even 7", "undo odd 11"]);
    undos
        .iter()
        .for_each(|undo| stage.client.reply(undo, "ok", "0"));
    stage.answer(&["undo first"]);
    let (step, reason) = ("lines[2].kind.even.take".into(), "sold out".into());
    assert_eq!(
        stage.reaches(State::Compensated).why,
        Some(Why::Refused { step, reason })
    );
    assert_eq!(stage.client.depth("plain"), 0);
    assert_eq!(
        tree(&stage.sandbox, &stage.id),
        [
            "first done, undo done do",
            "lines stopped for each of 5",
            "  [0] undone",
            "    kind done choose",
            "      even done",
            "        take done, undo done do",
            "  [1] undone",
            "    kind done choose",
            "      odd done",
            "        take unknown, undo done do",
            "  [2] refused",
            "    kind done choose",
            "      even done",
            "        take refused do",
            "  [3] ahead",
            "  [4] ahead",
            "never (pivot) ahead do",
        ]
    );
}

fn nested_loops_keep_each_reply_with_its_item_and_undo_in_reverse() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE TABLE done (seq serial, n bigint)");
    let saga = |version, at_once| {
        let tens = |data: &Vec<i64>| Vec::from_iter(data.iter().map(|n| (n * 10, 0)));
        let saga = named().version(version).for_each("outer", tens, |each| {
            each.for_each(
                "inner",
                |_, (ten, _)| vec![ten + 1, ten + 2],
                |each| {
                    each.local_any("add", |conn, _, n| {
                        Ok(conn
                            .run(&format!("INSERT INTO done (n) VALUES ({n})"))
                            .map(|()| n * 2)?)
                    })
                    .on_reply(|n, doubled| *n = doubled)
                    .undo_local_any(|conn, _, n| {
                        Ok(conn.run(&format!("INSERT INTO done (n) VALUES (-{n})"))?)
                    })
                },
            )
            .at_once(at_once)
            .on_reply(|(_, sum), doubled| *sum = doubled.iter().sum())
        });
        let saga = saga
            .at_once(at_once)
            .on_reply(|data, sums| *data = sums.iter().map(|(_, sum)| *sum).collect());
        saga.refuse("a pair")
            .only_if(|data| data.len() == 2)
            .finish()
    };
    let (serial, parallel) = (saga(1, 1), saga(2, 10));
    let _worker = start(sandbox.worker().saga(&serial).saga(&parallel));
    let run = |saga: &Saga<Vec<i64>>, data: Vec<i64>| {
        saga.start_on(&mut sandbox.conn(), data.len(), &data)
            .unwrap();
        saga.wait_on(&sandbox.any_pool(), data.len(), PATIENCE)
            .unwrap()
    };
    assert_eq!(run(&serial, vec![1, 2]).state, State::Compensated);
    assert_eq!(
        sandbox.column("SELECT n FROM done ORDER BY seq"),
        json!([11, 12, 21, 22, -44, -42, -24, -22])
    );
    assert_eq!(run(&serial, vec![]).state, State::Completed);

    let many = run(&parallel, (0..14).collect());
    assert_eq!(
        (many.state, many.data),
        (
            State::Completed,
            Vec::from_iter((0..14).map(|n| n * 40 + 6))
        )
    );
    assert_eq!(sandbox.count("done"), 8 + 28);
    assert!(tree(&sandbox, &many.id).contains(&"  […] done 4 more".into()));
    parallel.forget_on(&mut sandbox.conn(), 14).unwrap();
    assert_eq!(
        sandbox.count(&format!("outbox.saga_item WHERE saga_id = '{}'", many.id)),
        0
    );
}

fn a_repeat_ends_on_its_condition_or_at_its_bound() {
    let sandbox = Sandbox::new("orders");
    // The data is how many polls each of the two loops still needs.
    let saga = named()
        .repeat("early", |again| {
            again
                .external_any("poll", |_, _| Ok(()))
                .on_reply(|data, ()| data[0] -= 1)
        })
        .until(|data| data[0] == 0)
        .at_most(3)
        .local_any("pivot", |_, _| Ok(()))
        .as_pivot()
        .repeat("late", |again| {
            again
                .local_any("poll", |_, _| Ok(()))
                .on_reply(|data, ()| data[1] -= 1)
        })
        .until(|data| data[1] == 0)
        .at_most(2)
        .finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let (conn, pool) = (&mut sandbox.conn(), &sandbox.any_pool());
    let [enough, early, late] = [(1, [3, 2]), (2, [4, 1]), (3, [1, 3])].map(|(key, polls)| {
        saga.start_on(conn, key, &polls.into()).unwrap();
        saga.wait_on(pool, key, PATIENCE).unwrap()
    });
    assert_eq!((enough.state, enough.data), (State::Completed, vec![0, 0]));
    assert_eq!(
        (early.why, early.data),
        (
            Some(Why::OutOfIterations {
                step: "early".into()
            }),
            vec![1, 1]
        )
    );
    assert_eq!((late.state, late.data), (State::Stuck, vec![0, 1]));
    assert_eq!(
        sandbox.count("outbox.dead_letter WHERE error LIKE '%still false after 2 iteration%'"),
        1
    );
    saga.retry_on(conn, 3).unwrap();
    assert_eq!(
        saga.wait_on(pool, 3, PATIENCE).unwrap().state,
        State::Completed
    );
}

#[derive(Serialize, Deserialize)]
struct OnShard(i64);

impl Message for OnShard {
    const NAME: &str = "on_shard";
}

impl Command for OnShard {
    const SERVICE: &str = "shard";
    type Reply = i64;

    fn destination(&self) -> String {
        format!("shard-{}", self.0)
    }
}

#[test]
fn resends_the_undo_and_the_release_go_to_the_shard_that_the_step_chose() {
    let saga = named().step("first", says("first")).for_each(
        "parts",
        |_| vec![1, 2],
        |each| {
            each.step("write", |_, n| OnShard(*n))
                .on_reply(|n, reply| *n = reply)
                .undo(|_, n| OnShard(*n))
        },
    );
    let stage = Stage::new(saga.refuse("no").finish());
    let (client, shards) = (&stage.client, ["shard-1", "shard-2"]);
    shards
        .iter()
        .for_each(|shard| _ = client.queue(shard).bind(shard, "outbox.commands", shard));
    stage.answer(&["first"]);
    let first = shards.map(|shard| client.get(shard));
    stage.time_out();
    for (shard, first) in shards.iter().zip(&first) {
        assert_eq!(client.get(shard).correlation_id(), first.correlation_id());
    }
    // The replies would send each undo to a shard 9. The first also says that it holds locks.
    let locked = format!(
        "SELECT outbox.post_reply(outbox.parse_call('{}'), 'ok', '9', true)",
        first[0].correlation_id()
    );
    stage.sandbox.run(&locked);
    client.reply(&first[1], "ok", "9");
    for undo in shards.map(|shard| client.get(shard)) {
        assert_eq!(undo.text(), "9");
        client.reply(&undo, "ok", "0");
    }
    assert_eq!(client.get("shard-1").name(), "outbox.release");
    stage.reaches(State::Compensated);

    stage
        .sandbox
        .with_conn(|conn| OnShard(2).send(conn))
        .unwrap();
    while client.get("shard-2").name() != "on_shard" {}
}

#[test]
fn too_many_items_are_refused_at_the_start_or_when_their_turn_comes() {
    let sandbox = Sandbox::new("orders");
    let items = |data: &Vec<i64>| Vec::from_iter(0..data[0]);
    let first = named()
        .for_each("lines", items, |each| each.sleep("nap", DAY))
        .finish();
    let conn = &mut sandbox.conn();
    first.start_on(conn, 1, &vec![10_000]).unwrap();
    let error = first
        .start_on(conn, 2, &vec![10_001])
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("10001 items, over the limit of 10000"),
        "{error}"
    );

    let later = named().version(2).local_any("first", |_, _| Ok(()));
    let later = later
        .for_each("lines", items, |each| each.sleep("nap", DAY))
        .finish();
    let _worker = start(sandbox.worker().saga(&later));
    later.start_on(conn, 3, &vec![10_001]).unwrap();
    let why = later
        .wait_on(&sandbox.any_pool(), 3, PATIENCE)
        .unwrap()
        .why
        .unwrap()
        .to_string();
    assert!(
        why.starts_with("lines was refused: it has 10001 items"),
        "{why}"
    );
}

#[test]
fn mistakes_in_blocks_are_named() {
    let sandbox = Sandbox::new("orders");
    let each = || named().for_each("a", Vec::clone, |each| each.sleep("b", DAY));
    let repeat = || {
        named()
            .repeat("a", |again| again.sleep("b", DAY))
            .until(|_| true)
    };
    let four_loops = named().repeat("a", |a| {
        a.for_each("b", Vec::clone, |b| {
            b.for_each(
                "c",
                |data, _| data.clone(),
                |c| c.for_each("d", |data, _| data.clone(), |d| d.sleep("e", DAY)),
            )
        })
    });
    let wide = named().for_each("a", Vec::clone, |a| {
        a.for_each("b", |data, _| data.clone(), |b| b.sleep("c", DAY))
    });
    let long = "x".repeat(64);
    let deep = named().choose(&long, |by| {
        by.otherwise(&long, |then| then.sleep(&long, DAY))
    });
    for (saga, words) in [
        (
            named().for_each("a", Vec::clone, |each| each).finish(),
            "has no steps inside it",
        ),
        (each().at_once(0).finish(), "must be from 1 to 1000"),
        (
            each().undo(says("")).finish(),
            "give one to each step inside it",
        ),
        (each().timeout(DAY).finish(), "`timeout` would do nothing"),
        (
            each().alongside("c", says("")).finish(),
            "cannot run alongside",
        ),
        (each().as_pivot().finish(), "cannot be the pivot"),
        (repeat().at_most(0).finish(), "must be from 1 to 10000"),
        (repeat().at_most(10_001).finish(), "must be from 1 to 10000"),
        (
            four_loops.until(|_| true).at_most(1).finish(),
            "more than 3 loops",
        ),
        (wide.at_once(101).finish(), "could run 1010 times at once"),
        (deep.finish(), "more than 190 bytes"),
        (
            named()
                .first_of("a", |race| race.after(DAY, |then| then))
                .finish(),
            "waits for no signal",
        ),
        (
            named()
                .first_of("a", |race| {
                    race.signal::<Tick>(|then| then).signal::<Tick>(|then| then)
                })
                .finish(),
            "twice",
        ),
    ] {
        let error = saga
            .start_on(&mut sandbox.conn(), 1, &vec![])
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{words}: {error}");
    }
}
