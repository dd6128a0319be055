"""Checks before a launch, for mistakes that debugpy reports late, as a timeout or a traceback."""

import asyncio
import contextlib
import os
import sys

from .framing import Json
from .peer import RequestError

_OLDEST_FOR_DEBUGPY = (3, 10)
_PROBE = "import sys; sys.stdout.write('python %d %d' % sys.version_info[:2])"
_PROBE_SECONDS = 20


def check_program(arguments: Json) -> None:
    folder, program = arguments.get("cwd") or "", arguments.get("program")
    if _runs_elsewhere(arguments) or not isinstance(folder, str):
        return
    if folder and not os.path.isdir(folder):
        raise RequestError(f'The working folder {folder} does not exist: check "cwd".')
    if isinstance(program, str) and not os.path.exists(path := os.path.join(folder, program)):
        raise RequestError(f'The program {os.path.abspath(path)} does not exist: check "program".')


async def check_interpreter(arguments: Json) -> None:
    python = arguments.get("python") or arguments.get("pythonPath")
    if isinstance(python, list) and len(python) == 1:
        python = python[0]
    # A longer list is a wrapper, which may do anything.
    if not isinstance(python, str) or python == sys.executable or _runs_elsewhere(arguments):
        return
    in_terminal = arguments.get("console", "internalConsole") != "internalConsole"
    if in_terminal and not os.path.dirname(python):
        return  # The terminal's PATH is not ours.
    folder = arguments.get("cwd")
    try:
        words = (await _probe(python, folder if isinstance(folder, str) and folder else None)).split()[-3:]
    except TimeoutError:
        return  # It may only be slow; debugpy has its own timeout.
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f'The interpreter {python} cannot be started ({reason}): check "python".') from None
    if len(words) != 3 or words[0] != "python" or not (words[1] + words[2]).isdecimal():
        raise RequestError(f'{python} is not a working Python interpreter: check "python".')
    if (int(words[1]), int(words[2])) < _OLDEST_FOR_DEBUGPY:
        raise RequestError(f"{python} is Python {words[1]}.{words[2]}, which is too old: torch-dap needs 3.11.")


def _runs_elsewhere(arguments: Json) -> bool:
    return "debugLauncherPath" in arguments or "debugAdapterHost" in arguments


async def _probe(python: str, folder: str | None) -> str:
    null, pipe = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        python, "-S", "-c", _PROBE, stdin=null, stdout=pipe, stderr=null, cwd=folder
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _PROBE_SECONDS)
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    return output.decode(errors="replace")
