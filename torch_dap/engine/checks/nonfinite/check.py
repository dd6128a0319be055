"""The check that follows non-finite values. It only routes the events to the other files of this folder."""

from collections.abc import Sequence
from traceback import walk_tb

from torch import Tensor
from torch.optim import Optimizer

from ....tensors import devices
from ...base import source
from ...base.hits import Origin, Trigger
from ...base.stacks import Author, Stack, place_of, without_our_frames
from ...check import EVENTS, UPDATE_EVENTS, Check, Needs, Requires
from ...context import Context
from ...ops.custom_functions import CustomFunction
from ...ops.operation import Operation
from ...ops.thread_state import ThreadState
from ...ops.training import Backward, Uncaught, Unexplained, Update
from ...plan import FIRST_STEPS, Watching
from ...report.watched_steps import WatchedSteps
from . import blame
from .births import Births
from .external_values import ExternalValues
from .harm import HarmFinder
from .propagation import Propagation
from .ranks import Ranks
from .report import HarmReports, origin_of
from .reruns import Reruns
from .store import Store
from .tame_updates import TameUpdates
from .unseen_writes import UnseenWrites
from .verdicts.backwards import Backwards
from .verdicts.reads import Reads
from .verdicts.training import Training

#: After a later step with no non-finite value it has nothing to judge, and hears of no step until one comes.
#: After one has come it waits so many steps, since more may follow and each change of plan costs a millisecond.
_CALM_STEPS = 12
_WHILE_DORMANT = {*EVENTS} - {"before_backward", "after_backward", "before_update", "step_ended"}


class NonFinite(Check):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = store = Store(context.marks)
        births, ranks = Births(context.session), Ranks(context.session)
        self._external = ExternalValues(store, births, ranks)
        self._propagation = Propagation(store, births, self._external)
        self._finder = HarmFinder(context, store)
        self._training = training = Training(context)
        self._reports = HarmReports(context, ranks, training.is_on_sound_weights)
        self._reads = Reads(context, store, self._finder, self._reports, training)
        self._backwards = Backwards(context, self._finder, self._reports, training, self._reads.tests)
        self._reruns = Reruns(context, store, ranks)
        self._history = WatchedSteps(context)
        self._tame = TameUpdates(context, store)
        self._unseen = UnseenWrites(context, store)
        #: The store's two counts at the last update.
        self._activity_seen = (0, 0)
        #: The store's count at the end of the last step, and for how many more steps it has to stand still.
        self._last_activity, self._steps_to_rest = 0, 1
        self._is_dormant = False

    def needs(self, step: int) -> Needs:
        session = self._context.session
        self._reports.triggers = active = session.active("harm")
        self._is_dormant, self._steps_to_rest = not self._steps_to_rest, self._steps_to_rest or 1
        return Needs(
            Requires.ORIGINS if active else Requires.HOOKS,
            # Where all is watched it keeps the history, and makes way only for an update on the short way.
            events=_WHILE_DORMANT if self._is_dormant and self._context.plan.is_cheap else None,
            skips_repeats=UPDATE_EVENTS if self._is_dormant else (),
            harm=bool(active),
            until=session.next_change(),
            may_require_more=any(trigger.event == "harm" for trigger in session.triggers),
        )

    def reset(self) -> None:
        """Values keep their origins, since a notebook's data outlives each of its training runs."""
        self._finder.forget()
        self._external.reset()
        self._reports.reset()
        self._training.reset()
        self._reads.forget()
        self._backwards.forget()
        self._steps_to_rest = 1

    def offer_waiting(self, triggers: Sequence[Trigger]) -> None:
        self._backwards.offer_to(triggers)
        for harm, state in self._reads.waiting.unresolved():
            self._reports.report(harm, state, among=triggers)

    def origin_of(self, tensor: Tensor) -> Origin | None:
        provenance = blame.first_to_blame(self._store.provenances_of(tensor).values())
        return origin_of(provenance.birth, self._context.session.scope) if provenance else None

    def before_write(self, operation: Operation) -> None:
        if operation.info.scans and self._context.missed_some and not self._external.has_vetted(operation.target):
            with self._context.shield():
                self._external.vet(operation)

    def before_operation(self, operation: Operation) -> None:
        operation.memo[Propagation] = self._propagation.before(operation)
        if operation.is_suspect and operation.writes and self._context.plan.wants_harm:
            if operation.phase == "optimizer":
                self._backwards.before_write(operation)
            elif operation.phase == "forward" and self._training.has_gradients:
                self._reports.report(self._finder.of_coming_write(operation), operation.state)

    def before_custom_function(self, operation: CustomFunction) -> None:
        self._unseen.before_function(operation)

    def after_custom_function(self, operation: CustomFunction) -> None:
        self._unseen.after_function(operation)

    def pointer_taken(self, state: ThreadState, tensor: Tensor) -> None:
        self._unseen.pointer_taken(state, tensor)

    def graph_replayed(self, state: ThreadState, stepped: list[Optimizer]) -> None:
        self._external.forget_vetting()
        if self._is_dormant:
            self._context.session.replan()
        if stepped and self._context.plan.wants_harm:
            parameters = [each for one in stepped for group in one.param_groups for each in group["params"]]
            self._unseen.after_replay(parameters)
            self._reports.report(self._finder.of_update(parameters, []), state)

    def suspect_operation(self, operation: Operation) -> None:
        self._unseen.note_read(operation)
        spoiled = operation.memo[self] = self._propagation.follow(operation, operation.memo.get(Propagation, {}))
        if spoiled and not spoiled[0][0].new:
            self._finder.note_passed_on(operation, spoiled[0][1])
        self._wake_if_active()

    def after_operation(self, operation: Operation) -> None:
        if operation.is_suspect and self._context.plan.wants_harm:
            finder, spoiled = self._finder, operation.memo.get(self, ())
            writes = (finder.of_write(operation, output, found) for output, found in spoiled if output.is_written)
            self._reads.operation(operation, operation.memo.get(Propagation, {}))
            self._reports.report(None if operation.has_hit else next(filter(None, writes), None), operation.state)

    def operation_failed(self, operation: Operation, error: Exception) -> None:
        if self._context.plan.wants_harm:
            self._reports.report(self._finder.of_failure(operation, error), operation.state)

    def operations_missed(self) -> None:
        self._external.forget()
        self._finder.forget()
        self._reads.streaks.clear()

    def value_read(self, state: ThreadState, tensor: Tensor, how: str) -> None:
        if how in ("numpy", "tolist"):
            self._external.note_leaving(tensor)
        self._reads.read(state, tensor, how)
        self._wake_if_active()

    def before_backward(self, backward: Backward) -> None:
        plan, losses = self._context.plan, backward.losses
        backward.memo[self] = self._store.activity
        if not plan.wants_harm or backward.is_deferred:
            return
        if losses and self._context.loss_scale.is_on and not plan.needs_mode:
            # With no provenance to tell a scaled overflow from a bad loss, the loss before the scaling is judged.
            losses = [] if backward.unscaled_loss is None else [backward.unscaled_loss]
        is_finite = plan.watching is Watching.OPERATIONS and self._history.note_loss(backward)
        bad_loss = None if is_finite else self._finder.of_loss(losses)
        self._backwards.before_backward(backward, bad_loss)
        if backward.accumulates:
            if self._reads.has_work:
                self._reads.waiting.settle(backward.roots)
                self._reads.tests.settle()
            if bad_loss is None:
                self._reads.tests.sound_backward()

    def after_backward(self, backward: Backward) -> None:
        context = self._context
        saw_something = not context.plan.needs_mode or self._store.activity != backward.memo.get(self)
        self._training.has_gradients |= backward.accumulates
        if context.plan.wants_harm and context.plan.watching is Watching.OPERATIONS:
            self._history.after_backward(backward)
        if context.plan.wants_harm and not backward.is_deferred:
            self._backwards.after_backward(
                backward, self._finder.of_gradients(backward.parameters) if saw_something else None
            )

    def before_update(self, update: Update) -> None:
        # A fused optimizer is given GradScaler's overflows, and skips them itself.
        if devices.has_captured and self._context.plan.wants_harm and not hasattr(update.optimizer, "found_inf"):
            self._unseen.after_replay([each.grad for each in update.with_gradients if each.grad is not None])
        plan = self._context.plan
        if plan.wants_harm:
            self._training.note(update.optimizer)
            self._backwards.before_update(update, plan.needs_mode and self._store.activity != self._activity_seen[0])
        update.is_tame = update.may_go_unwatched and self._tame.is_tame(update)

    def after_update(self, update: Update) -> None:
        plan, store = self._context.plan, self._store
        if self._is_dormant and plan.is_cheap:
            # The watcher has tested one that ran without the mode. Under it, a foreign kernel shows only now.
            if not update.was_paused:
                self._unseen.after_update(update)
                self._wake_if_active()
            if self._last_activity == store.activity:
                return
        if update.was_unwatched:
            self._tame.test_result(update)
        if not plan.wants_harm:
            return
        if plan.needs_mode:
            self._unseen.after_update(update)
        if plan.watching is Watching.OPERATIONS:
            self._history.after_update(update)
        self._reads.tests.updated()
        seen, self._activity_seen = self._activity_seen, (store.activity, store.suspicious_activity)
        if plan.needs_mode and seen[0] == store.activity:
            self._backwards.after_update(update, is_spoiled=False)
            return
        updated = update.with_gradients
        states = [
            (parameter, str(key), value)
            for parameter in (updated if plan.needs_mode else ())
            for key, value in update.optimizer.state.get(parameter, {}).items()
            if isinstance(value, Tensor)
        ]
        harm = self._finder.of_update(updated, states)
        self._backwards.after_update(update, is_spoiled=harm is not None)
        self._reports.report(harm, update.state)
        if seen[1] != store.suspicious_activity:
            self._reports.report(self._finder.of_buffers(), update.state)

    def reproduced(self, real: Tensor, again: Tensor, note: str | None) -> None:
        self._reruns.reproduced(real, again, note)
        self._wake_if_active()

    def unexplained(self, results: Unexplained) -> None:
        self._reruns.unexplained(results)
        self._wake_if_active()

    def settled(self, event: Backward | Update) -> None:
        if isinstance(event, Update):
            self.after_update(event)
            return
        event.is_deferred = False
        self.before_backward(event)
        event.memo[self] = None
        self.after_backward(event)

    def scale_updated(self, state: ThreadState, skips_in_a_row: int, scale: float) -> None:
        if skips_in_a_row:
            self._backwards.refuse()
        if not self._backwards.explains(skips_in_a_row):
            self._reports.report(self._finder.of_scaler(skips_in_a_row, scale), state)

    def exception(self, uncaught: Uncaught) -> None:
        harm = self._finder.of_uncaught(uncaught.state, uncaught.error) if self._context.plan.wants_harm else None
        reads = self._reads.unresolved()
        if harm is not None:
            raised_through = list(walk_tb(without_our_frames(uncaught.error.__traceback__)))[::-1]
            stack = Stack(tuple(place_of(frame, line) for frame, line in raised_through))
            uncaught.offers += self._reports.offers(harm, uncaught.state, stack)
        elif self._context.plan.wants_harm:
            for waiting, _ in [*self._backwards.unresolved(), *reads]:
                uncaught.offers += self._reports.offers(waiting, uncaught.state, waiting.stack or Stack(()))

    def step_ended(self, step: int) -> None:
        self._finder.forget_recent()
        self._rest_if_calm()
        if step == 0:
            for place in self._context.sites.places_seen():
                if place.author is Author.USER:
                    source.keep(place.file)
        if self._reads.has_work:
            with self._context.shield():
                self._reads.waiting.settle()
                self._reads.tests.step_ended()

    def finish(self) -> None:
        if self._context.plan.wants_harm:
            with self._context.shield():
                for harm, state in self._backwards.unresolved():
                    self._reports.report(harm, state)
                self._reads.waiting.settle()
                self._reads.tests.finish()

    def _rest_if_calm(self) -> None:
        plan = self._context.plan
        is_all_watched = plan.watching is Watching.OPERATIONS and self._context.session.step > FIRST_STEPS
        was_active, self._last_activity = self._last_activity != self._store.activity, self._store.activity
        if not (plan.is_cheap or is_all_watched):  # What it has seen inside calls, it will not see in a cheap step.
            return
        if was_active or self._reads.has_work or self._backwards.has_work or devices.has_captured:
            self._steps_to_rest = _CALM_STEPS
        elif not self._is_dormant:
            self._steps_to_rest -= 1
            if not self._steps_to_rest:
                self._context.session.replan()

    def _wake_if_active(self) -> None:
        """Any new plan wakes it too."""
        if self._is_dormant and (self._last_activity != self._store.activity or self._reads.has_work):
            self._context.session.replan()
