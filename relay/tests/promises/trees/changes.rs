//! Old and new code, and data that has been repaired.

use outbox_dev::Sandbox;
use outbox_lib::{
    Context, Saga, Worker,
    saga::{Signal, State},
};
use serde::{Deserialize, Serialize};

use super::Go;
use crate::{
    Tick, start,
    suite::{
        children::Pay,
        steps::{PATIENCE, named},
    },
};

#[test]
fn data_that_an_external_step_cannot_decode_does_not_undo_the_saga() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("UPDATE outbox.service SET retry_base = '10 milliseconds', max_attempts = 2");
    let old = Saga::<String>::named("trip")
        .external("call", |_, _: &Context| Ok(()))
        .finish();
    let new = Saga::<i64>::named("trip")
        .external("call", |_, _: &Context| Ok(()))
        .finish();
    old.start(&mut sandbox.connect(), 1, &"text".into())
        .unwrap();
    let (_worker, _relay) = (start(sandbox.worker().saga(&new)), sandbox.relay());
    let ended = old.wait(&sandbox.pool(), 1, PATIENCE).unwrap();
    assert_eq!((ended.state, ended.why), (State::Stuck, None));
    assert_eq!(sandbox.count("outbox.barrier"), 0, "it has not been tried");

    sandbox.run("UPDATE outbox.saga SET data = '7'");
    new.retry(&mut sandbox.connect(), 1).unwrap();
    assert_eq!(
        new.wait(&sandbox.pool(), 1, PATIENCE).unwrap().state,
        State::Completed
    );
}

#[test]
fn a_loop_that_old_code_lists_keeps_the_fields_of_new_code() {
    #[derive(Clone, Serialize, Deserialize)]
    struct OldLine {
        id: i64,
    }
    #[derive(Clone, Serialize, Deserialize)]
    struct NewLine {
        id: i64,
        discount: Option<i64>,
    }
    macro_rules! release {
        ($line:ty) => {
            Saga::<Vec<$line>>::named("trip")
                .wait_for::<Go>("go")
                .for_each("lines", Vec::clone, |each| each.wait_for::<Tick>("scan"))
                .on_reply(|lines, done| *lines = done)
                .finish()
        };
    }
    let (old, new) = (release!(OldLine), release!(NewLine));
    let sandbox = Sandbox::new("orders");
    let conn = &mut sandbox.connect();
    let discount = Some(30);
    new.start(conn, 1, &vec![NewLine { id: 1, discount }])
        .unwrap();
    let worker = start(sandbox.worker().saga(&old));
    new.signal(conn, 1, &Go).unwrap();
    sandbox.wait_for_count("outbox.saga WHERE step = 'lines[0].scan'", 1);
    drop(worker);
    let _worker = start(sandbox.worker().saga(&new));
    new.signal(conn, 1, &Signal::new(&Tick(1)).for_item(0))
        .unwrap();
    let ended = new.wait(&sandbox.pool(), 1, PATIENCE).unwrap();
    assert_eq!(
        (ended.state, ended.data[0].discount),
        (State::Completed, discount)
    );
}

#[test]
fn the_check_fails_for_an_unfinished_child_whose_definition_has_lost_started_by() {
    let bank = Sandbox::new("bank");
    let child = Saga::<i64>::named("payment")
        .started_by(|Pay(n)| n, |n| *n)
        .wait_for::<Go>("go")
        .finish();
    let parent = named().child("pay", |_| Pay(1)).finish();
    let _worker = start(bank.worker().saga(&parent).saga(&child));
    parent.start(&mut bank.connect(), 1, &vec![]).unwrap();
    bank.wait_for_count("outbox.saga", 2);
    let new = Saga::<i64>::named("payment").wait_for::<Go>("go").finish();
    let checked = Worker::new(bank.pool()).saga(&new).check_sagas();
    assert!(checked.is_err(), "{checked:?}");
}

#[test]
fn a_lowered_at_most_stops_a_repeat_that_is_past_it() {
    let sandbox = Sandbox::new("orders");
    let release = |at_most| {
        named()
            .repeat("poll", |again| again.wait_for::<Tick>("tick"))
            .until(|_| false)
            .at_most(at_most)
            .finish()
    };
    let (old, new) = (release(100), release(3));
    let conn = &mut sandbox.connect();
    old.start(conn, 1, &vec![]).unwrap();
    let mut tick = |n| {
        old.signal(conn, 1, &Signal::new(&Tick(n)).with_id(n))
            .unwrap()
    };
    let worker = start(sandbox.worker().saga(&old));
    (0..3).for_each(&mut tick);
    sandbox.wait_for_count("outbox.saga WHERE step = 'poll[3].tick'", 1);
    drop(worker);
    let _worker = start(sandbox.worker().saga(&new));
    tick(3);
    let ended = new.wait(&sandbox.pool(), 1, PATIENCE).unwrap();
    assert_eq!(ended.state, State::Compensated, "at {:?}", ended.step);
}

#[test]
fn a_repair_by_hand_is_not_overwritten_from_a_workers_copy_of_large_data() {
    let sandbox = Sandbox::new("orders");
    let saga = named().for_each(
        "all",
        |_| vec![0],
        |each| each.local("a", |_, _, _| Ok(())).wait_for::<Go>("go"),
    );
    let saga = saga.on_reply(|data, _| data.push(1)).finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.connect();
    saga.start(conn, 1, &vec![0; 5000]).unwrap();
    sandbox.wait_for_count("outbox.saga WHERE step = 'all[0].go'", 1);
    sandbox.run("UPDATE outbox.saga SET data = replace(data, '[0', '[7')");
    saga.signal(conn, 1, &Signal::new(&Go).for_item(0)).unwrap();
    let data = saga.wait(&sandbox.pool(), 1, PATIENCE).unwrap().data;
    assert_eq!((data[0], data.len()), (7, 5001));
}

#[test]
fn the_check_fails_for_changed_steps_even_with_no_saga_left() {
    let sandbox = Sandbox::new("orders");
    drop(start(sandbox.worker().saga(&named().wait_for::<Go>("old"))));
    let checked = sandbox
        .worker()
        .saga(&named().wait_for::<Go>("new"))
        .check_sagas();
    assert!(checked.unwrap_err().to_string().contains(".version(2)"));
}
