//! Where a definition stands. These types decide which of the builder's methods compile.

use outbox_core::saga::plan::Kind;

use crate::BoxError;

pub(super) type Decoder<Reply> = fn(&[u8]) -> Result<Reply, BoxError>;

/// Before the first step of the saga, or of a block before its pivot.
#[derive(Debug)]
pub struct Start;

/// Before the first step of a block after the pivot.
#[derive(Debug)]
pub struct StartAfterPivot;

/// In a step before the pivot, which answers `Reply`.
#[derive(Debug)]
pub struct BeforePivot<Reply>(pub(super) Decoder<Reply>);

/// In the pivot or a later step, which answers `Reply`.
#[derive(Debug)]
pub struct AfterPivot<Reply>(pub(super) Decoder<Reply>);

/// After the last step.
#[derive(Debug)]
pub struct Defined;

/// A place where an undo can follow.
#[diagnostic::on_unimplemented(
    message = "only a step before the pivot can have an undo",
    label = "the pivot, and every step after it, only goes forward"
)]
pub trait CanUndo {}
#[diagnostic::do_not_recommend]
impl<Reply> CanUndo for BeforePivot<Reply> {}

/// A place before the pivot.
#[diagnostic::on_unimplemented(
    message = "`step`, `pivot` and `refuse` must come before the pivot",
    label = "after the pivot, add steps with `then`"
)]
pub trait NoPivotYet {}
#[diagnostic::do_not_recommend]
impl NoPivotYet for Start {}
#[diagnostic::do_not_recommend]
impl<Reply> NoPivotYet for BeforePivot<Reply> {}

/// A place from the pivot on.
#[diagnostic::on_unimplemented(
    message = "`then` must come after the pivot",
    label = "before the pivot, add steps with `step`"
)]
pub trait HasPivot {}
#[diagnostic::do_not_recommend]
impl<Reply> HasPivot for AfterPivot<Reply> {}
#[diagnostic::do_not_recommend]
impl HasPivot for StartAfterPivot {}

/// A place inside a step.
#[diagnostic::on_unimplemented(message = "this tunes a step, so it must follow one")]
pub trait InStep {
    /// What the step answers.
    type Reply;
    #[doc(hidden)]
    fn decoder(&self) -> Decoder<Self::Reply>;
}

impl<Reply> InStep for BeforePivot<Reply> {
    type Reply = Reply;
    fn decoder(&self) -> Decoder<Reply> {
        self.0
    }
}

impl<Reply> InStep for AfterPivot<Reply> {
    type Reply = Reply;
    fn decoder(&self) -> Decoder<Reply> {
        self.0
    }
}

/// A place from which a step can follow on the same side of the pivot.
#[diagnostic::on_unimplemented(
    message = "steps must come before `on_completed`, `on_compensated` and `finish`"
)]
pub trait Extendable {
    #[doc(hidden)]
    const KIND: Kind;
    /// The place in that next step.
    type Next<Reply>;
    #[doc(hidden)]
    fn next<Reply>(decoder: Decoder<Reply>) -> Self::Next<Reply>;
    /// The place at the start of a block that follows.
    type First: Extendable;
    #[doc(hidden)]
    const FIRST: Self::First;
}

macro_rules! same_side {
    ($(impl$(<$last:ident>)? for $place:ty => $kind:ident, $next:ident, $first:ident;)*) => { $(
        impl$(<$last>)? Extendable for $place {
            const KIND: Kind = Kind::$kind;
            type Next<Reply> = $next<Reply>;
            fn next<Reply>(decoder: Decoder<Reply>) -> $next<Reply> {
                $next(decoder)
            }
            type First = $first;
            const FIRST: $first = $first;
        }
    )* };
}
same_side! {
    impl for Start => Undoable, BeforePivot, Start;
    impl<Last> for BeforePivot<Last> => Undoable, BeforePivot, Start;
    impl for StartAfterPivot => Forward, AfterPivot, StartAfterPivot;
    impl<Last> for AfterPivot<Last> => Forward, AfterPivot, StartAfterPivot;
}
