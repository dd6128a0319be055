"""Seeded fuzzing of the adapter's own parsers. TORCH_DAP_FUZZ sets the length of the run."""

import ast
import contextlib
import itertools
import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.dap import Refused
from torch_dap.adapter import agent_link, arguments
from torch_dap.adapter.framing import Decoder, FramingError, decode, encode
from torch_dap.adapter.peer import RequestError
from torch_dap.adapter.settings import SETTINGS, SettingsError, read_settings
from torch_dap.agent import entry
from torch_dap.conditions.scope import SCOPE_KEYS

fuzz = settings(
    max_examples=int(os.environ.get("TORCH_DAP_FUZZ", "150")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def json_values(keys):
    leaves = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.sampled_from(["op", "1:", "nan"])
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=8
    )


def json_objects(*known_keys):
    keys = st.text(max_size=8) | st.sampled_from(["", *known_keys])
    return st.dictionaries(keys, json_values(keys), max_size=4)


@fuzz
@given(st.lists(json_objects(), max_size=4), st.lists(st.integers(0, 400)))
def test_messages_survive_any_cutting_of_the_stream(messages, cuts):
    data, decoder = b"".join(map(encode, messages)), Decoder()
    edges = [0, *sorted(cuts), None]
    bodies = [body for start, end in itertools.pairwise(edges) for body in decoder.feed(data[start:end])]
    assert list(map(decode, bodies)) == messages


@fuzz
@given(
    st.lists(
        st.binary(max_size=30) | st.sampled_from([b"Content-Length:", b" 2", b"9" * 30, b"\r\n", b"\r\n\r\n", b"{}"])
    )
)
def test_any_bytes_give_objects_or_a_named_error(pieces):
    decoder = Decoder()
    with contextlib.suppress(FramingError):
        for body in (body for piece in pieces for body in decoder.feed(piece)):
            with contextlib.suppress(ValueError):
                assert isinstance(decode(body), dict)


@fuzz
@given(json_objects(*(setting.key for setting in SETTINGS), *SCOPE_KEYS))
def test_any_configuration_is_read_or_refused(configuration):
    with contextlib.suppress(SettingsError):
        read = read_settings(configuration)
        assert read_settings(read) == read


@fuzz
@given(
    st.sampled_from(sorted(arguments.SHAPES)),
    json_objects("threadId", "frameId", "source", "path", "breakpoints", "line"),
)
def test_any_arguments_are_passed_or_refused(command, given_arguments):
    with contextlib.suppress(RequestError):
        passed = arguments.checked(command, given_arguments)
        assert arguments.checked(command, passed) == passed


@fuzz
@given(st.text())
def test_user_text_reaches_the_agent_as_data(text):
    call, harmless = (ast.parse(agent_link.expression("condition", each), mode="eval").body for each in (text, ""))
    (packed,) = call.args
    assert (ast.dump(call.func), entry._unpack(packed.value)) == (ast.dump(harmless.func), text)


_COMMANDS = st.sampled_from(["break", "watch", "list", "clear", "scope", "help", "", "x"])
_WORDS = st.sampled_from(
    [
        *SCOPE_KEYS,
        *[
            "absmax",
            ">",
            "1",
            ";",
            "hits",
            "%",
            "0",
            "if",
            "table",
            ".grad",
            "[",
            "]",
            "{",
            "}",
            "=",
            ",",
            "'",
            '"',
            "all",
            "clear",
            "3:",
        ],
    ]
)


@fuzz
@given(_COMMANDS, st.lists(_WORDS | st.text(" \t\n\\é🐍*?[(", max_size=3), max_size=6), st.sampled_from([" ", ""]))
def test_any_console_line_is_run_or_refused(playground, command, words, separator):
    line = f".{command} {separator.join(words)}"
    playground.client.request("completions", text=line, column=len(line) + 1, frameId=playground.stop.frame_id)
    try:
        playground.stop.console(line)
    except Refused as refusal:
        assert "torch-dap failed" not in str(refusal)
    playground.stop.console(".clear")
