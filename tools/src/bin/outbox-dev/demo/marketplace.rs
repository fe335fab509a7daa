//! The marketplace's story.

use std::thread;

use outbox_dev::{
    Sandbox,
    marketplace::{Marketplace, START, order},
    process::{Process, output},
    servers::Servers,
    wait_until,
};

use super::story::story;

const CART: [(&str, i32); 3] = [("tea", 2), ("coffee", 1), ("portrait", 1)];
const PRICE: i64 = 2 * 300 + 500 + 9000;
const LARGE_CART: [(&str, i32); 1] = [("tea", 400)];
const LARGE_PRICE: i64 = 400 * 300;

struct Demo<'a> {
    market: &'a Marketplace,
    orders: &'a Sandbox,
    provider: &'a Sandbox,
}

pub fn run() -> bool {
    println!(
        "Starting PostgreSQL, RabbitMQ, two services with a relay each, and a payment provider."
    );
    let servers = Servers::start();
    let orders = Sandbox::empty(servers.addresses.clone(), "orders");
    let [warehouse, provider] = ["warehouse", "provider"].map(|name| orders.empty_neighbour(name));
    let market = Marketplace::new("10s", "1day");
    let start = |service: &Sandbox| {
        Process::spawn(
            market
                .command(&service.service)
                .env("DATABASE_URL", &service.database_url),
        )
    };
    let _programs = [&orders, &provider].map(start);
    let ready = || market.request("GET", "/readyz", "");
    let demo = Demo {
        market: &market,
        orders: &orders,
        provider: &provider,
    };

    println!("\n1. The orders service starts before its relay has made the schema.");
    wait_until("the service to listen", || ready().0 == 503);
    println!("   Its probe says: {}.", ready().1);
    let _relays = [&orders, &warehouse].map(Sandbox::relay);
    wait_until("the service to be ready", || ready().0 == 200);
    println!("   The relay starts, and the probe says: {}.", ready().1);

    println!("\n2. An order is cancelled while the warehouse is still down.");
    assert_eq!(market.place(&order(1, 1, &CART, None)).0, 202);
    println!("   With no result after 2 s, the request has got a 202.");
    assert_eq!(market.request("DELETE", "/orders/1", "").0, 202);
    let _warehouse = start(&warehouse);
    demo.is_rejected(1, "the saga was cancelled");

    println!(
        "\n3. A cart of three lines is paid from a wallet. It is placed twice, and completes once."
    );
    demo.pay_from_a_wallet();
    println!("\n4. A cart is paid by card.");
    demo.pay_by_card();
    println!("\n5. Three orders are refused, each by another step, and undone.");
    demo.refuse();
    println!("\n6. Three large orders wait for a reviewer.");
    demo.review();

    println!("\n7. Emails are paused while another order is placed.");
    demo.pause_emails();

    println!("\n8. It all adds up.");
    let spent = START
        - orders
            .value("SELECT cents FROM wallets WHERE customer = 1")
            .as_i64()
            .unwrap_or_default();
    assert_eq!(spent, PRICE + LARGE_PRICE);
    assert_eq!(
        provider.value("SELECT sum(cents) FROM payments WHERE paid AND NOT refunded"),
        PRICE
    );
    let teas = 2 + 2 + 400;
    assert_eq!(
        warehouse.value("SELECT available FROM items WHERE sku = 'tea'"),
        START - teas
    );
    warehouse.wait_for_count("outbox.lock", 0);
    println!(
        "   The wallet has paid {spent} cents, and the card {PRICE}. {teas} teas have left the shelf."
    );

    println!("\nAll as expected. Read next: examples/marketplace/README.md");
    true
}

impl Demo<'_> {
    fn is_rejected(&self, id: i64, why: &str) {
        let order = self.market.wait_for(id);
        assert_eq!([&order["status"], &order["note"]], ["rejected", why]);
        println!("   {}\n     Why: {why}.", story(self.orders, id));
    }

    /// Asserts that a request is turned down, and prints what it is told.
    fn is_too_late(&self, what: &str, method: &str, path: &str) {
        let (status, why) = self.market.request(method, path, "");
        assert_eq!(status, 409);
        println!("   {what} now gives {status}: {why}.");
    }

    fn pay_from_a_wallet(&self) {
        let cart = order(2, 1, &CART, None);
        let (status, first) = self.market.place(&cart);
        println!("   The request gets {status}: {first}.");
        assert_eq!(self.market.wait_for(2)["cents"], PRICE);
        let (status, again) = self.market.place(&cart);
        assert_eq!((status, &again["status"]), (200, &"approved".into()));
        println!("   {}", story(self.orders, 2));
        self.is_too_late("Cancelling it", "DELETE", "/orders/2");
    }

    fn pay_by_card(&self) {
        self.market.place(&order(3, 1, &CART, Some("good")));
        let order = self.market.wait_for(3);
        assert_eq!(order["note"], "p-3");
        self.provider
            .wait_for_count("payments WHERE paid AND notices = 2", 1);
        println!("   {}", story(self.orders, 3));
        println!("   The provider called its webhook twice. The order is now {order}.");
    }

    fn refuse(&self) {
        for (id, customer, sku, card, why) in [
            (
                4,
                1,
                "piano",
                None,
                "lines[1].reserve was refused: out of stock",
            ),
            (
                5,
                0,
                "honey",
                None,
                "payment.wallet.debit was refused: not enough money",
            ),
            (
                6,
                1,
                "honey",
                Some("declined"),
                "payment.card.charge was refused: the provider declined it",
            ),
        ] {
            self.market
                .place(&order(id, customer, &[("tea", 1), (sku, 1)], card));
            self.is_rejected(id, why);
        }
    }

    fn pause_emails(&self) {
        let (market, orders) = (self.market, self.orders);
        orders.wait_for_count("emails", 9);
        print!(
            "   {}",
            orders.cli(&["pause", "email", "--why", "a new template"])
        );
        market.place(&order(10, 1, &[("piano", 1)], None));
        market.wait_for(10);
        orders.wait_for_count("search_index WHERE order_id = 10", 1);
        assert_eq!(orders.count("emails"), 9);
        println!("   The other listeners have the order, and its email waits.");
        print!("   {}", orders.cli(&["resume", "email"]));
        orders.wait_for_count("emails WHERE request_id = 'request-' || order_id", 10);
        println!("   Each of the 10 emails has the id of the request that caused it.");
        assert_eq!(orders.cli_json(&["status"])["scheduled"], 0);
        println!("   Every order has ended, so every reminder has been withdrawn.");
        let schedules = orders.cli(&["schedules"]);
        assert!(schedules.contains("daily-sales"), "{schedules}");
        schedules.lines().for_each(|line| println!("     {line}"));
    }

    fn review(&self) {
        let (market, orders) = (self.market, self.orders);
        thread::scope(|scope| {
            for id in 7..=9 {
                scope.spawn(move || {
                    assert_eq!(market.place(&order(id, 1, &LARGE_CART, None)).0, 202)
                });
            }
        });
        orders.wait_for_count("outbox.saga WHERE step = 'review'", 3);
        let mut check = market.command("orders");
        let checked = output(check.arg("check").env("DATABASE_URL", &orders.database_url));
        assert!(checked.contains("all 3 unfinished"));
        println!("   A check before a deploy says: {}", checked.trim());

        println!("   The first is approved.");
        assert_eq!(market.request("POST", "/orders/7/approval", "").0, 202);
        assert_eq!(market.wait_for(7)["cents"], LARGE_PRICE);
        let id = orders.value("SELECT id FROM outbox.saga WHERE key = '7'");
        let shown = orders.cli(&["saga", "show", id.as_str().unwrap_or_default()]);
        let tree = shown.split("\n\n").nth(1).unwrap_or_default();
        assert!(
            tree.contains("    debit") && !tree.contains("charge"),
            "{shown}"
        );
        println!("   `outbox-relay saga show` has its tree:");
        tree.lines().for_each(|line| println!("     {line}"));
        self.is_too_late("Rejecting it", "POST", "/orders/7/rejection");

        println!("   The second is rejected.");
        assert_eq!(market.request("POST", "/orders/8/rejection", "").0, 202);
        self.is_rejected(8, "review was refused: a reviewer rejected it");

        println!("   For the third, a day passes.");
        orders.run("UPDATE outbox.saga_call SET deadline = deadline - interval '1 day'");
        self.is_rejected(9, "review was refused: nobody reviewed it in time");
        self.is_too_late("Approving it", "POST", "/orders/9/approval");
    }
}
