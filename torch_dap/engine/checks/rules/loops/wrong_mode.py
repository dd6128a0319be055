"""A model is evaluated with dropout on, or goes on training in eval mode.

A trained model ran without gradients and with dropout active, once on that input, and the result was scored against
labels and fed no backward. In train mode only class labels count. In eval mode the rule names the dropout that ignores
the mode. Or a model with dropout or batch normalisation was first trained in train mode, and is left in eval mode from
one validation to the next.

It is quiet about Monte Carlo dropout, an explicit `training=True`, pseudo-labels, frozen batch normalisation, and a
model that is trained in eval mode from the start or for a last phase. A validation that runs with gradients on is
known as one only if several steps follow it, and they call the model from the place that trained it in train mode.
Scoring outside torch, as in NumPy, is missed, since predictions that leave torch may as well be pseudo-labels, actions
or votes.

Example:
    with torch.no_grad():  # model.eval() is missing
        accuracy = (model(inputs).argmax(1) == labels).float().mean()

Fix: Call model.eval() before validation and model.train() after it, and let each dropout follow the model's mode.
"""

import re
import sys
import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import Module

from .....tensors.torch_internals import next_sequence_number
from ....base import source
from ....base.stacks import Author, Site, program_frames
from ....check import FunctionCall
from ....ops.finite import can_be_nonfinite
from ....ops.operation import Operation
from ....ops.table import tensors_in
from ....ops.training import Backward, ModuleCall
from ..observed.graph import goes_through, is_from_compiled_code
from ..observed.program import Observed
from ..observed.tables import Labels, WeakTable
from ..observed.values import Stamp, stamp_of
from ..rule import STEPS_RUNNING, SilentRule

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "nll_loss_nd", "nll_loss", "cross_entropy_loss")
_OTHER_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "binary_cross_entropy")
_CHOOSES_MODE = re.compile(r"train|True")
#: A call is followed until the model has been called this often again, or a backward comes.
_MOST_LATER_CALLS = 3
_MOST_OPERATIONS = 50_000
_MOST_TRIALS_OF_A_LINE = 2
_MOST_BACKWARDS = 500


@dataclass(eq=False)
class _Model:
    may_drop: bool
    #: It has run with gradients in train mode, and the count of updates was then this.
    trained_from: int | None = None
    #: How often it has, and from where. Only ever rarer calls are asked for their place, which takes time.
    training_calls: int = 0
    trained_at: set[Site] = field(default_factory=set)
    trials: Counter[Site | None] = field(default_factory=Counter)
    #: It was not trained when last asked, and is asked again at this count of updates.
    asked_again_at: int = 0
    #: The `eval()` that it is still under, and what has followed that: "", "unclear", "validation", or also "training".
    eval_at: Site | None = None
    since_eval: str = ""
    versions: list[Stamp] = field(default_factory=list)

    def has_trained_at(self, site: Site) -> bool:
        return any(site.stack is each.stack for each in self.trained_at)


@dataclass
class _Trial:
    """One call without gradients, and what becomes of its result."""

    model: "weakref.ref[Module]"
    site: Site
    is_training: bool
    inputs: list[object]
    noisy: Labels[bool] = field(default_factory=Labels)
    is_running: bool = True
    operations: int = 0
    later_calls: int = 0
    dropout_at: Site | None = None
    scored_at: Site | None = None


@dataclass
class _FirstCall:
    """The first after an `eval()`, with gradients on. It is a validation's if the training that follows ignores it."""

    site: Site
    step: int
    #: The sequence numbers of its nodes, which end where the model is called again.
    nodes: range
    backwards: int = 0
    #: The loop that ran in train mode has gone on. Any other loop may be a phase that is meant for eval mode.
    is_resumed: bool = False


class WrongMode(SilentRule):
    steady_events: Collection[str] = ("module_called",)
    steady_functions = ((Module, "train"),)

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._models: WeakTable[Module, _Model] = WeakTable()
        self._running: _Model | None = None
        self._trial: _Trial | None = None
        self._unclear: dict[_Model, _FirstCall] = {}

    def wants_operations(self) -> bool:
        return self._trial is not None or self.attention.hears_operations

    def module_called(self, call: ModuleCall) -> None:
        module = call.module
        model = self._running = self._models.get(module) or self._models.set(module, _Model(_has_dropout(module)))
        if not is_grad_enabled():
            if model.eval_at and not model.since_eval:
                model.since_eval = "validation"
            if model.may_drop:
                self._consider(call, model)
        elif _is_training(module):
            model.eval_at = None
            if self._unclear:
                self._decide(model, is_validation=False)
            if model.trained_from is None:
                model.trained_from = self.observed.optimizers.updates
            model.training_calls += 1
            if model.training_calls.bit_count() == 1:
                model.trained_at.add(self.here())
        elif model.eval_at and model.since_eval != "training":
            self._note_call_in_eval_mode(module, model)

    # Training in eval mode

    def function_called(self, call: FunctionCall) -> None:
        if call.argument(1, "mode") is not False:
            return
        updates = self.observed.optimizers.updates
        trained = [each for each in self._models.items() if each[1].trained_from not in (None, updates)]
        for module, model in trained:
            if module is call.args[0] or any(module is each for each in call.args[0].children()):
                site = self.here()
                recurs = model.eval_at is not None and model.eval_at.stack is site.stack
                if recurs and model.since_eval == "training" and _trains_in_eval_mode(module, model):
                    detail = "It was trained in train mode at first, and in eval mode since this line last ran."
                    self.warn("The model is left in eval mode", site, f"{detail} Dropout and batch statistics are off.")
                self._decide(model, is_validation=False)
                model.eval_at, model.since_eval = site, ""

    def _note_call_in_eval_mode(self, module: Module, model: _Model) -> None:
        if first := self._unclear.get(model):
            first.nodes = range(first.nodes.start, min(first.nodes.stop, next_sequence_number()))
            site = self.here()
            first.is_resumed |= model.has_trained_at(site)
            if self.step > first.step and site.stack is first.site.stack:
                self._decide(model, is_validation=False)  # It is a part of each step, as a detached target is.
        elif model.since_eval:
            model.since_eval, model.versions = "training", _stamps(module)
        elif model.trials[model.eval_at] < _MOST_TRIALS_OF_A_LINE and not model.has_trained_at(self.here()):
            model.trials[model.eval_at] += 1
            model.since_eval, model.versions = "unclear", _stamps(module)
            self._unclear[model] = _FirstCall(self.here(), self.step, range(next_sequence_number(), sys.maxsize))
            self._listen()
        else:
            model.eval_at = None

    def _decide(self, model: _Model, is_validation: bool) -> None:
        if self._unclear.pop(model, None):
            model.eval_at, model.since_eval = model.eval_at if is_validation else None, "training"
            self._listen()

    def _listen(self) -> None:
        for_trial = ("module_returned", "before_backward") if self._trial else ()
        self.steady_events = {"module_called", *for_trial, *(("before_backward",) if self._unclear else ())}
        self.replan()

    # Evaluating with dropout

    def _consider(self, call: ModuleCall, model: _Model) -> None:
        module, trial = call.module, self._trial
        if trial is not None:
            if trial.model() is module:
                trial.later_calls += 1
                if _inputs_of(call) == trial.inputs:
                    self._end(trial, is_innocent=True)
                elif trial.later_calls > _MOST_LATER_CALLS:
                    self._end(trial)
            return
        updates, is_training = self.observed.optimizers.updates, _is_training(module)
        if updates < model.asked_again_at or (not is_training and model.trials[None]):
            return
        key = self.here() if is_training else None
        if model.trials[key] >= _MOST_TRIALS_OF_A_LINE or not self.context.plan.needs_mode:
            return
        if not (self.observed.is_trained(module) or self.observed.parameters.was_loaded(module)):
            model.asked_again_at = 2 * updates + 1
            return
        model.trials[key] += 1
        self._trial = _Trial(weakref.ref(module), self.here(), is_training, _inputs_of(call))
        self._listen()

    def module_returned(self, call: ModuleCall) -> None:
        self._running = None
        if (trial := self._trial) and trial.is_running:
            trial.is_running = False
            # Compiled code shows no dropout among its operations, so its modules must tell.
            active = (each for each in call.module.modules() if isinstance(each, _DROPOUTS) and each.training)
            if not trial.operations and trial.is_training and any(each.p for each in active):
                for result in call.results:
                    trial.noisy.set(result, True)
                trial.scored_at = trial.site if _returns_a_loss(call) else None
            if not trial.noisy:
                self._end(trial, is_innocent=True)
        elif trial and any(map(trial.noisy.get, tensors_in([*call.args, *call.kwargs.values()]))):
            for result in filter(is_from_compiled_code, call.results):
                trial.noisy.set(result, True)

    def operation(self, operation: Operation) -> None:
        trial, drops = self._trial, _is_dropout(operation)
        if drops and self._running:
            self._running.may_drop = True
        if trial is None:
            return
        trial.operations += 1
        # Under `inference_mode`, `broadcast_tensors` arrives whole, and returns views of each of its operands.
        is_view = operation.info.is_view or operation.name == "broadcast_tensors"
        inputs = list(tensors_in(operation.args)) if trial.noisy and not is_view else []
        are_noisy = [bool(trial.noisy.get(each)) for each in inputs]
        if drops and trial.is_running and (trial.is_training or _ignores_mode(operation, trial.model())):
            trial.dropout_at, are_noisy = trial.dropout_at or operation.site, [True]
        elif any(are_noisy) and not trial.scored_at:
            if _scores(operation, trial, [each for each, noisy in zip(inputs, are_noisy, strict=True) if not noisy]):
                trial.scored_at = operation.site
            elif operation.name == "mean" and operation.result.numel() > 1 and not trial.is_running:
                self._end(trial, is_innocent=True)  # It averages several draws.
        for result in tensors_in(operation.result) if any(are_noisy) else ():
            trial.noisy.set(result, True)
        if trial.operations == _MOST_OPERATIONS:
            self._end(trial, is_innocent=True)

    def before_backward(self, backward: Backward) -> None:
        if trial := self._trial:
            self._end(trial, is_innocent=any(map(trial.noisy.get, backward.roots)))
        for model, first in list(self._unclear.items()):
            first.backwards += 1
            if first.backwards > _MOST_BACKWARDS or goes_through(backward, first.nodes):
                self._decide(model, is_validation=False)
            elif self.step >= first.step + STEPS_RUNNING:
                self._decide(model, is_validation=first.is_resumed)

    def finish(self) -> None:
        if self._trial:
            self._end(self._trial)

    def _end(self, trial: _Trial, is_innocent: bool = False) -> None:
        self._trial = None
        self._listen()
        if is_innocent or trial.scored_at is None:
            return
        if trial.is_training:
            related = [("dropout", trial.dropout_at), ("scored by", trial.scored_at)]
            detail = "It ran without gradients and with dropout on, and its result was scored against labels."
            self.warn("The model is evaluated in train mode", trial.site, detail, related)
        elif trial.dropout_at:
            related = [("evaluated by", trial.site), ("scored by", trial.scored_at)]
            detail = "It does not follow model.eval(), and the result was scored against labels."
            self.warn("Dropout stays on in eval mode", trial.dropout_at, detail, related)


def _is_training(module: Module) -> bool:
    return getattr(module, "training", False)  # A frozen TorchScript module has no mode.


def _has_dropout(model: Module) -> bool:
    return any(isinstance(each, _DROPOUTS) and each.p for each in model.modules())


def _stamps(model: Module) -> list[Stamp]:
    return [stamp_of(each) for each in model.parameters() if each.requires_grad]


def _trains_in_eval_mode(module: Module, model: _Model) -> bool:
    layers = list(module.modules())
    depends_on_mode = model.may_drop or any(isinstance(each, _BATCH_NORMS) for each in layers)
    return depends_on_mode and not any(map(_is_training, layers)) and _stamps(module) != model.versions


def _inputs_of(call: ModuleCall) -> list[object]:
    """Equal for two calls on the same values."""
    tensors = [each for each in tensors_in([*call.args, *call.kwargs.values()]) if not each.is_nested]
    if not tensors:
        return [id(each) for each in (*call.args, *call.kwargs.values())]
    return [(stamp_of(each), each.shape, 0 if each.is_sparse else each.storage_offset()) for each in tensors[:1]]


def _returns_a_loss(call: ModuleCall) -> bool:
    """It is given whole numbers beside its first input, which may be labels, and returns a single real one."""
    others = list(tensors_in([*call.args, *call.kwargs.values()]))[1:]
    has_labels = any(each.dtype == torch.int64 for each in others)
    return has_labels and any(each.is_floating_point() and not each.dim() for each in call.results)


def _is_dropout(operation: Operation) -> bool:
    name = operation.name
    if name.endswith("dropout"):
        return bool(operation.arguments.get("train") and operation.arguments.get("p"))
    if name != "bernoulli":
        return False
    return any(p.python_module == "torch.nn.functional" and "dropout" in p.function for p in operation.stack.places[:1])


def _ignores_mode(operation: Operation, model: Module | None) -> bool:
    """A layer that the model does not know, or a call of the function that says nothing of the mode."""
    for frame in program_frames(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.nn.modules.dropout":
            return model is not None and all(each is not frame.f_locals["self"] for each in model.modules())
    caller = next((place for place in operation.stack.places[:2] if place.author is not Author.TORCH), None)
    text = source.statement_text(caller) if caller else ""
    return bool(text) and not _CHOOSES_MODE.search(text)


def _scores(operation: Operation, trial: _Trial, others: list[Tensor]) -> bool:
    """`others` are the operands that dropout has not touched."""
    labels = [each for each in others if each.dim()]
    has_classes = any(not can_be_nonfinite(each) for each in labels)
    if operation.name in _CLASS_LOSSES or (operation.name in ("eq", "ne") and not trial.is_running):
        return has_classes
    is_loss = operation.name.removesuffix("_with_logits") in _OTHER_LOSSES
    return is_loss and bool(labels) and not (trial.is_training or trial.is_running)
