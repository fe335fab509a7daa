//! What a definition is inside. That decides what its closures take.
//!
//! | Scope | A closure takes | `on_reply` changes |
//! |---|---|---|
//! | [`Top`], [`Block`] | `&Data` | the data |
//! | [`Each`] | `&Data, &Item` | the item |

use std::{marker::PhantomData, sync::Arc};

use outbox_core::{
    Error,
    saga::{
        code::Input,
        data::{SagaData, load},
    },
};

/// The saga's own sequence of steps. Only this can have the pivot and the hooks.
#[derive(Debug)]
pub struct Top;

/// Inside a `choose`, a `first_of` or a `repeat`, and outside any `for_each`.
#[derive(Debug)]
pub struct Block;

/// Inside a `for_each`, whose items are of this type.
#[derive(Debug)]
pub struct Each<Item>(PhantomData<Item>);

/// A scope outside any `for_each`.
pub trait NoItem {}
impl NoItem for Top {}
impl NoItem for Block {}

/// Any scope.
pub trait Scope<Data>: 'static {
    /// What `on_reply` changes.
    type Value: SagaData;
    /// What closures take besides the data: `()`, or `(Item,)`.
    type Extra: Send + Sync + 'static;
    /// The scope inside a `choose`, a `first_of` or a `repeat`.
    type Inner: Scope<Data>;
    #[doc(hidden)]
    fn decode(input: &Input) -> Result<(Arc<Data>, Self::Extra), Error>;
}

macro_rules! no_item {
    ($($scope:ty),*) => { $(
        impl<Data: SagaData> Scope<Data> for $scope {
            type Value = Data;
            type Extra = ();
            type Inner = Block;

            fn decode(input: &Input) -> Result<(Arc<Data>, ()), Error> {
                Ok((Arc::new(load(input.data.text())?), ()))
            }
        }
    )* };
}
no_item!(Top, Block);

impl<Data: SagaData + Send + Sync, Item: SagaData + Send + Sync> Scope<Data> for Each<Item> {
    type Value = Item;
    type Extra = (Item,);
    type Inner = Self;

    fn decode(input: &Input) -> Result<(Arc<Data>, (Item,)), Error> {
        let item = load(input.item.as_deref().unwrap_or_default())?;
        Ok((input.data.shared()?, (item,)))
    }
}
