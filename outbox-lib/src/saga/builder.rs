//! The builder that defines a saga.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use outbox_core::{
    Error, json,
    saga::{
        code::{Code, CommandBuilder, OnData, StepCode},
        data::{self, SagaData, load},
        plan::{Action, Kind, Plan, Step},
    },
    schema::{PLAIN_NAME, is_plain_name},
};

use super::{
    definition::Definition,
    place::{
        AfterPivot, BeforePivot, CanUndo, Defined, Extendable, HasPivot, InStep, NoPivotYet, Start,
    },
};
use crate::{Command, Message};

/// A sequence of steps across services, which either all take effect or are all undone.
///
/// `Data` is what the saga knows; it is stored as JSON. `At` is where the definition stands, and
/// lets the compiler refuse an undo after the pivot. A finished definition is a `Saga<Data>`.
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
pub struct Saga<Data, At = Defined> {
    pub(crate) definition: Arc<Definition>,
    at: At,
    data: PhantomData<fn(Data) -> Data>,
}

impl<Data> Clone for Saga<Data> {
    fn clone(&self) -> Self {
        Self {
            definition: self.definition.clone(),
            at: Defined,
            data: PhantomData,
        }
    }
}

fn builder<Data: SagaData, C: Command>(
    build: impl Fn(&Data) -> C + Send + Sync + 'static,
) -> CommandBuilder {
    let payload: OnData<_> =
        Arc::new(move |data| build(&load(data)?).encode().map_err(Error::encode(C::NAME)));
    CommandBuilder {
        service: Some(C::SERVICE),
        name: C::NAME.into(),
        content_type: C::CONTENT_TYPE,
        payload,
    }
}

impl<Data: SagaData> Saga<Data> {
    /// Begins a definition.
    pub fn named(name: &str) -> Saga<Data, Start> {
        let code = Code {
            plan: Arc::new(Plan {
                name: name.into(),
                version: 1,
                steps: Vec::new(),
                deadline: None,
            }),
            steps: Vec::new(),
            mistake: (!is_plain_name(name)).then(|| format!("its name must be {PLAIN_NAME}")),
        };
        Saga {
            definition: Arc::new(Definition::new(code)),
            at: Start,
            data: PhantomData,
        }
    }
}

impl<Data: SagaData> Saga<Data, Start> {
    /// The plan's version; 1 by default. Raise it when you change the steps.
    pub fn version(mut self, version: u16) -> Self {
        Arc::make_mut(&mut self.edit().plan).version = version;
        self
    }

    /// The saga undoes itself if it has not sent its pivot this long after its start.
    pub fn deadline(mut self, limit: Duration) -> Self {
        Arc::make_mut(&mut self.edit().plan).deadline = Some(limit);
        self
    }
}

impl<Data, At> Saga<Data, At> {
    pub(super) fn edit_definition(&mut self) -> &mut Definition {
        Arc::make_mut(&mut self.definition)
    }

    fn edit(&mut self) -> &mut Code {
        &mut self.edit_definition().code
    }

    pub(super) fn forbid(&mut self, broken: bool, mistake: impl Into<String>) {
        if broken {
            self.edit().mistake.get_or_insert_with(|| mistake.into());
        }
    }

    pub(super) fn moved_to<Next>(self, at: Next) -> Saga<Data, Next> {
        Saga {
            definition: self.definition,
            at,
            data: PhantomData,
        }
    }

    pub(super) fn add(
        mut self,
        name: &str,
        kind: Kind,
        action: Action,
        command: Option<CommandBuilder>,
    ) -> Self {
        self.forbid(
            !is_plain_name(name),
            format!("the step's name {name:?} must be {PLAIN_NAME}"),
        );
        self.forbid(
            self.definition.code.plan.step_named(name).is_some(),
            format!("two steps are named {name:?}: rename one"),
        );
        let unusable = |c: &CommandBuilder| {
            c.name.len() > 255 || c.content_type.len() > 255 || !c.service.is_none_or(is_plain_name)
        };
        self.forbid(
            command.as_ref().is_some_and(unusable),
            format!(
                "the command of {name:?} needs a NAME of up to 255 bytes, and a SERVICE of \
                 {PLAIN_NAME}"
            ),
        );
        let code = self.edit();
        Arc::make_mut(&mut code.plan)
            .steps
            .push(Step::new(name, code.steps.len(), kind, action));
        code.steps.push(StepCode {
            command,
            ..StepCode::default()
        });
        self
    }

    fn add_command(self, name: &str, kind: Kind, command: CommandBuilder) -> Self {
        self.add(
            name,
            kind,
            Action::Command(command.name.clone()),
            Some(command),
        )
    }

    fn tune(mut self, change: impl FnOnce(&mut Step, &mut StepCode)) -> Self {
        let code = self.edit();
        if let (Some(step), Some(step_code)) = (
            Arc::make_mut(&mut code.plan).steps.last_mut(),
            code.steps.last_mut(),
        ) {
            change(step, step_code);
        }
        self
    }

    pub(super) fn last_name(&self) -> &str {
        self.definition
            .code
            .plan
            .steps
            .last()
            .map_or("", |step| &step.name)
    }

    pub(super) fn add_undo(mut self, undo: CommandBuilder) -> Self {
        let command = self
            .definition
            .code
            .steps
            .last()
            .and_then(|step| step.command.as_ref());
        let has_one = self
            .definition
            .code
            .steps
            .last()
            .is_some_and(|step| step.undo.is_some());
        // Another service's barrier knows nothing of the step, and would take the undo for
        // needless.
        let elsewhere = command.is_none_or(|command| command.service != undo.service);
        self.forbid(
            has_one,
            format!(
                "{:?} has two undos: give each effect a step of its own",
                self.last_name()
            ),
        );
        self.forbid(
            elsewhere,
            format!(
                "the undo of {:?} must go to the service that runs the step",
                self.last_name()
            ),
        );
        self.forbid(
            undo.name.len() > 255,
            format!(
                "the undo of {:?} needs a NAME of up to 255 bytes",
                self.last_name()
            ),
        );
        self.tune(|step, code| {
            step.has_undo = true;
            code.undo = Some(undo);
        })
    }
}

impl<Data: SagaData, At> Saga<Data, At> {
    /// Adds a step before the pivot. Follow it with its [`undo`](Self::undo).
    pub fn step<C: Command>(
        self,
        name: &str,
        command: impl Fn(&Data) -> C + Send + Sync + 'static,
    ) -> Saga<Data, BeforePivot<C::Reply>>
    where
        At: NoPivotYet,
    {
        self.add_command(name, Kind::Undoable, builder(command))
            .moved_to(BeforePivot(json::decode))
    }

    /// The command that cancels the last step's effect. It goes to the same service.
    ///
    /// It also runs if the step's outcome is unknown, so it cannot count on the step's reply.
    pub fn undo<C: Command>(self, command: impl Fn(&Data) -> C + Send + Sync + 'static) -> Self
    where
        At: CanUndo,
    {
        self.add_undo(builder(command))
    }

    /// Adds the point of no return. If it is refused, the earlier steps are undone. Once it has
    /// succeeded, the saga only goes forward.
    pub fn pivot<C: Command>(
        self,
        name: &str,
        command: impl Fn(&Data) -> C + Send + Sync + 'static,
    ) -> Saga<Data, AfterPivot<C::Reply>>
    where
        At: NoPivotYet,
    {
        self.add_command(name, Kind::Pivot, builder(command))
            .moved_to(AfterPivot(json::decode))
    }

    /// Adds a step after the pivot. It has no undo: if it cannot succeed, the saga gets stuck.
    pub fn then<C: Command>(
        self,
        name: &str,
        command: impl Fn(&Data) -> C + Send + Sync + 'static,
    ) -> Saga<Data, AfterPivot<C::Reply>>
    where
        At: HasPivot,
    {
        self.add_command(name, Kind::Forward, builder(command))
            .moved_to(AfterPivot(json::decode))
    }

    /// Adds a step that runs at the same time as the last one.
    pub fn alongside<C: Command>(
        mut self,
        name: &str,
        command: impl Fn(&Data) -> C + Send + Sync + 'static,
    ) -> Saga<Data, At::Next<C::Reply>>
    where
        At: Extendable + InStep,
    {
        let last = self
            .definition
            .code
            .plan
            .steps
            .last()
            .map(|step| (step.stage, step.kind));
        self.forbid(
            matches!(last, Some((_, Kind::Pivot))),
            format!("{name:?} cannot run alongside the pivot: use `then`"),
        );
        let stage = last.map_or(0, |(stage, _)| stage);
        self.add_command(name, At::KIND, builder(command))
            .tune(|step, _| step.stage = stage)
            .moved_to(At::next(json::decode))
    }

    /// Adds a pause.
    pub fn sleep(self, name: &str, duration: Duration) -> Saga<Data, At::Next<()>>
    where
        At: Extendable,
    {
        self.add(name, At::KIND, Action::Sleep, None)
            .tune(|step, _| step.timeout = duration)
            .moved_to(At::next(|_| Ok(())))
    }

    /// Adds a wait for a [signal](Self::signal_async), such as an approval. One that came early is
    /// kept.
    ///
    /// If none comes within the step's [`timeout`](Self::timeout), the saga undoes itself or,
    /// after the pivot, gets stuck.
    pub fn wait_for<Signal: Message>(mut self, name: &str) -> Saga<Data, At::Next<Signal>>
    where
        At: Extendable,
    {
        let action = Action::Signal(Signal::NAME.into());
        let taken = self
            .definition
            .code
            .plan
            .steps
            .iter()
            .any(|step| step.action == action);
        self.forbid(
            taken,
            format!(
                "two steps wait for {:?}: give each its own type of signal",
                Signal::NAME
            ),
        );
        self.add(name, At::KIND, action, None)
            .moved_to(At::next(Signal::decode))
    }

    /// Keeps something of the last step's reply, or of its signal, in the saga's data.
    ///
    /// Only what the closure changes is written, so fields that another release has added stay.
    pub fn on_reply(mut self, keep: impl Fn(&mut Data, At::Reply) + Send + Sync + 'static) -> Self
    where
        At: InStep<Reply: 'static>,
    {
        let has_one = self
            .definition
            .code
            .steps
            .last()
            .is_some_and(|step| step.absorb.is_some());
        self.forbid(
            has_one,
            format!("{:?} has `on_reply` twice: merge them", self.last_name()),
        );
        let (decode, what) = (
            self.at.decoder(),
            format!("the reply of {}", self.last_name()),
        );
        self.tune(|step, code| {
            step.reads_reply = step.action != Action::Sleep;
            code.absorb = Some(Arc::new(move |data, body| {
                let reply = decode(body).map_err(Error::decode(&what))?;
                data::update(data, |data| keep(data, reply))
            }));
        })
    }

    /// Skips the last step, and its undo, unless the condition holds when its turn comes.
    pub fn only_if(mut self, condition: impl Fn(&Data) -> bool + Send + Sync + 'static) -> Self
    where
        At: InStep,
    {
        let has_one = self
            .definition
            .code
            .steps
            .last()
            .is_some_and(|step| step.condition.is_some());
        self.forbid(
            has_one,
            format!("{:?} has `only_if` twice: merge them", self.last_name()),
        );
        let is_pivot = self
            .definition
            .code
            .plan
            .steps
            .last()
            .is_some_and(|step| step.kind == Kind::Pivot);
        self.forbid(
            is_pivot,
            "its pivot has `only_if`, but the point of no return cannot be skipped",
        );
        self.tune(|_, code| {
            code.condition = Some(Arc::new(move |data| Ok(condition(&load(data)?))))
        })
    }

    /// How long the last step, or its undo, waits for each answer; 30 minutes by default.
    pub fn timeout(mut self, timeout: Duration) -> Self
    where
        At: InStep,
    {
        self.forbid(
            timeout.is_zero(),
            format!("the timeout of {:?} must be above zero", self.last_name()),
        );
        self.tune(|step, _| step.timeout = timeout)
    }

    /// How often the last step, or its undo, is sent again; 3 times by default.
    pub fn retries(self, retries: u16) -> Self
    where
        At: InStep,
    {
        self.tune(|step, _| step.retries = retries)
    }

    /// The last step's first wait after a `failed` reply, in place of `OUTBOX_RETRY_BASE`. It
    /// doubles.
    pub fn backoff(self, first_wait: Duration) -> Self
    where
        At: InStep,
    {
        self.tune(|step, _| step.backoff = Some(first_wait))
    }

    /// How long the last step may wait for locks. By default 10 s, or half its timeout if that is
    /// less.
    pub fn lock_wait(self, limit: Duration) -> Self
    where
        At: InStep,
    {
        self.tune(|step, _| step.lock_wait = Some(limit))
    }

    /// Ends a definition that has neither hook, so that its type is plain `Saga<Data>`.
    pub fn finish(self) -> Saga<Data> {
        self.moved_to(Defined)
    }
}

impl<Data, At> fmt::Debug for Saga<Data, At> {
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
