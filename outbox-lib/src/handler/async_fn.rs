//! Accepts plain `async fn`s as handlers, hooks and middleware.
//!
//! Their futures borrow their arguments, and must be `Send`. Stable Rust cannot say that of an
//! `AsyncFn`. So [`SendFn`] names the future's type, and the other traits require it for every
//! lifetime. Their `Signature` only tells apart functions with different arguments, and is
//! inferred.

use outbox_core::{database::BoxFuture, saga::progress::Why};

use super::{
    context::Context,
    failure::Failure,
    middleware::{Done, Next},
};

/// A function of these arguments whose future is `Send`.
pub trait SendFn<Arguments>: Send + Sync + 'static {
    /// What its future gives.
    type Output;

    #[doc(hidden)]
    type Future: Future<Output = Self::Output> + Send;

    #[doc(hidden)]
    fn call(&self, arguments: Arguments) -> Self::Future;
}

macro_rules! send_fns {
    ($(($($value:ident: $type:ident),+))*) => { $(
        impl<F, Fut, $($type),+> SendFn<($($type,)+)> for F
        where
            F: Fn($($type),+) -> Fut + Send + Sync + 'static,
            Fut: Future + Send,
        {
            type Output = Fut::Output;
            type Future = Fut;

            fn call(&self, ($($value,)+): ($($type,)+)) -> Fut {
                self($($value),+)
            }
        }
    )* };
}

send_fns!((a: A) (a: A, b: B) (a: A, b: B, c: C) (a: A, b: B, c: C, d: D));

type Outcome<'a, T> = BoxFuture<'a, Result<T, Failure>>;

fn boxed<'a, T, E: Into<Failure>>(
    call: impl Future<Output = Result<T, E>> + Send + 'a,
) -> Outcome<'a, T> {
    Box::pin(async { call.await.map_err(Into::into) })
}

/// An `async fn(&mut Connection, Message, &Context, &State) -> Result<Output, E>`.
///
/// The last argument, or the last two, may be left out. `E` is any error, or a [`Failure`].
#[diagnostic::on_unimplemented(
    message = "this is not a handler for a worker whose connection is `{Connection}` \
               and whose state is `{State}`",
    note = "expected `async fn(tx: &mut {Connection}, message: M, cx: &Context, state: \
         &{State}) -> Result<_, E>`",
    note = "`state`, or `cx` and `state`, may be left out. \
         Call `.state(…)` before adding a handler that takes it",
    note = "a handler with no `tx` is added with `external_event` or `external_command`",
    note = "its future must be `Send`: do not hold an `Rc` or a `std::sync::MutexGuard` across an \
         `.await`"
)]
pub trait TransactionalHandler<Connection, Message, State, Signature>:
    Send + Sync + 'static
{
    /// What it gives if it succeeds.
    type Output;

    #[doc(hidden)]
    fn handle<'a>(
        &self,
        conn: &'a mut Connection,
        message: Message,
        cx: &'a Context,
        state: &'a State,
    ) -> Outcome<'a, Self::Output>;
}

/// An `async fn(Message, &Context, &State) -> Result<Output, E>`.
///
/// The last argument, or the last two, may be left out. `E` is any error, or a [`Failure`].
#[diagnostic::on_unimplemented(
    message = "this is not an external handler for a worker whose state is `{State}`",
    note = "expected `async fn(message: M, cx: &Context, state: &{State}) -> Result<_, E>`",
    note = "`state`, or `cx` and `state`, may be left out. \
         Call `.state(…)` before adding a handler that takes it",
    note = "its future must be `Send`: do not hold an `Rc` or a `std::sync::MutexGuard` across an \
         `.await`"
)]
pub trait ExternalHandler<Message, State, Signature>: Send + Sync + 'static {
    /// What it gives if it succeeds.
    type Output;

    #[doc(hidden)]
    fn handle<'a>(
        &self,
        message: Message,
        cx: &'a Context,
        state: &'a State,
    ) -> Outcome<'a, Self::Output>;
}

/// An `async fn(&mut Connection, Vec<Message>, &[&Context], &State) -> Result<(), E>`.
///
/// The last argument, or the last two, may be left out. `E` is any error, or a [`Failure`].
#[diagnostic::on_unimplemented(
    message = "this is not a batch handler for a worker whose connection is `{Connection}` \
               and whose state is `{State}`",
    note = "expected `async fn(tx: &mut {Connection}, messages: Vec<M>, contexts: &[&Context], \
         state: &{State}) -> Result<(), E>`",
    note = "`state`, or `contexts` and `state`, may be left out. \
         Call `.state(…)` before adding a handler that takes it",
    note = "its future must be `Send`: do not hold an `Rc` or a `std::sync::MutexGuard` across an \
         `.await`"
)]
pub trait BatchHandler<Connection, Message, State, Signature>: Send + Sync + 'static {
    #[doc(hidden)]
    fn handle<'a>(
        &self,
        conn: &'a mut Connection,
        messages: Vec<Message>,
        contexts: &'a [&'a Context],
        state: &'a State,
    ) -> Outcome<'a, ()>;
}

macro_rules! batch_handlers {
    ($a:lifetime, $contexts:ident, $state:ident;
        $($count:literal: ($($value:ident: $type:ty),*);)*) => { $(
        #[allow(unused_variables, reason = "the function may leave them out")]
        impl<F, C: 'static, M: 'static, S: 'static, E: Into<Failure> + 'static>
            BatchHandler<C, M, S, ([(); $count], E)> for F
        where
            F: for<$a> SendFn<(&$a mut C, Vec<M>, $($type,)*), Output = Result<(), E>>,
        {
            fn handle<$a>(
                &self,
                conn: &$a mut C,
                messages: Vec<M>,
                $contexts: &$a [&$a Context],
                $state: &$a S
            ) -> Outcome<$a, ()> {
                boxed(self.call((conn, messages, $($value,)*)))
            }
        }
    )* };
}

batch_handlers! {
    'a, contexts, state;
    0: ();
    1: (contexts: &'a [&'a Context]);
    2: (contexts: &'a [&'a Context], state: &'a S);
}

macro_rules! handlers {
    ($cx:ident, $state:ident; $($count:literal: ($($value:ident: $type:ty),*);)*) => { $(
        #[allow(unused_variables, reason = "the function may leave them out")]
        impl<F, C: 'static, M: 'static, S: 'static, T: 'static, E: Into<Failure> + 'static>
            TransactionalHandler<C, M, S, ([(); $count], T, E)> for F
        where
            F: for<'a> SendFn<(&'a mut C, M, $(&'a $type,)*), Output = Result<T, E>>,
        {
            type Output = T;

            fn handle<'a>(
                &self,
                conn: &'a mut C,
                message: M,
                $cx: &'a Context,
                $state: &'a S
            ) -> Outcome<'a, T> {
                boxed(self.call((conn, message, $($value,)*)))
            }
        }

        #[allow(unused_variables, reason = "the function may leave them out")]
        impl<F, M: 'static, S: 'static, T: 'static, E: Into<Failure> + 'static>
            ExternalHandler<M, S, ([(); $count], T, E)> for F
        where
            F: for<'a> SendFn<(M, $(&'a $type,)*), Output = Result<T, E>>,
        {
            type Output = T;

            fn handle<'a>(&self, message: M, $cx: &'a Context, $state: &'a S) -> Outcome<'a, T> {
                boxed(self.call((message, $($value,)*)))
            }
        }
    )* };
}

handlers! {
    cx, state;
    0: ();
    1: (cx: Context);
    2: (cx: Context, state: S);
}

/// A saga's local step or hook: `async fn(&mut Connection, &Data, &State) -> Result<Output, E>`.
///
/// `Extra` comes before the state: [`Why`] for `on_compensated_async`, and the item inside a
/// `for_each`. The state may be left out.
#[diagnostic::on_unimplemented(
    message = "this is not an async step or hook for a saga whose data is `{Data}`",
    note = "expected `async fn(tx: &mut Connection, data: &{Data}, state: &State) -> Result<_, E>`",
    note = "before the state, `on_compensated_async` also passes `why: &Why`, and a `for_each` \
         passes `item: &Item`. The state may be left out",
    note = "its future must be `Send`: do not hold an `Rc` or a `std::sync::MutexGuard` across an \
         `.await`"
)]
pub trait SagaFn<Data, Extra, Signature>: Send + Sync + 'static {
    /// The connection that it takes.
    type Connection: Send + 'static;
    /// The state that it takes, or `()`.
    type State: Sync + 'static;
    /// What it gives if it succeeds.
    type Output;

    #[doc(hidden)]
    fn run<'a>(
        &self,
        conn: &'a mut Self::Connection,
        data: &'a Data,
        extra: &'a Extra,
        state: &'a Self::State,
    ) -> Outcome<'a, Self::Output>;
}

macro_rules! saga_fns {
    (
        $extra:ident, $state:ident;
        $($extra_type:ty, [$($item:ident)?], [$($s:ident)?]: ($($value:expr => $type:ty),*);)*
    ) => { $(
        #[allow(unused_variables, unused_parens, reason = "the function may leave them out")]
        impl<F, C: Send + 'static, Data: 'static, T: 'static, E, $($item: 'static,)? $($s: Sync + 'static)?>
            SagaFn<Data, $extra_type, (C, T, E, $($s)?)> for F
        where
            E: Into<Failure> + 'static,
            F: for<'a> SendFn<(&'a mut C, &'a Data, $(&'a $type,)*), Output = Result<T, E>>,
        {
            type Connection = C;
            type State = ($($s)?);
            type Output = T;

            fn run<'a>(
                &self,
                conn: &'a mut C,
                data: &'a Data,
                $extra: &'a $extra_type,
                $state: &'a Self::State
            ) -> Outcome<'a, T> {
                boxed(self.call((conn, data, $($value,)*)))
            }
        }
    )* };
}

saga_fns! {
    extra, state;
    (), [], []: ();
    (), [], [S]: (state => S);
    Why, [], []: (extra => Why);
    Why, [], [S]: (extra => Why, state => S);
    (Item,), [Item], []: (&extra.0 => Item);
    (Item,), [Item], [S]: (&extra.0 => Item, state => S);
}

/// A saga's external step: `async fn(&Data, &Context, &State) -> Result<Output, E>`.
///
/// Inside a `for_each`, the item comes after the data. The state may be left out.
#[diagnostic::on_unimplemented(
    message = "this is not an async external step for a saga whose data is `{Data}`",
    note = "expected `async fn(data: &{Data}, cx: &Context, state: &State) -> Result<_, E>`",
    note = "inside a `for_each`, `item: &Item` comes after the data. The state may be left out",
    note = "its future must be `Send`: do not hold an `Rc` or a `std::sync::MutexGuard` across an \
         `.await`"
)]
pub trait ExternalStep<Data, Extra, Signature>: Send + Sync + 'static {
    /// The state that it takes, or `()`.
    type State: Sync + 'static;
    /// What it gives if it succeeds.
    type Output;

    #[doc(hidden)]
    fn run<'a>(
        &self,
        data: &'a Data,
        extra: &'a Extra,
        cx: &'a Context,
        state: &'a Self::State,
    ) -> Outcome<'a, Self::Output>;
}

macro_rules! external_steps {
    (
        $extra:ident, $cx:ident, $state:ident;
        $([$($item:ident)?], [$($s:ident)?]: ($($value:expr),*);)*
    ) => { $(
        #[allow(unused_variables, unused_parens, reason = "the function may leave them out")]
        impl<F, Data: 'static, T: 'static, E, $($item: 'static,)? $($s: Sync + 'static)?>
            ExternalStep<Data, ($($item,)?), (T, E, $($s)?)> for F
        where
            E: Into<Failure> + 'static,
            F: for<'a> SendFn<(&'a Data, $(&'a $item,)? &'a Context, $(&'a $s)?), Output = Result<T, E>>,
        {
            type State = ($($s)?);
            type Output = T;

            fn run<'a>(
                &self,
                data: &'a Data,
                $extra: &'a ($($item,)?),
                $cx: &'a Context,
                $state: &'a Self::State
            ) -> Outcome<'a, T> {
                boxed(self.call((data, $($value,)*)))
            }
        }
    )* };
}

external_steps! {
    extra, cx, state;
    [], []: (cx);
    [], [S]: (cx, state);
    [Item], []: (&extra.0, cx);
    [Item], [S]: (&extra.0, cx, state);
}

/// An `async fn(Next<'_, D>, &Context, &State) -> Result<Done, Failure>`. The state may be left
/// out.
#[diagnostic::on_unimplemented(
    message = "this is not a middleware for a worker on `{D}` whose state is `{State}`",
    note = "expected `async fn(next: Next<'_, {D}>, cx: &Context, state: \
         &{State}) -> Result<Done, Failure>`",
    note = "`state` may be left out. Its future must be `Send`"
)]
pub trait AsyncMiddleware<D, State, Signature>: Send + Sync + 'static {
    #[doc(hidden)]
    fn wrap<'a>(&self, next: Next<'a, D>, cx: &'a Context, state: &'a State) -> Outcome<'a, Done>;
}

impl<F, D: 'static, S> AsyncMiddleware<D, S, [(); 1]> for F
where
    F: for<'a> SendFn<(Next<'a, D>, &'a Context), Output = Result<Done, Failure>>,
{
    fn wrap<'a>(&self, next: Next<'a, D>, cx: &'a Context, _: &'a S) -> Outcome<'a, Done> {
        Box::pin(self.call((next, cx)))
    }
}

impl<F, D: 'static, S: 'static> AsyncMiddleware<D, S, [(); 2]> for F
where
    F: for<'a> SendFn<(Next<'a, D>, &'a Context, &'a S), Output = Result<Done, Failure>>,
{
    fn wrap<'a>(&self, next: Next<'a, D>, cx: &'a Context, state: &'a S) -> Outcome<'a, Done> {
        Box::pin(self.call((next, cx, state)))
    }
}
