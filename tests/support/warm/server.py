"""Imports torch, then forks for each client. The fork leaves the loop and runs the client's command line."""

import builtins
import copy
import ctypes
import fcntl
import gc
import importlib
import io
import marshal
import multiprocessing.process
import os
import re
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType

# Each needs those before it. An optimizer imports the last on its first step.
PRELOADED = ["numpy", "numpy.random", "torch", "torch._dynamo"]
HIDDEN = re.compile(r"numpy|torch|functorch")
# A client with another value for one of these gets a cold start. Lightning sets PYTORCH_NVML_*, which is read later.
READ_AT_START = re.compile(r"PYTHON(?!UNBUF|IOENC|_EXEC)|(OMP|MKL|LC|LD|CUDA|(PY)?TORCH(?!_DAP|_NCCL|_NVML))_|LANG")


class Preloaded:
    """Keeps the modules out of `sys.modules` until they are imported, so that import hooks fire as in a cold start."""

    def __init__(self):
        self._groups, path = [], list(sys.path)
        for root in PRELOADED:
            before = set(sys.modules)
            importlib.import_module(root)
            self._groups.append((root, [name for name in sys.modules if name not in before and HIDDEN.match(name)]))
        sys.path[:] = path  # An older torch adds a temporary folder.
        self._modules = {name: sys.modules[name] for _, names in self._groups for name in names}
        self.torch, self.random = sys.modules["torch"], sys.modules["numpy.random"]

    def hide(self):
        for name in self._modules:
            del sys.modules[name]
        del self.torch._dynamo  # torch imports it when the attribute is asked for.
        sys.meta_path.insert(0, self)
        self._usual_finders = list(sys.meta_path)

    def find_spec(self, name, path=None, target=None):
        if name not in self._modules:
            return None
        spec = copy.copy(vars(self._modules[name]).get("__spec__")) or importlib.machinery.ModuleSpec(name, None)
        spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        asked = module.__name__
        sys.modules[asked] = self._modules.pop(asked)
        hooks = [finder for finder in sys.meta_path if finder not in self._usual_finders]
        while any(asked in names for _, names in self._groups):
            root, names = self._groups.pop(0)
            names = [name for name in names if name in self._modules]
            awaited = [name for name in names if name == root or any(hook.find_spec(name, None) for hook in hooks)]
            sys.modules.update({name: self._modules.pop(name) for name in names if name not in awaited})
            for name in awaited:
                importlib.import_module(name)


def serve(listener, environment):
    """Returns only in a fork that is to run a program."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return supervise(connection, environment)
        connection.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def supervise(connection, own_environment):
    """Tells the client the program's pid, or 0 for a cold start, and then its status."""
    _, received, _, _ = socket.recv_fds(connection, 1, 250)
    with connection.makefile("rb") as requests:
        arguments, folder, environment, numbers = marshal.load(requests)
    names = filter(READ_AT_START.match, {*environment, *own_environment})
    if not split_options(arguments) or any(environment.get(name) != own_environment.get(name) for name in names):
        connection.sendall(b"0\n")
        os._exit(0)
    if not (program := os.fork()):
        connection.close()
        os.setsid()
        take_descriptors(received, numbers)
        os.chdir(folder)
        return arguments, environment
    for descriptor in received:
        os.close(descriptor)
    threading.Thread(target=kill_with_client, args=(connection, program)).start()
    with suppress(ConnectionError):
        connection.sendall(b"%d\n" % program)
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    has_ended.set()
    with suppress(ConnectionError):
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def kill_with_client(connection, program):
    with suppress(ConnectionError):
        connection.recv(1)
    if not has_ended.is_set():
        for kill in (os.killpg, os.kill):  # It may not have its group yet.
            with suppress(ProcessLookupError):
                kill(program, signal.SIGKILL)


def split_options(arguments):
    """The interpreter's options and the rest, or None if only a new interpreter can do what they ask."""
    for options in ([], ["-u"], ["-X", "frozen_modules=off"], ["-Xfrozen_modules=off"]):
        rest = arguments[len(options) :]
        if arguments[: len(options)] == options and rest and (rest[0] in ("-m", "-c") or os.path.exists(rest[0])):
            return options, rest
    return None


def take_descriptors(received, numbers):
    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(spare, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def take_environment(environment, mark):
    # /proc shows the environment that the server began with, so this one is overwritten where it lies.
    if len(environment.get(mark, "")) == len(os.environ[mark]):
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        ctypes.memmove(getenv(mark.encode()), environment[mark].encode(), len(environment[mark]))
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()


def open_streams(is_unbuffered):
    encoding, _, errors = os.environ.get("PYTHONIOENCODING", "").partition(":")
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        buffering = 0 if is_unbuffered and number else -1
        file = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
        getattr(file, "raw", file).name = f"<{name}>"
        stream = io.TextIOWrapper(
            file,
            encoding or old.encoding,
            old.errors if number == 2 or not encoding else errors or "strict",
            newline="\n",
            line_buffering=not is_unbuffered and (number == 2 or file.isatty()),
            write_through=is_unbuffered,
        )
        stream.mode = old.mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def new_main():
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    return vars(main)


server, has_ended = sys.modules["__main__"], threading.Event()
listener, mark, own_environment = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], dict(os.environ)
gc.disable()
preloaded = Preloaded()
preloaded.hide()
# Otherwise each fork spends most of its time collecting torch's objects as it exits.
gc.freeze()
gc.enable()

arguments, environment = serve(listener, own_environment)
options, (first, *rest) = split_options(arguments)
take_environment(environment, mark)
open_streams("-u" in options or bool(environment.get("PYTHONUNBUFFERED")))
preloaded.torch.default_generator.seed()
preloaded.random.seed()
sys.orig_argv = [sys.executable, *arguments]
variables = new_main()
try:
    if first == "-m":
        sys.argv, sys.path[0] = ["-m", *rest[1:]], os.getcwd()
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        exec(compile(rest[0], "<string>", "exec"), variables)
    elif os.path.isdir(path := os.path.join(os.getcwd(), first)):
        sys.argv, sys.path[0] = [first, *rest], path
        runpy._run_module_as_main("__main__", alter_argv=False)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(path))
        loader = SourceFileLoader("__main__", path)
        variables.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec"), variables)
except BaseException as error:
    error.__traceback__ = error.__traceback__.tb_next  # Leaves this frame out of what the interpreter prints.
    raise
