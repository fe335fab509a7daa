//! The methods that define a saga.
//!
//! They are the same at the top level and inside any block, with one difference: inside a
//! `for_each`, closures take the item too. So `closures` declares each method that takes one, once
//! for both forms, and hands the closure on as a function of the data and the scope's `Extra`.

mod blocks;
mod children;
mod closures;
mod hooks;
mod own_steps;
mod steps;
mod tree;
mod tuning;

use std::sync::Arc;

pub use blocks::{Continuation, HasOtherwise, NeedsAtMost, NeedsOtherwise, NeedsUntil, Race};
use outbox_core::{Error, saga::code::OnInput};
pub use own_steps::StepOutput;

use super::scope::Scope;

/// A closure that only computes, in any scope.
trait Closure<Data, In: Scope<Data>, T>: Fn(&Data, &In::Extra) -> T + Send + Sync + 'static {}

impl<F, Data, In: Scope<Data>, T> Closure<Data, In, T> for F where
    F: Fn(&Data, &In::Extra) -> T + Send + Sync + 'static
{
}

fn erase<Data, In: Scope<Data>, T>(
    closure: impl Closure<Data, In, Result<T, Error>>,
) -> OnInput<T> {
    Arc::new(move |input| {
        let (data, extra) = In::decode(input)?;
        closure(&data, &extra)
    })
}

fn condition<Data, In: Scope<Data>>(holds: impl Closure<Data, In, bool>) -> OnInput<bool> {
    erase::<Data, In, _>(move |data, extra| Ok(holds(data, extra)))
}
