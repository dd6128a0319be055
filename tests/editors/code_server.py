"""Real VS Code with the built extension in a fresh profile: code-server, shown in headless Chromium."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
import venv
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright

from tests.editors.workbench import PATIENCE, Workbench

PROJECT = Path(__file__).parents[2]
EXTENSION = PROJECT / "vscode_extension"
CODE_SERVER = Path(os.environ.get("TORCH_DAP_TOOLS", PROJECT / ".tools")).resolve() / "code-server"

SETTINGS = {
    "chat.disableAIFeatures": True,
    "debug.openDebug": "openOnSessionStart",
    "editor.minimap.enabled": False,
    "editor.stickyScroll.enabled": False,
    "extensions.autoCheckUpdates": False,
    "extensions.autoUpdate": False,
    "extensions.ignoreRecommendations": True,
    "files.autoSave": "off",
    "git.enabled": False,
    "json.schemaDownload.enable": False,
    "remote.autoForwardPorts": False,
    "search.followSymlinks": False,
    "telemetry.telemetryLevel": "off",
    "terminal.integrated.gpuAcceleration": "off",
    "workbench.colorTheme": "Dark Modern",
    # A tooltip would cover the next thing to click.
    "workbench.hover.delay": 1_000_000,
    "workbench.reduceMotion": "on",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
NOT_THE_USERS = re.compile(
    r"_*(editable_*(impl_)?)?(torch_dap|debugpy|pygls|lsprotocol|c?attrs?|rich|xlsxwriter)\b|.*\.pth$"
)


def is_installed():
    return bool(CODE_SERVER.exists() and shutil.which("chromium") and (EXTENSION / "node_modules").exists())


def build_vsix(folder):
    vsix = folder / "torch-dap.vsix"
    # Parallel test workers build in the same folder.
    with (EXTENSION / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not vsix.exists():
            run(["npm", "run", "package", "--", "--out", vsix], cwd=EXTENSION)
    return vsix


def make_users_environment(folder):
    """A virtual environment with the torch that runs these tests, and nothing that the .vsix has to bring."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python3*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not NOT_THE_USERS.match(entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def run(command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def open_vscode(workspace, profile, extensions, *, trusted=True, settings=None, size=(1500, 1250)):
    user = profile / "data" / "User"
    user.mkdir(parents=True)
    (user / "settings.json").write_text(json.dumps({**SETTINGS, **(settings or {})}))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VSCODE"))}
    environment |= {
        name: str(profile / "home") for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
    }
    environment |= {"EXTENSIONS_GALLERY": "{}", "OMP_NUM_THREADS": "1", "DEBUGPY_PROCESS_SPAWN_TIMEOUT": str(PATIENCE)}
    (profile / "home").mkdir()
    # Its own node, since the `code-server` wrapper takes any from PATH.
    command = [CODE_SERVER / "bin/node", CODE_SERVER / "share/code-server/out/node/entry.js"]
    command += ["--user-data-dir", profile / "data", "--extensions-dir", profile / "extensions"]
    command += ["--disable-telemetry", "--disable-update-check"]
    run([*command, *(f"--install-extension={vsix}" for vsix in extensions)], env=environment)
    command += ["--bind-addr", "127.0.0.1:0", "--auth", "none", "--disable-proxy"]
    # Relative, since a socket's path may be only about a hundred bytes long.
    command += ["--session-socket", "session.sock"]
    command += ["--disable-workspace-trust"] if trusted else []
    output = profile / "code-server.log"
    with output.open("w") as log:
        server = psutil.Popen(command, cwd=profile, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        address = _address(server, output)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
            page = browser.new_page(viewport={"width": size[0], "height": size[1]})
            page.set_default_timeout(PATIENCE * 1000)
            expect.set_options(timeout=PATIENCE * 1000)
            page.goto(f"{address}?folder={workspace}")
            expect(page.locator(".explorer-folders-view .monaco-list-row").first).to_be_visible()
            yield Workbench(page, workspace, profile, server)
    finally:
        _end_family(server)


def _address(server, output):
    deadline = time.monotonic() + PATIENCE
    while not (found := re.search(r"listening on (http://127\.0\.0\.1:\d+/)", output.read_text())):
        assert server.poll() is None and time.monotonic() < deadline, output.read_text()
        time.sleep(0.1)
    return found[1]


def _end_family(server):
    """By descent rather than by group: terminals and debugpy start sessions of their own."""
    family = [server, *server.children(recursive=True)] if server.poll() is None else []
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    server.wait()
