//! The shop's saga, tested as a user would: with no broker, no relay and no sleeps.

use std::time::Duration;

use diesel::{connection::SimpleConnection, prelude::*};
use outbox_dev::{Sandbox, servers::Addresses};
use outbox_lib::{
    BoxError, Context, Error, Failure, Worker,
    saga::State,
    testing::{self, Broken, Kit},
};
use shop::{
    billing::{self, balances, charges},
    messages::*,
    orders::{self, Order},
    stock::{self, items},
};

const HOUR: Duration = Duration::from_secs(3600);

fn order() -> Order {
    Order {
        id: 1,
        customer: 1,
        sku: "tea".into(),
        cents: 500,
        receipt: None,
    }
}

fn in_test_transaction<T>(worker: Worker, test: impl FnOnce(&mut Kit) -> Result<T, BoxError>) -> T {
    let sandbox = Sandbox::empty(Addresses::shared(), "shop");
    sandbox.connect().test_transaction(|conn| {
        let mut kit = Kit::new(conn, worker)?;
        kit.conn()
            .batch_execute(&[orders::TABLES, stock::TABLES, billing::TABLES].join(";"))?;
        test(&mut kit)
    })
}

fn try_faults(with_billing: impl FnOnce(Worker) -> Worker) -> Result<usize, Broken> {
    let saga = orders::place_order(HOUR);
    in_test_transaction(
        with_billing(stock::handlers(testing::worker())).saga(&saga),
        |kit| {
            Ok(kit.try_faults(
                |conn| saga.start(conn, 1, &order()),
                |conn, state| {
                    let bought = i64::from(state == State::Completed);
                    assert_eq!(
                        balances::table
                            .find(1)
                            .select(balances::cents)
                            .first::<i64>(conn)?,
                        1_000_000 - 500 * bought
                    );
                    assert_eq!(
                        items::table
                            .find("tea")
                            .select(items::available)
                            .first::<i64>(conn)?,
                        1_000_000 - bought
                    );
                    Ok(())
                },
            ))
        },
    )
}

#[test]
fn money_and_stock_add_up_under_every_fault() {
    assert!(try_faults(billing::handlers).unwrap() > 4 * 8);
}

#[test]
fn a_bug_planted_in_the_refund_is_found() {
    fn forgetful_refund(
        conn: &mut PgConnection,
        command: Refund,
        _: &Context,
    ) -> Result<(), Failure> {
        diesel::delete(charges::table.find(command.order)).execute(conn)?;
        Ok(())
    }
    let broken = try_faults(|worker| {
        worker
            .command(billing::charge)
            .command(forgetful_refund)
            .command(billing::invoice)
    });
    let report = broken.unwrap_err().to_string();
    assert!(
        report.contains("schedule: charge has every reply dropped")
            && report.contains("charge: undone"),
        "{report}"
    );
}

#[test]
fn a_saga_that_cannot_succeed_even_with_no_fault_is_reported() {
    let broken = try_faults(|worker| {
        worker
            .command(|_, _: Charge, _| Err::<Receipt, _>("down".into()))
            .command(billing::refund)
    });
    assert!(
        broken
            .unwrap_err()
            .to_string()
            .contains("with no fault, the saga gives up")
    );
}

#[test]
fn a_test_can_play_the_participants_and_move_time() {
    let saga = orders::place_order(HOUR);
    in_test_transaction(testing::worker().saga(&saga), |kit| {
        orders::accept(kit.conn(), &saga, &order())?;
        assert_eq!(kit.sent::<Reserve>()?[0].sku, "tea");
        assert!(matches!(kit.reply::<Ship>(&()), Err(Error::Invalid(_))));
        kit.reply::<Reserve>(&())?;
        kit.advance(HOUR * 4 - Duration::from_secs(60))?;
        assert_eq!(
            (kit.sent::<Charge>()?.len(), kit.sent::<Refund>()?.len()),
            (4, 0)
        );
        kit.advance(Duration::from_secs(61))?;
        kit.reply::<Refund>(&())?;
        kit.refuse::<Release>("the shelf is gone")?;
        assert_eq!(saga.get(kit.conn(), 1)?.state, State::Stuck);
        assert!(kit.errors()?[0].contains("the shelf is gone"));
        Ok(())
    });
}
