//! The test kit. The examples' own tests show the rest of it.

use std::time::Duration;

use outbox_dev::{
    Sandbox,
    drivers::{AnyWorker, Conn, DefineEachOnAny, DefineOnAny, HooksOnAny, SagaOnAny, wait},
    on_each_driver,
};
use outbox_lib::{
    BoxError, Command, Context, DieselAsync, Error, Message, Saga, Sqlx,
    saga::State,
    testing::{AsyncKit, Broken, Kit},
};
use tokio::task::block_in_place;

use super::{children::Pay, sagas::Do, steps::DAY};
use crate::Tick;

on_each_driver!(
    the_databases_recorded_name_makes_no_difference,
    a_handler_that_panics_fails_the_run,
    each_handler_ends_as_if_it_had_committed,
    every_fault_is_tried_on_local_steps_and_hooks,
);

enum AnyKit<'a> {
    Diesel(Kit<'a>),
    DieselAsync(AsyncKit<'a, DieselAsync>),
    Sqlx(AsyncKit<'a, Sqlx>),
}

/// Makes the same call on any kit, and waits for it.
macro_rules! call {
    ($kit:ident.$($call:tt)*) => {
        match $kit {
            AnyKit::Diesel(kit) => kit.$($call)*,
            AnyKit::DieselAsync(kit) => wait(kit.$($call)*),
            AnyKit::Sqlx(kit) => wait(kit.$($call)*),
        }
    };
}

impl<'a> AnyKit<'a> {
    fn new(conn: &'a mut Conn, worker: AnyWorker) -> Self {
        match (conn, worker) {
            (Conn::Diesel(held), AnyWorker::Diesel(worker)) => {
                Self::Diesel(Kit::new((**held).borrow_mut(), worker).unwrap())
            }
            (Conn::DieselAsync(held), AnyWorker::DieselAsync(worker)) => {
                Self::DieselAsync(wait(AsyncKit::new((**held).borrow_mut(), worker)).unwrap())
            }
            (Conn::Sqlx(held), AnyWorker::Sqlx(worker)) => {
                Self::Sqlx(wait(AsyncKit::new((**held).borrow_mut(), worker)).unwrap())
            }
            _ => unreachable!("both are of the current driver"),
        }
    }

    fn conn(&mut self) -> Conn<'_> {
        match self {
            Self::Diesel(kit) => kit.conn().into(),
            Self::DieselAsync(kit) => kit.conn().into(),
            Self::Sqlx(kit) => kit.conn().into(),
        }
    }

    fn try_faults_with<Case: Sync>(
        &mut self,
        cases: &[Case],
        start: impl Fn(&mut Conn, &Case) -> Result<String, Error>,
        invariant: impl Fn(&mut Conn, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        macro_rules! in_place {
            ($kit:ident) => {
                wait($kit.try_faults_with(
                    cases,
                    async |c, case| block_in_place(|| start(&mut c.into(), case)),
                    async |c, _, state| block_in_place(|| invariant(&mut c.into(), state)),
                ))
            };
        }
        match self {
            Self::Diesel(kit) => kit.try_faults_with(
                cases,
                |c, case| start(&mut c.into(), case),
                |c, _, state| invariant(&mut c.into(), state),
            ),
            Self::DieselAsync(kit) => in_place!(kit),
            Self::Sqlx(kit) => in_place!(kit),
        }
    }

    fn try_faults(
        &mut self,
        start: impl Fn(&mut Conn) -> Result<String, Error>,
        invariant: impl Fn(&mut Conn, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        self.try_faults_with(&[()], |conn, ()| start(conn), invariant)
    }
}

fn the_databases_recorded_name_makes_no_difference() {
    let minute = Duration::from_secs(60);
    let saga = Saga::<i64>::named("trip")
        .step("a", |_| Do("a".into()))
        .on_reply(|n, reply| *n = reply);
    let saga = saga.timeout(minute).finish();
    for name in ["orders", Do::SERVICE] {
        let sandbox = Sandbox::new(name);
        let conn = &mut sandbox.conn();
        let kit = &mut AnyKit::new(conn, sandbox.worker().saga(&saga));
        saga.start_on(&mut kit.conn(), 1, &0).unwrap();
        call!(kit.advance(minute)).unwrap();
        assert_eq!(
            call!(kit.sent::<Do>()).unwrap().len(),
            2,
            "{name}: it was sent again"
        );
        call!(kit.reply::<Do>(&7)).unwrap();
        let ended = saga.get_on(&mut kit.conn(), 1).unwrap();
        assert_eq!((ended.state, ended.data), (State::Completed, 7), "{name}");

        let broken = kit
            .try_faults(|conn| saga.start_on(conn, 2, &0), |_, _| Ok(()))
            .unwrap_err();
        assert!(
            broken.to_string().contains("the kit has no handler for do"),
            "{name}: {broken}"
        );
    }
}

fn a_handler_that_panics_fails_the_run() {
    let sandbox = Sandbox::new("orders");
    let conn = &mut sandbox.conn();
    let nested_runtime = |_: Tick, _: &Context| {
        let runtime = || {
            tokio::runtime::Builder::new_current_thread()
                .build()
                .unwrap()
        };
        let (outer, inner) = (runtime(), runtime());
        outer.block_on(async { inner.block_on(async { Ok(()) }) })
    };
    let kit = &mut AnyKit::new(conn, sandbox.worker().external_event(nested_runtime));
    kit.conn().enqueue(Tick(1).outgoing()).unwrap();
    let error = call!(kit.run()).unwrap_err().to_string();
    assert!(
        error.starts_with("the handler of tick panicked: Cannot start a runtime"),
        "{error}"
    );
    assert_eq!(
        call!(kit.errors()).unwrap().len(),
        1,
        "the attempt is recorded all the same"
    );
}

fn each_handler_ends_as_if_it_had_committed() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE SCHEMA own; CREATE TABLE own.seats (n int UNIQUE INITIALLY DEFERRED)");
    let handler = |conn: &mut Conn, Tick(n), _: &Context| {
        Ok(conn.run(match n {
            1 => "SET LOCAL app.tenant = 1; SET LOCAL search_path = public",
            2 => "INSERT INTO seats VALUES (current_setting('app.tenant')::int)",
            3 => "INSERT INTO seats VALUES (3), (3)",
            _ => "INSERT INTO seats VALUES (3), (3); DELETE FROM seats",
        })?)
    };
    let conn = &mut sandbox.conn();
    conn.transaction(|conn| {
        conn.run("SET search_path = own")?;
        let kit = &mut AnyKit::new(conn, sandbox.worker().event(handler));
        for n in 1..=4 {
            kit.conn().enqueue(Tick(n).outgoing())?;
            call!(kit.run())?;
        }
        let mut errors = call!(kit.errors())?;
        errors.sort();
        assert!(
            matches!(&errors[..], [deferred, no_tenant]
                if deferred.contains("unique") && no_tenant.contains("integer")),
            "{errors:?}"
        );
        Ok(())
    })
    .unwrap();
}

fn every_fault_is_tried_on_local_steps_and_hooks() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE TABLE till (cents int); INSERT INTO till VALUES (0)");
    let add =
        |conn: &mut Conn, cents: i64| conn.run(&format!("UPDATE till SET cents = cents + {cents}"));
    let tries = |version: u16, refund: i64| {
        let saga = Saga::<i64>::named("trip")
            .version(version)
            .local_any("pay", move |conn, _| Ok(add(conn, 5)?));
        let saga = saga
            .undo_local_any(move |conn, _| Ok(add(conn, -refund)?))
            .retries(1);
        let saga = saga.on_completed_any(move |conn, _| add(conn, 100));
        let conn = &mut sandbox.conn();
        AnyKit::new(conn, sandbox.worker().saga(&saga)).try_faults(
            |conn| saga.start_on(conn, 1, &0),
            |conn, state| {
                let cents = if state == State::Completed { 105 } else { 0 };
                Ok(conn.run(&format!("SELECT 1 / (cents = {cents})::int FROM till"))?)
            },
        )
    };
    assert!(tries(1, 5).unwrap() > 8);
    let report = tries(2, 4).unwrap_err().to_string();
    assert!(
        report.contains("schedule: pay succeeds just before the saga is cancelled")
            && report.contains("pay: undone"),
        "{report}"
    );
    assert_eq!(sandbox.count("outbox.saga"), 0);
}

#[test]
fn every_branch_item_and_child_gets_its_faults() {
    let sandbox = Sandbox::new("bank");
    sandbox.run("CREATE TABLE taken (what text)");
    // Each place takes something. The `forgetful` one gives
    // nothing back.
    let tries = |forgetful: &'static str, cases: &[i64]| {
        let take = |conn: &mut Conn, what: &str| {
            Ok(conn.run(&format!("INSERT INTO taken VALUES ('{what}')"))?)
        };
        let give = move |conn: &mut Conn, what: &str| {
            Ok(conn.run(&format!(
                "DELETE FROM taken WHERE what = '{what}' AND what <> '{forgetful}'"
            ))?)
        };
        macro_rules! place {
            ($steps:expr, $what:literal) => {
                $steps
                    .local_any("take", move |conn, _| take(conn, $what))
                    .undo_local_any(move |conn, _| give(conn, $what))
                    .retries(0)
            };
        }
        let child = place!(
            Saga::<i64>::named("payment").started_by(|Pay(n)| n, |n| *n),
            "child"
        );
        let saga = Saga::<i64>::named("trip").choose("way", |by| {
            by.when(
                "items",
                |n| *n == 1,
                |then| {
                    then.for_each(
                        "all",
                        |_| vec![0, 1],
                        |each| {
                            each.local_any("take", move |conn, _, n| {
                                take(conn, &format!("item {n}"))
                            })
                            .undo_local_any(move |conn, _, n| give(conn, &format!("item {n}")))
                        },
                    )
                    .at_once(1)
                },
            )
            .when(
                "child",
                |n| *n == 2,
                |then| then.child("pay", |n| Pay(*n)).retries(1),
            )
            .otherwise("wait", |then| {
                then.first_of("race", |race| {
                    race.signal::<Tick>(|then| then)
                        .after(DAY, |then| place!(then, "timer"))
                })
            })
        });
        let saga = saga.sleep("last", DAY);
        let conn = &mut sandbox.conn();
        AnyKit::new(conn, sandbox.worker().saga(&saga).saga(&child)).try_faults_with(
            cases,
            |conn, case| {
                let id = saga.start_on(conn, 1, case)?;
                (*case == 3)
                    .then(|| saga.signal_on(conn, 1, &Tick(1)))
                    .transpose()
                    .map(|_| id)
            },
            |conn, state| match state {
                State::Completed => Ok(()),
                _ => Ok(conn.run("SELECT 1 / (count(*) = 0)::int FROM taken")?),
            },
        )
    };
    tries("", &[1, 2, 3]).unwrap();
    for (forgetful, cases, words) in [
        (
            "item 1",
            &[1, 2, 3][..],
            "schedule: way.items.all[1].take succeeds just before",
        ),
        (
            "child",
            &[1, 2, 3],
            "schedule: way.child.pay/take succeeds just",
        ),
        (
            "timer",
            &[1, 2, 3],
            "schedule: way.wait.race gets no signal, and way.wait.race.after.take succeeds just",
        ),
        (
            "",
            &[3],
            "no run has reached way.child, way.items, way.items.all[].take:",
        ),
    ] {
        let report = tries(forgetful, cases).unwrap_err().to_string();
        assert!(report.contains(words), "{report}");
    }
}
