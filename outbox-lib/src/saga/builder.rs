//! The type of a saga's definition. The folder `define` has the methods that add to one.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use outbox_core::saga::{
    data::{SagaData, load},
    plan::Plan,
};

use super::{
    definition::Definition,
    place::{Defined, Start},
    scope::Top,
};

/// A sequence of steps across services, which either all take effect or are all undone.
///
/// `Data` is what the saga knows; it is stored as JSON. `At` is where the definition stands, and
/// lets the compiler refuse an undo after the pivot. `In` is the [scope](super::scope): the top
/// level, or the inside of a block. A finished definition is a `Saga<Data>`.
///
/// ```
/// # use outbox_lib::{Command, Message};
/// # macro_rules! commands { ($($name:ident),*) => { $(
/// #     #[derive(serde::Serialize, serde::Deserialize)] struct $name(i64);
/// #     impl Message for $name { const NAME: &str = stringify!($name); }
/// #     impl Command for $name { const SERVICE: &str = "warehouse"; type Reply = (); }
/// # )* } }
/// # commands!(Reserve, Release, Ship);
/// use outbox_lib::Saga;
///
/// async fn approve(tx: &mut sqlx::PgConnection, order: &i64) -> sqlx::Result<()> {
///     let approve = sqlx::query("UPDATE orders SET status = 'approved' WHERE id = $1");
///     approve.bind(order).execute(tx).await.map(drop)
/// }
///
/// let checkout: Saga<i64> = Saga::<i64>::named("checkout")
///     .step("reserve", |order| Reserve(*order))
///     .undo(|order| Release(*order))
///     .pivot("ship", |order| Ship(*order))
///     .on_completed_async(approve);
/// ```
#[must_use]
pub struct Saga<Data, At = Defined, In = Top> {
    pub(crate) definition: Arc<Definition>,
    pub(super) at: At,
    types: PhantomData<fn(Data, In) -> Data>,
}

impl<Data> Clone for Saga<Data> {
    fn clone(&self) -> Self {
        Self::new(self.definition.clone(), Defined)
    }
}

impl<Data: SagaData> Saga<Data> {
    /// Begins a definition.
    pub fn named(name: &str) -> Saga<Data, Start> {
        let definition = Definition::new(name, |data| load::<Data>(data).map(drop));
        Saga::new(Arc::new(definition), Start)
    }
}

impl<Data: SagaData> Saga<Data, Start> {
    /// The plan's version; 1 by default. Raise it when you change the steps.
    pub fn version(mut self, version: u16) -> Self {
        self.edit().plan_mut().version = version;
        self
    }

    /// The saga undoes itself if it has not sent its pivot this long after its start.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.edit().plan_mut().deadline = Some(limit);
        self
    }
}

impl<Data, At> Saga<Data, At> {
    /// Ends a definition that has neither hook, so that its type is plain `Saga<Data>`.
    pub fn finish(self) -> Saga<Data> {
        self.moved_to(Defined)
    }
}

impl<Data, At, In> Saga<Data, At, In> {
    fn new(definition: Arc<Definition>, at: At) -> Self {
        let types = PhantomData;
        Self {
            definition,
            at,
            types,
        }
    }

    pub(super) fn edit(&mut self) -> &mut Definition {
        Arc::make_mut(&mut self.definition)
    }

    pub(super) fn moved_to<Next, Scope>(self, at: Next) -> Saga<Data, Next, Scope> {
        Saga::new(self.definition, at)
    }
}

impl<Data, At, In> fmt::Debug for Saga<Data, At, In> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan {
            name,
            version,
            steps,
            ..
        } = &*self.definition.code.plan;
        let steps = Vec::from_iter(steps.iter().map(|step| &step.name));
        f.debug_struct("Saga")
            .field("name", name)
            .field("version", version)
            .field("steps", &steps)
            .finish()
    }
}
