"""What the recorder remembers of live tensors: who produced each, and its measures. It keeps no storage alive."""

from dataclasses import dataclass
from weakref import ref

from torch import Tensor, UntypedStorage

from ..schema import Measures

Key = tuple[int, int]
"""A row of `tensors`: its event and slot."""

# A data set is cut into ever new slices, and is never written.
_MOST_VIEWS = 256


@dataclass(slots=True)
class Known:
    event: int
    slot: int
    step: int
    producer: int | None
    measures: Measures | None
    #: The measures can be trusted only while `Storages.epoch` is still this.
    epoch: int

    @property
    def key(self) -> Key:
        return self.event, self.slot


class Memory:
    """One storage."""

    __slots__ = ("is_shared", "names", "views", "writer")

    def __init__(self, is_shared: bool = False) -> None:
        self.views: dict[object, Known] = {}
        self.writer: int | None = None
        #: NumPy or a collective may write it with no operation to tell us.
        self.is_shared = is_shared
        #: The names of the views that are parameters.
        self.names: dict[object, str | None] = {}

    def remember(self, view: object, known: Known) -> None:
        if len(self.views) >= _MOST_VIEWS:
            # The oldest is the whole tensor, which is wanted again and again.
            self.views = dict([next(iter(self.views.items()))])
        self.views[view] = known


Location = tuple[Memory, object]
"""A tensor's storage, and what tells it from the other views of that storage."""


class Storages:
    def __init__(self) -> None:
        self._memories: dict[ref[UntypedStorage], Memory] = {}
        #: Advanced whenever operations may have run unseen.
        self.epoch = 0

    def find(self, tensor: Tensor) -> Location:
        if tensor.is_nested:
            return Memory(), None
        try:
            storage = tensor.untyped_storage()
            view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        except (RuntimeError, NotImplementedError):  # A sparse tensor has no storage of its own.
            return Memory(), None
        # torch keeps one Python object for as long as the storage lives.
        memories = self._memories
        memory = memories.get(ref(storage))
        if memory is None:
            # A conjugate view looks just like its base.
            memory = memories[ref(storage, memories.pop)] = Memory(is_shared=view[3].is_complex)
        if not storage.resizable():
            memory.is_shared = True
        return memory, view
