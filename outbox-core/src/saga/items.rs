//! The rows of a saga's items and iterations, as one move sees them.
//!
//! A row has a `for_each` item's value, with what replies have stored in it. It also has the item's
//! phases, from when it last stopped being in flight. A move reads only the rows near those that it
//! needs, and writes only those that it has changed.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    moves::SavedItem,
    path::{ItemId, StepId},
    plan::Plan,
    progress::Phase,
    store::from_stored,
};
use crate::{
    Error,
    database::{self, Driver},
};

#[derive(Clone, Default)]
struct Row {
    value: Option<String>,
    phases: Option<Vec<Phase>>,
}

#[derive(Clone)]
pub struct Items {
    saga: String,
    stored: BTreeMap<ItemId, Row>,
    /// Only what this move has set.
    changed: BTreeMap<ItemId, Row>,
}

impl Items {
    pub fn of(saga: &str) -> Self {
        Self {
            saga: saga.into(),
            stored: BTreeMap::new(),
            changed: BTreeMap::new(),
        }
    }

    pub fn set_value(&mut self, item: ItemId, value: String) {
        self.changed.entry(item).or_default().value = Some(value);
    }

    pub fn set_phases(&mut self, item: ItemId, phases: Vec<Phase>) {
        self.changed.entry(item).or_default().phases = Some(phases);
    }

    pub async fn value(
        &mut self,
        conn: &mut dyn Driver,
        plan: &Plan,
        item: ItemId,
    ) -> Result<String, Error> {
        self.get(conn, plan, item, |row| row.value.clone()).await
    }

    pub async fn phases(
        &mut self,
        conn: &mut dyn Driver,
        plan: &Plan,
        item: ItemId,
    ) -> Result<Vec<Phase>, Error> {
        self.get(conn, plan, item, |row| row.phases.clone()).await
    }

    /// The first `count` values of a `for_each`, as a JSON array.
    pub async fn all_values(
        &mut self,
        conn: &mut dyn Driver,
        plan: &Plan,
        of_loop: StepId,
        count: u32,
    ) -> Result<String, Error> {
        self.read(conn, plan, of_loop, 0, count).await?;
        let mut values = Vec::new();
        for index in 0..count {
            values.push(self.value(conn, plan, ItemId { of_loop, index }).await?);
        }
        Ok(format!("[{}]", values.join(",")))
    }

    async fn get<T>(
        &mut self,
        conn: &mut dyn Driver,
        plan: &Plan,
        item: ItemId,
        part: fn(&Row) -> Option<T>,
    ) -> Result<T, Error> {
        if let Some(changed) = self.changed.get(&item).and_then(part) {
            return Ok(changed);
        }
        let ItemId { of_loop, index } = item;
        if !self.stored.contains_key(&item) {
            // The items in flight are close together, and so are those that come next.
            let reach = 2 * plan.steps[of_loop.step].limit.min(100);
            self.read(
                conn,
                plan,
                of_loop,
                index.saturating_sub(reach),
                index + reach,
            )
            .await?;
        }
        let missing = || {
            let what = format!("the item {}[{index}]", plan.path(of_loop));
            Error::decode(&what)("its row is missing")
        };
        self.stored.get(&item).and_then(part).ok_or_else(missing)
    }

    async fn read(
        &mut self,
        conn: &mut dyn Driver,
        plan: &Plan,
        of_loop: StepId,
        first: u32,
        last: u32,
    ) -> Result<(), Error> {
        let rows: Vec<(i32, Option<String>, Option<Value>)> = database::all(
            conn,
            "SELECT number, value, phases
             FROM outbox.read_items($1::uuid, $2, $3::integer, $4::integer)",
            &[
                &self.saga,
                &plan.path(of_loop),
                &i64::from(first),
                &i64::from(last),
            ],
        )
        .await?;
        for (index, value, phases) in rows {
            let (index, phases) = (index.unsigned_abs(), phases.map(from_stored).transpose()?);
            self.stored
                .insert(ItemId { of_loop, index }, Row { value, phases });
        }
        Ok(())
    }

    /// The rows to write.
    pub fn take_changes(&mut self, plan: &Plan) -> impl Iterator<Item = SavedItem> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|(item, Row { value, phases })| SavedItem {
            saga: self.saga.clone(),
            step: plan.path(item.of_loop),
            number: item.index,
            value,
            phases,
        })
    }
}
