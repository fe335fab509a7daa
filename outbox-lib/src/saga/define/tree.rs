//! Adds to a definition's tree of steps, and notes the mistakes that the compiler cannot see.

use std::sync::Arc;

use outbox_core::{
    saga::{
        code::{CommandBuilder, StepCode},
        plan::{Action, Kind, Plan, Step},
    },
    schema::{PLAIN_NAME, is_plain_name},
};

use crate::saga::definition::Definition;

impl Definition {
    pub(in crate::saga) fn plan_mut(&mut self) -> &mut Plan {
        Arc::make_mut(&mut self.code.plan)
    }

    pub(super) fn forbid(&mut self, is_broken: bool, mistake: impl Into<String>) {
        if is_broken {
            self.code.mistake.get_or_insert_with(|| mistake.into());
        }
    }

    /// Notes a mistake about the last step, whose name goes in place of `{}`.
    pub(super) fn forbid_if(
        &mut self,
        mistake: &str,
        is_broken: impl FnOnce(&Step, &StepCode) -> bool,
    ) {
        let Some(last) = self.last else { return };
        let step = &self.code.plan.steps[last];
        let mistake = mistake.replace("{}", &format!("{:?}", step.name));
        self.forbid(is_broken(step, &self.code.steps[last]), mistake);
    }

    /// The name in the plan of a step that is added now.
    fn full_name(&self, name: &str) -> String {
        match self.parent.map(|parent| &self.code.plan.steps[parent]) {
            Some(block) if block.action.is_loop() => format!("{}[].{name}", block.name),
            Some(block) => format!("{}.{name}", block.name),
            None => name.into(),
        }
    }

    /// For a step that the user does not name: `name`, or else `name2`, and so on.
    pub(super) fn free_name(&self, name: &str) -> String {
        let numbered = (2..).map(|number: u32| format!("{name}{number}"));
        let mut names = std::iter::once(name.to_owned()).chain(numbered);
        let is_free = |name: &String| self.code.plan.step_named(&self.full_name(name)).is_none();
        names.find(is_free).unwrap_or_default()
    }

    /// Adds a step after the last one, and makes it the last.
    pub(super) fn add(
        &mut self,
        name: &str,
        kind: Kind,
        action: Action,
    ) -> (&mut Step, &mut StepCode) {
        self.forbid(
            !is_plain_name(name),
            format!("the step's name {name:?} must be {PLAIN_NAME}"),
        );
        let (name, index) = (self.full_name(name), self.code.steps.len());
        let is_taken = self.code.plan.step_named(&name).is_some();
        self.forbid(
            is_taken,
            format!("two steps are named {name:?}: rename one"),
        );
        let step = Step {
            parent: self.parent,
            ..Step::new(&name, index, kind, action)
        };
        self.plan_mut().steps.push(step);
        self.code.steps.push(StepCode::default());
        self.last = Some(index);
        let steps = &mut Arc::make_mut(&mut self.code.plan).steps;
        (&mut steps[index], &mut self.code.steps[index])
    }

    pub(super) fn tune(&mut self, change: impl FnOnce(&mut Step, &mut StepCode)) {
        if let Some(last) = self.last {
            let steps = &mut Arc::make_mut(&mut self.code.plan).steps;
            change(&mut steps[last], &mut self.code.steps[last]);
        }
    }

    /// The next steps go inside the last one.
    pub(super) fn enter(&mut self) {
        self.parent = self.last;
    }

    /// Ends the step that was entered, and makes it the last.
    pub(super) fn leave(&mut self) {
        self.last = self.parent;
        self.parent = self
            .parent
            .and_then(|block| self.code.plan.steps[block].parent);
    }

    pub(super) fn add_command(
        &mut self,
        name: &str,
        kind: Kind,
        action: Action,
        command: CommandBuilder,
    ) {
        let is_usable = command.name.len() <= 255
            && command.content_type.len() <= 255
            && command.service.is_none_or(is_plain_name);
        self.add(name, kind, action).1.command = Some(command);
        self.forbid_if(
            &format!(
                "the command of {{}} needs a NAME of up to 255 bytes, and a SERVICE of {PLAIN_NAME}"
            ),
            |_, _| !is_usable,
        );
    }

    pub(super) fn add_undo(&mut self, undo: CommandBuilder) {
        self.forbid_if(
            "{} is a block, and cannot have an undo: give one to each step inside it",
            |step, _| step.action.is_block(),
        );
        self.forbid_if(
            "{} is a child saga, which undoes its own steps: remove this undo",
            |step, _| matches!(step.action, Action::Child(_)) && step.has_undo,
        );
        self.forbid_if(
            "{} has two undos: give each effect a step of its own",
            |step, _| step.has_undo,
        );
        // Another service's barrier knows nothing of the step, and would take the undo for
        // needless.
        self.forbid_if(
            "the undo of {} must go to the service that runs the step",
            |_, code| {
                code.command
                    .as_ref()
                    .is_none_or(|command| command.service != undo.service)
            },
        );
        self.forbid_if("the undo of {} needs a NAME of up to 255 bytes", |_, _| {
            undo.name.len() > 255
        });
        let Some(last) = self.last else { return };
        self.code.steps[last].undo = Some(undo);
        let plan = self.plan_mut();
        for step in plan.loops_around(last).into_iter().chain([last]) {
            plan.steps[step].has_undo = true;
        }
    }
}
