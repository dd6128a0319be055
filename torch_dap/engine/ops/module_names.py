"""The names of modules and parameters. Modules are held weakly, and parameters not at all."""

import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType

from torch import Tensor, UntypedStorage
from torch.nn import Module, Parameter

from ...tensors.torch_internals import MODULE_CALL, member_at
from ...tensors.values import gradient_of
from ..base.steps import Clock
from .finite import memory_of
from .regions import share_elements

_MAX_ROOTS = 64
# After each vain pass over all objects, a parameter must be asked about this many more times to be worth another.
_PATIENCE = 4


class _Tree:
    """One outermost module's names, which are read again at most once a step when one is not found."""

    def __init__(self, root: Module, step: int, names_seen: dict[str, set[str]]) -> None:
        self.root = weakref.ref(root)
        self._names_seen = names_seen
        self.read(root, step)

    def read(self, root: Module, step: int) -> None:
        self.step = step
        self.paths: dict[int, tuple[weakref.ref[Module], str]] = {
            id(module): (weakref.ref(module), path) for path, module in root.named_modules()
        }
        parameters = [name for name, _ in root.named_parameters()]
        self.has_parameters = bool(parameters)
        self._names_seen["module"].update(path for _, path in self.paths.values())
        self._names_seen["param"].update(parameters)

    def path_of(self, module: Module, step: int) -> str | None:
        found = self.paths.get(id(module))
        if found is not None and found[0]() is module:
            return found[1]
        root = self.root()
        if root is None or self.step == step:
            return None
        self.read(root, step)
        return self.path_of(module, step)


def _members_of(root: Module) -> Iterator[tuple[str, Module, str, Tensor]]:
    for path, module in root.named_modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield f"{path}.{name}".lstrip("."), module, name, tensor


class ModuleNames:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._trees: dict[int, _Tree] = {}
        #: Of all modules and parameters, living or not, under the words of the condition language.
        self.names_seen: dict[str, set[str]] = {"module": set(), "param": set()}
        #: The module whose method, such as `training_step`, calls another: by the method's code and the callee.
        self._callers: dict[tuple[int, int], weakref.ref[Module]] = {}
        self._searched_for: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: The outermost module and the name that each member, by `id`, had when all were last read.
        self._named: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._asked: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._vain_searches = 0
        #: The modules with no parent, as of the last pass over all objects.
        self._parentless: list[weakref.ref[Module]] = []

    def reset(self) -> None:
        """An earlier program's nameless parameters say nothing of the next one's."""
        self._vain_searches = 0

    def roots(self) -> list[Module]:
        """The modules that have run outermost, the largest first."""
        trees = sorted(self._trees.values(), key=lambda tree: -len(tree.paths))
        return [root for tree in trees if (root := tree.root()) is not None]

    def locate(self, calls: Sequence[FrameType], method: FrameType | None, is_rerun: bool) -> tuple[str | None, bool]:
        """The innermost running module's path, and whether the outermost called one has parameters.

        `calls` are the frames of `Module.__call__`, innermost first, and `method` the outermost frame of another
        method of a module, if that is further out still.
        """
        if not calls:
            return None if method is None else "", False
        outermost = calls[-1].f_locals["self"]
        root = outermost if method is None else self._caller(method, outermost)
        tree = self._tree_holding(outermost) if is_rerun else self._tree(root)
        has_parameters = tree.has_parameters and (root is outermost or next(outermost.parameters(), None) is not None)
        for call in calls:  # A module made on the spot has no name, so it goes by its caller's.
            path = tree.path_of(call.f_locals["self"], self._clock.step)
            if path is not None:
                return path, has_parameters
        return "", has_parameters

    def path_from(self, module: object, frame: FrameType | None) -> str | None:
        """The path of a module that is running in the frame."""
        if not isinstance(module, Module):
            return None
        outermost = module
        while frame is not None:
            if frame.f_code is MODULE_CALL:
                outermost = frame.f_locals["self"]
            frame = frame.f_back
        return self._tree_holding(outermost).path_of(module, self._clock.step)

    def path_of(self, module: Module) -> str:
        return self._tree_holding(module).path_of(module, self._clock.step) or ""

    def root_of(self, module: Module) -> Module | None:
        return self._tree_holding(module).root()

    def members(self) -> Iterator[tuple[str, Module, str, Tensor]]:
        """Each known parameter and buffer: its full name, its owner, its name there, and itself."""
        for root in self.roots():
            yield from _members_of(root)

    def member_in(self, tensor: Tensor) -> tuple[str | None, Tensor]:
        """The parameter or buffer whose elements the tensor reaches, as `.data` does. Failing that, the tensor."""
        memory = memory_of(tensor)
        for name, _, _, member in self.members():
            other = memory_of(member)
            if memory is not None and other is not None and share_elements(memory, other):
                return name, member
        return None, tensor

    def names_of(self, wanted: Sequence[Tensor]) -> dict[int, str]:
        """As `names_by_id`, for what is asked in every step: it need name only the wanted, and rarely costs more.

        A program that makes a new parameter for each sample would otherwise pay for a pass over all objects each time.
        """
        names = {id(each): name for each in wanted if (name := self._remembered(each))}
        if all(id(each) in names for each in wanted):
            return names
        names = self.names_by_id()
        unknown = [each for each in wanted if isinstance(each, Parameter) and id(each) not in names]
        asked = 0
        for storage in {memory.untyped_storage() for each in unknown if (memory := memory_of(each)) is not None}:
            if storage not in self._searched_for:
                count = self._asked[storage] = self._asked.get(storage, 0) + 1
                asked = max(asked, count)
        if asked > _PATIENCE * self._vain_searches:
            return self.names_by_id(unknown)
        if asked and self._adopt([module for each in self._parentless if (module := each()) is not None], unknown):
            return self.names_by_id()
        return names

    def names_by_id(self, wanted: Sequence[Tensor] = ()) -> dict[int, str]:
        """Where a wanted parameter belongs to no module that was seen to run, looks through all modules."""
        named: dict[int, tuple[weakref.ref[Module], str]] = {}
        for root in self.roots():
            for name, _, _, tensor in _members_of(root):
                named.setdefault(id(tensor), (weakref.ref(root), name))
        self._named, names = named, {key: name for key, (_, name) in named.items()}
        unknown = (memory_of(each) for each in wanted if isinstance(each, Parameter) and id(each) not in names)
        storages = [memory.untyped_storage() for memory in unknown if memory is not None]
        if any(storage not in self._searched_for for storage in storages):
            self._searched_for.update(storages)
            if not self.search(wanted, with_gradients=True):
                self._vain_searches += 1
                if "torch.distributed.fsdp" in sys.modules:
                    self.search()  # Its modules hold a gathered parameter only while they run.
            return self.names_by_id()
        return names

    def search(self, wanted: Sequence[object] | None = None, with_gradients: bool = False) -> bool:
        """Takes as outermost each module with no parent that holds a wanted module, member or gradient, or any at all.

        Costs a pass over all objects. False when there is none.
        """
        modules = [thing for thing in gc.get_objects() if issubclass(type(thing), Module) and "training" in vars(thing)]
        children = {id(child) for module in modules for child in module.children()}
        parentless = [module for module in modules if id(module) not in children]
        self._parentless = [weakref.ref(module) for module in parentless]
        return self._adopt(parentless, wanted, with_gradients)

    def _adopt(self, modules: Sequence[Module], wanted: Sequence[object] | None, with_gradients: bool = True) -> bool:
        ids, has_found = set(map(id, wanted or ())), False
        for module in modules:
            parameters = list(module.parameters())
            gradients = map(gradient_of, parameters) if with_gradients else ()
            held = (*module.modules(), *parameters, *module.buffers(), *gradients)
            if parameters if wanted is None else ids.intersection(map(id, held)):
                self._tree(module)
                has_found = True
        return has_found

    def _remembered(self, tensor: Tensor) -> str | None:
        if (found := self._named.get(id(tensor))) is None or (root := found[0]()) is None:
            return None
        return found[1] if member_at(root, found[1]) is tensor else None

    def _caller(self, method: FrameType, callee: Module) -> Module:
        # Reading a frame's locals keeps a copy of them alive, so a frame of the user's is read only once.
        key = (id(method.f_code), id(callee))
        caller = self._callers[key]() if key in self._callers else None
        if caller is None:
            found = method.f_locals.get("self")
            caller = found if isinstance(found, Module) else callee
            if len(self._callers) > 4096:
                self._callers.clear()
            self._callers[key] = weakref.ref(caller)
        return caller if self._tree(caller).path_of(callee, self._clock.step) is not None else callee

    def _tree(self, root: Module) -> _Tree:
        tree = self._trees.get(id(root))
        if tree is None or tree.root() is not root:
            if len(self._trees) >= _MAX_ROOTS:
                alive = [(key, tree) for key, tree in list(self._trees.items()) if tree.root() is not None]
                self._trees = dict(sorted(alive, key=lambda item: -len(item[1].paths))[: _MAX_ROOTS // 2])
            tree = self._trees[id(root)] = _Tree(root, self._clock.step, self.names_seen)
            if tree.has_parameters:  # It may hold a known module, whose parameters then take their names from it.
                self._named = {}
        return tree

    def _tree_holding(self, module: Module) -> _Tree:
        trees = (self._tree(root) for root in self.roots())
        return next((t for t in trees if t.path_of(module, self._clock.step) is not None), None) or self._tree(module)
