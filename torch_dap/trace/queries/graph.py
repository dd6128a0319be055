"""`graph`: data flow as DOT or Mermaid."""

import re
from collections.abc import Iterable, Iterator

from ..errors import TraceError
from ..events import Event, RecordedTensor

GRAPH_FORMATS = ("dot", "mermaid")
# What a node takes in memory until the graph is written, with room to spare.
_NODE_BYTES = 4000
_LINES_OF_OUTPUTS = 3


class Graph:
    def __init__(self, memory_limit: int) -> None:
        self._most = memory_limit // _NODE_BYTES
        #: Each node's lines of text, and whether it holds a non-finite value.
        self._nodes: dict[str, tuple[list[str], bool]] = {}
        self._edges: dict[tuple[str, str], None] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def add_flow(self, events: Iterable[Event]) -> None:
        """Every chosen event. What it reads from elsewhere becomes a node too."""
        for event in events:
            node = self._add(event)
            for tensor in event.inputs:
                producer = tensor.producer
                inside = producer is not None and _name(producer) in self._nodes
                self._edges[_name(producer) if producer and inside else self._add_source(tensor), node] = None

    def add_path(self, harm: Event) -> None:
        """The non-finite tensors that lead to a harm, back to its origin."""
        origin = (harm.part.harm_at(harm.id)["origin"] or {}).get("address")
        self._add(harm)
        waiting, readers = [harm], {harm.id: set[int]()}
        found = {harm.id: harm}
        while waiting:
            event = waiting.pop()
            spoiled = (tensor.producer for tensor in event.inputs if tensor.nonfinite)
            for producer in filter(None, () if event.address and event.address == origin else spoiled):
                readers.setdefault(producer.id, set()).add(event.id)
                if producer.id not in found:
                    self._require_room(len(found))
                    found[producer.id] = producer
                    waiting.append(producer)
        # Masks and other births join the path too. They are left out, unless the origin itself was not recorded.
        on_path = {event.id for event in found.values() if origin and event.address == origin} or set(found)
        for number in sorted(found):
            if number in on_path:
                on_path |= readers[number]
                node = self._add(found[number])
                self._edges.update(dict.fromkeys((node, _name(found[reader])) for reader in sorted(readers[number])))

    def render(self, format: str) -> str:
        if format not in GRAPH_FORMATS:
            raise TraceError(f"there is no graph format {format!r}: choose from {', '.join(GRAPH_FORMATS)}")
        return "\n".join(self._dot() if format == "dot" else self._mermaid()) + "\n"

    def _add(self, event: Event) -> str:
        if event.kind == "harm":
            lines = [event.part.harm_at(event.id)["message"].partition("\n")[0]]
        else:
            where = " ".join(filter(None, [event.address, event.place and event.place.short]))
            lines = [event.path, where, *map(str, event.outputs[:_LINES_OF_OUTPUTS])]
        self._require_room(len(self._nodes))
        self._nodes[_name(event)] = ([line for line in lines if line], any(t.nonfinite for t in event.outputs))
        return _name(event)

    def _add_source(self, tensor: RecordedTensor) -> str:
        name = f"s{tensor.key[0]}_{tensor.slot}".replace("-", "m")
        producer = tensor.producer
        kind = (
            (tensor.param or "parameter")
            if tensor.is_parameter
            else "input"
            if producer is None
            else f"from {producer}"
        )
        self._nodes[name] = ([kind, str(tensor)], tensor.nonfinite)
        return name

    def _require_room(self, nodes: int) -> None:
        if nodes > self._most:
            raise TraceError(f"a graph of over {self._most} nodes is over the memory limit: choose fewer operations")

    def _dot(self) -> Iterator[str]:
        yield "digraph trace {"
        yield '  node [shape=box, fontname="monospace"];'
        for name, (lines, spoiled) in self._nodes.items():
            label = "\\n".join(_dot_text(line) for line in lines)
            yield f'  {name} [label="{label}"{", color=red" * spoiled}];'
        yield from (f"  {source} -> {target};" for source, target in self._edges)
        yield "}"

    def _mermaid(self) -> Iterator[str]:
        yield "flowchart TD"
        yield "  classDef nonfinite stroke:red"
        for name, (lines, spoiled) in self._nodes.items():
            yield f'  {name}["{"<br/>".join(map(_mermaid_text, lines))}"]{":::nonfinite" * spoiled}'
        yield from (f"  {source} --> {target}" for source, target in self._edges)


def _name(event: Event) -> str:
    return f"e{event.id}".replace("-", "m")


def _dot_text(text: str) -> str:
    return re.sub(r'[\\"]', r"\\\g<0>", re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)).replace("&", "&amp;")


def _mermaid_text(text: str) -> str:
    """Anything that Mermaid, Markdown or HTML could act on becomes an entity."""
    return re.sub(r"[^\w ./:,+×…()\[\]-]", lambda match: f"#{ord(match[0])};", text)
