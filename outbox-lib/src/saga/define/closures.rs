//! The methods that take a closure of the saga's data. Inside a `for_each`, it takes the item too.

#[cfg(feature = "diesel")]
use diesel::PgConnection;
use outbox_core::{
    json,
    saga::{data::SagaData, plan::Kind},
};

use super::{NeedsAtMost, NeedsOtherwise, NeedsUntil, condition, steps::builder};
use crate::{
    Command, Saga,
    saga::{
        place::{AfterPivot, BeforePivot, CanUndo, Extendable, HasPivot, InStep, NoPivotYet},
        scope::{Each, NoItem, Scope},
    },
};
#[cfg(feature = "diesel")]
use crate::{Context, Failure, saga::StepOutput};

/// `$In` is the scope. If it has an item, `$Item` is that type, and `$item` its field in the
/// scope's `Extra`.
macro_rules! methods {
    ($(#[$doc:meta])* impl[$($generics:tt)*] for $In:ty $(, with $Item:ident as $item:tt)?) => {
        $(#[$doc])*
        impl<At, $($generics)*> Saga<Data, At, $In> {
            /// Adds a step before the pivot. Follow it with its `undo`.
            pub fn step<C: Command>(
                mut self,
                name: &str,
                command: impl Fn(&Data $(, &$Item)?) -> C + Send + Sync + 'static,
            ) -> Saga<Data, BeforePivot<C::Reply>, $In>
            where
                At: NoPivotYet,
            {
                self.add_command(name, Kind::Undoable, move |data, _x| command(data $(, &_x.$item)?));
                self.moved_to(BeforePivot(json::decode))
            }

            /// The command that cancels the last step's effect. It goes where that step went.
            ///
            /// It also runs if the step's outcome is unknown, so it cannot count on the step's
            /// reply.
            pub fn undo<C: Command>(
                mut self,
                command: impl Fn(&Data $(, &$Item)?) -> C + Send + Sync + 'static,
            ) -> Self
            where
                At: CanUndo,
            {
                let undo = builder::<Data, $In, C>(move |data, _x| command(data $(, &_x.$item)?));
                self.edit().add_undo(undo);
                self
            }

            /// Adds a step after the pivot. It has no undo: if it cannot succeed, the saga gets
            /// stuck.
            pub fn then<C: Command>(
                mut self,
                name: &str,
                command: impl Fn(&Data $(, &$Item)?) -> C + Send + Sync + 'static,
            ) -> Saga<Data, AfterPivot<C::Reply>, $In>
            where
                At: HasPivot,
            {
                self.add_command(name, Kind::Forward, move |data, _x| command(data $(, &_x.$item)?));
                self.moved_to(AfterPivot(json::decode))
            }

            /// Adds a step that runs at the same time as the last one.
            pub fn alongside<C: Command>(
                mut self,
                name: &str,
                command: impl Fn(&Data $(, &$Item)?) -> C + Send + Sync + 'static,
            ) -> Saga<Data, At::Next<C::Reply>, $In>
            where
                At: Extendable + InStep,
            {
                self.add_alongside(name, At::KIND, move |data, _x| command(data $(, &_x.$item)?));
                self.moved_to(At::next(json::decode))
            }

            /// Adds a step whose command is handled by a saga: see
            /// [`started_by`](Saga::started_by).
            ///
            /// Before the pivot it needs no undo, since the child undoes its own steps.
            pub fn child<C: Command>(
                self,
                name: &str,
                command: impl Fn(&Data $(, &$Item)?) -> C + Send + Sync + 'static,
            ) -> Saga<Data, At::Next<C::Reply>, $In>
            where
                At: Extendable,
            {
                self.add_child(name, move |data, _x| command(data $(, &_x.$item)?))
            }

            /// Skips the last step or block, and its undo, unless the condition holds when its turn
            /// comes.
            pub fn only_if(
                self,
                holds: impl Fn(&Data $(, &$Item)?) -> bool + Send + Sync + 'static,
            ) -> Self
            where
                At: InStep,
            {
                self.set_condition(condition::<Data, $In>(move |data, _x| holds(data $(, &_x.$item)?)))
            }

            /// Runs `body` for each of the items, several [`at_once`](Saga::at_once). If one is
            /// refused, every item that ran, or may have, is undone.
            ///
            /// The items are listed once, when its turn comes. Closures inside it take the item
            /// after the data, and `on_reply` there changes the item. An `on_reply` after it gets
            /// all the items.
            pub fn for_each<Inner: SagaData + Send + Sync, End>(
                self,
                name: &str,
                items: impl Fn(&Data $(, &$Item)?) -> Vec<Inner> + Send + Sync + 'static,
                body: impl FnOnce(Saga<Data, At::First, Each<Inner>>) -> Saga<Data, End, Each<Inner>>,
            ) -> Saga<Data, At::Next<Vec<Inner>>, $In>
            where
                Data: Send + Sync,
                At: Extendable,
            {
                self.add_for_each(name, move |data, _x| items(data $(, &_x.$item)?), body)
            }

            /// Adds a step that runs in this service, in a transaction, with no command type to
            /// declare. It is for a worker on blocking diesel.
            #[cfg(feature = "diesel")]
            pub fn local<Reply: serde::Serialize + serde::de::DeserializeOwned>(
                self,
                name: &str,
                work: impl Fn(&mut PgConnection, &Data $(, &$Item)?) -> Result<Reply, Failure>
                + Send + Sync + 'static,
            ) -> Saga<Data, At::Next<Reply>, $In>
            where
                At: Extendable,
            {
                let work = Self::local_closure(move |conn, data, _x| work(conn, data $(, &_x.$item)?));
                self.add_own(name, work)
            }

            /// The undo of a `local` step.
            #[cfg(feature = "diesel")]
            pub fn undo_local(
                self,
                work: impl Fn(&mut PgConnection, &Data $(, &$Item)?) -> Result<(), Failure>
                + Send + Sync + 'static,
            ) -> Self
            where
                At: CanUndo,
            {
                let work = Self::local_closure(move |conn, data, _x| work(conn, data $(, &_x.$item)?));
                self.add_own_undo(work)
            }

            /// [`external_async`](Saga::external_async), for a worker on blocking diesel.
            #[cfg(feature = "diesel")]
            pub fn external<Output: StepOutput>(
                self,
                name: &str,
                work: impl Fn(&Data $(, &$Item)?, &Context) -> Result<Output, Failure>
                + Send + Sync + 'static,
            ) -> Saga<Data, At::Next<Output::Reply>, $In>
            where
                At: Extendable,
            {
                let work = Self::external_closure(move |data, _x, cx| work(data $(, &_x.$item)?, cx));
                self.add_own(name, work)
            }

            /// [`undo_external_async`](Saga::undo_external_async), for a worker on blocking diesel.
            #[cfg(feature = "diesel")]
            pub fn undo_external<Output: StepOutput>(
                self,
                work: impl Fn(&Data $(, &$Item)?, &Context) -> Result<Output, Failure>
                + Send + Sync + 'static,
            ) -> Self
            where
                At: CanUndo,
            {
                let work = Self::external_closure(move |data, _x, cx| work(data $(, &_x.$item)?, cx));
                self.add_own_undo(work)
            }
        }

        $(#[$doc])*
        impl<At: Extendable, $($generics)*> NeedsOtherwise<Data, At, $In> {
            /// A branch, which runs if its condition is the first that holds.
            pub fn when<End>(
                self,
                name: &str,
                holds: impl Fn(&Data $(, &$Item)?) -> bool + Send + Sync + 'static,
                steps: impl FnOnce(Saga<Data, At::First, $In>) -> Saga<Data, End, $In>,
            ) -> Self {
                let holds = condition::<Data, $In>(move |data, _x| holds(data $(, &_x.$item)?));
                self.add_branch(name, Some(holds), steps)
            }
        }

        $(#[$doc])*
        impl<At: Extendable, $($generics)*> NeedsUntil<Data, At, $In> {
            /// The `repeat` ends once this holds. It is tested after each iteration.
            pub fn until(
                self,
                holds: impl Fn(&Data $(, &$Item)?) -> bool + Send + Sync + 'static,
            ) -> NeedsAtMost<Data, At, $In> {
                self.add_until(condition::<Data, $In>(move |data, _x| holds(data $(, &_x.$item)?)))
            }
        }
    };
}

methods! {
    /// Outside any `for_each`.
    impl[Data: SagaData, In: NoItem + Scope<Data>] for In
}

methods! {
    /// Inside a `for_each`.
    impl[Data: SagaData + Send + Sync, Item: SagaData + Send + Sync] for Each<Item>, with Item as 0
}
