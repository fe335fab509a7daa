use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{SagaData, UnknownFields, load, update};

fn updated<Data: SagaData>(stored: Value, change: impl FnOnce(&mut Data)) -> Value {
    serde_json::from_str(&update(&stored.to_string(), change).unwrap()).unwrap()
}

#[derive(Serialize, Deserialize)]
struct Line {
    sku: String,
    count: u32,
}

#[derive(Serialize, Deserialize)]
struct Old {
    receipt: Option<String>,
    #[serde(default)]
    lines: Vec<Line>,
}

#[derive(Serialize, Deserialize)]
struct Renamed {
    #[serde(alias = "receipt", skip_serializing_if = "Option::is_none")]
    receipt_id: Option<String>,
    #[serde(default, alias = "lines")]
    items: Vec<Line>,
}

fn line(sku: &str, count: u32, gift: &str) -> Value {
    json!({"sku": sku, "count": count, "gift": gift})
}

#[test]
fn unknown_fields_stay_to_the_digit() {
    let stored = r#"{"big":340282366920938463463374607431768211455,"receipt":null,"price":1.10,"odd":"\u0000"}"#;
    assert_eq!(
        update(stored, |old: &mut Old| old.receipt = Some("r".into())).unwrap(),
        r#"{"big":340282366920938463463374607431768211455,"price":1.10,"odd":"\u0000","receipt":"r"}"#
    );
    assert_eq!(update(stored, |_: &mut Old| {}).unwrap(), stored);
}

#[test]
fn unknown_fields_follow_their_items_through_a_list() {
    let stored = json!({"lines": [line("a", 1, "A"), line("b", 1, "B"), line("c", 1, "C")]});
    let lines = |change: fn(&mut Vec<Line>)| {
        updated(stored.clone(), |old: &mut Old| change(&mut old.lines))["lines"].take()
    };
    assert_eq!(
        lines(|lines| lines[1].count = 5),
        json!([line("a", 1, "A"), line("b", 5, "B"), line("c", 1, "C")])
    );
    assert_eq!(
        lines(|lines| {
            lines.remove(0);
            lines.reverse();
            lines.iter_mut().for_each(|line| line.count = 2);
        }),
        json!([line("c", 2, "C"), line("b", 2, "B")])
    );
    assert_eq!(
        lines(|lines| lines.insert(
            0,
            Line {
                sku: "new".into(),
                count: 1
            }
        )),
        json!([{"sku": "new", "count": 1}, line("a", 1, "A"), line("b", 1, "B"), line("c", 1, "C")])
    );
}

#[test]
fn a_renamed_field_keeps_its_stored_name_so_that_a_rollback_reads_it() {
    let stored = json!({"receipt": "first", "coupon": "A", "lines": [line("a", 1, "A")]});
    assert_eq!(
        updated(stored.clone(), |new: &mut Renamed| {
            new.receipt_id = Some("second".into());
            new.items[0].count = 2;
        }),
        json!({"receipt": "second", "coupon": "A", "lines": [line("a", 2, "A")]})
    );
    assert_eq!(
        updated(stored, |new: &mut Renamed| new.receipt_id = None),
        json!({"coupon": "A", "lines": [line("a", 1, "A")]})
    );
}

#[test]
fn old_and_new_code_take_turns_at_a_renamed_field_and_the_last_write_wins() {
    let started_by_new = r#"{"receipt_id":"0","items":[]}"#;
    let by_old = update(started_by_new, |old: &mut Old| {
        old.receipt = Some("1".into())
    })
    .unwrap();
    assert_eq!(load::<Renamed>(&by_old).unwrap().receipt_id.unwrap(), "1");
    let by_new = update(&by_old, |new: &mut Renamed| {
        new.receipt_id = Some("2".into())
    })
    .unwrap();
    assert_eq!(load::<Old>(&by_new).unwrap().receipt.unwrap(), "2");
    assert_eq!(load::<Renamed>(&by_new).unwrap().receipt_id.unwrap(), "2");
}

#[test]
fn a_field_under_two_names_is_found_at_any_depth() {
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Order {
            receipt_id: String,
            inner: Option<Renamed>,
        },
    }
    let nested =
        r#"{"kind":"Order","receipt_id":"outer","inner":{"receipt_id":"0","receipt":"1"}}"#;
    let Tagged::Order { receipt_id, inner } = load(nested).unwrap();
    assert_eq!(
        (receipt_id, inner.unwrap().receipt_id.unwrap()),
        ("outer".into(), "1".into())
    );

    let list: Vec<Renamed> =
        load(r#"[{"receipt_id":"0","receipt":"1"},{"receipt":"2","receipt_id":"3"}]"#).unwrap();
    assert_eq!(
        Vec::from_iter(list.into_iter().filter_map(|item| item.receipt_id)),
        ["1", "3"]
    );
    assert!(load::<Renamed>(r#"{"receipt_id":7}"#).is_err());
}

#[test]
fn maps_sets_enums_and_changing_defaults_take_the_change_and_keep_the_rest() {
    #[derive(Serialize, Deserialize)]
    enum Payment {
        #[serde(alias = "Plastic")]
        Card {
            last_digits: u16,
        },
        Wallet {
            id: u8,
        },
    }
    #[derive(Serialize, Deserialize)]
    struct Data {
        tags: HashSet<u8>,
        prices: HashMap<String, u8>,
        payment: Payment,
        #[serde(default = "random")]
        nonce: u64,
    }
    fn random() -> u64 {
        fastrand::u64(..)
    }
    let stored = json!({
        "tags": [1, 2, 3, 4, 5],
        "prices": {"a": 1, "b": 2},
        "payment": {"Plastic": {"last_digits": 1}},
        "new": 1,
    });
    let mut result = updated(stored, |data: &mut Data| {
        data.tags.retain(|tag| *tag != 2);
        data.prices.remove("a");
        data.payment = Payment::Wallet { id: 9 };
    });
    result["tags"]
        .as_array_mut()
        .unwrap()
        .sort_by_key(Value::as_u64);
    assert_eq!(
        result,
        json!({
            "tags": [1, 3, 4, 5],
            "prices": {"b": 2},
            "payment": {"Wallet": {"id": 9}},
            "new": 1,
        })
    );
}

#[test]
fn any_edit_of_a_list_reads_back_and_no_item_gets_anothers_fields() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let lines =
            Vec::from_iter((0..random.u32(..6)).map(|n| line(&n.to_string(), 1, &n.to_string())));
        let mut expected = Value::Null;
        let result = updated(json!({"lines": lines}), |old: &mut Old| {
            old.lines.retain(|_| random.u8(..4) > 0);
            random.shuffle(&mut old.lines);
            old.lines
                .iter_mut()
                .for_each(|line| line.count = random.u32(1..3));
            expected = old
                .lines
                .iter()
                .map(|item| line(&item.sku, item.count, &item.sku))
                .collect();
        });
        assert_eq!(result["lines"], expected);
    }
}

#[test]
fn a_new_item_gets_no_fields_of_the_one_that_it_replaces() {
    let stored = json!({"lines": [line("a", 1, "A"), line("b", 2, "B")]});
    let lines = |change: fn(&mut Vec<Line>)| {
        updated(stored.clone(), |old: &mut Old| change(&mut old.lines))["lines"].take()
    };
    let plain = |sku: &str, count: u32| json!({"sku": sku, "count": count});
    assert_eq!(
        lines(|lines| lines[1] = Line {
            sku: "c".into(),
            count: 7
        }),
        json!([line("a", 1, "A"), plain("c", 7)])
    );
    assert_eq!(
        lines(|lines| *lines = vec![Line {
            sku: "b".into(),
            count: 1
        }]),
        json!([line("b", 1, "B")])
    );
    assert_eq!(
        lines(|lines| drop(lines.splice(
            1..,
            [("c", 9), ("d", 2)].map(|(sku, count)| Line {
                sku: sku.into(),
                count
            })
        ))),
        json!([line("a", 1, "A"), plain("c", 9), plain("d", 2)])
    );
}

#[test]
fn a_set_loses_exactly_what_the_closure_removes() {
    #[derive(Serialize, Deserialize, PartialEq, Eq, Hash)]
    struct Trip {
        leg: (u8, u8),
    }
    #[derive(Serialize, Deserialize)]
    struct Sets {
        legs: HashSet<(u8, u8)>,
        trips: HashSet<Trip>,
    }
    let trips = [
        json!({"leg": [1, 2], "seat": "A"}),
        json!({"leg": [2, 1], "seat": "B"}),
    ];
    // Each set has an order of its own.
    for _ in 0..40 {
        let stored = json!([{"legs": [[1, 2], [2, 1]], "trips": trips, "new": 1}]);
        let result = updated(stored, |sets: &mut Vec<Sets>| {
            sets[0].legs.remove(&(1, 2));
            sets[0].trips.remove(&Trip { leg: (1, 2) });
        });
        assert_eq!(
            result,
            json!([{"legs": [[2, 1]], "trips": [trips[1]], "new": 1}])
        );
    }
}

#[test]
fn another_variant_drops_the_unknown_fields_but_another_value_keeps_them() {
    #[derive(Serialize, Deserialize)]
    enum Status {
        Open,
        Paid,
    }
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Payment {
        Card { status: Status },
        Wallet,
    }
    let stored = json!({"kind": "Card", "status": "Open", "fee": 30});
    assert_eq!(
        updated(stored.clone(), |payment| *payment = Payment::Wallet),
        json!({"kind": "Wallet"})
    );
    assert_eq!(
        updated(stored, |payment| *payment = Payment::Card {
            status: Status::Paid
        }),
        json!({"kind": "Card", "status": "Paid", "fee": 30})
    );
}

#[test]
fn unknown_fields_follow_copies_in_their_order_and_override_older_ones() {
    let stored = json!({"receipt": null, "lines": [line("a", 1, "x"), {"sku": "a", "count": 1}, line("b", 1, "y")]});
    let mut unknown = UnknownFields::of::<Old>(&stored.to_string()).unwrap();
    let mut copy = |sku: &str, count: u32| {
        let item = json!([7, {"sku": sku, "count": count}]).to_string();
        load::<Value>(&unknown.add_to::<(u8, Line)>(item).unwrap()).unwrap()[1]["gift"].clone()
    };
    assert_eq!(
        json!([copy("a", 1), copy("a", 1), copy("b", 1), copy("b", 2)]),
        json!(["x", null, "y", null])
    );

    let mut unknown =
        UnknownFields::of::<Vec<Line>>(&json!([line("b", 1, "new")]).to_string()).unwrap();
    let folded: Value = load(&unknown.add_to::<Old>(stored.to_string()).unwrap()).unwrap();
    assert_eq!(
        [&folded["lines"][0]["gift"], &folded["lines"][2]["gift"]],
        ["x", "new"]
    );
}
