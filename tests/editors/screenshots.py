"""Makes the manual's pictures from the example, in real VS Code: `python -m tests.editors.screenshots`."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.editors.code_server import PROJECT, build_vsix, make_users_environment, open_vscode

DOCS = PROJECT / "docs"
SETTINGS = {"breadcrumbs.enabled": False, "debug.toolBarLocation": "docked", "editor.occurrencesHighlight": "off"}
# The report ends with links that spell out the temporary folder.
WITHOUT_PATHS = ".exception-widget .stack-trace { display: none }"


def capture(vscode, name):
    vscode.page.mouse.move(0, 0)
    # Hints and inline values come last, each after a delay of VS Code's own.
    vscode.page.wait_for_timeout(5000)
    vscode.page.screenshot(path=DOCS / "images" / name)


def close_pane(vscode, title):
    vscode.page.locator(".pane-header", has_text=title).locator(".title").click()


def show_the_harm(vscode):
    vscode.page.add_style_tag(content=WITHOUT_PATHS)
    vscode.open("train.py")
    vscode.page.keyboard.press("F5")
    expect(vscode.peek).to_be_visible()
    vscode.command("View: Toggle Panel Visibility")
    close_pane(vscode, "Watch")
    close_pane(vscode, "Breakpoints")
    vscode.command("View: Split Editor Down")
    for _ in range(2):
        vscode.command("Decrease Editor Height")
    vscode.command("torch-dap: Go to Origin")
    vscode.show_locals()
    capture(vscode, "harm-stop.png")


def show_the_viewer(vscode):
    vscode.page.locator(".codelens-decoration a", has_text="Restart and stop here").last.click()
    expect(vscode.peek.filter(has_text="address ==").filter(has_not_text="reached").first).to_be_visible()
    vscode.command("View: Toggle Panel Visibility")
    vscode.command("View: Join All Editor Groups")
    vscode.editor.hover()
    vscode.page.mouse.wheel(0, -120)
    vscode.page.mouse.wheel(0, -120)
    if vscode.scope("Operation").get_attribute("aria-expanded") == "false":
        vscode.scope("Operation").click()
    vscode.menu(vscode.variable("output"), "View Tensor")
    vscode.viewer.get_by_text("Next NaN").click()
    expect(vscode.viewer.locator("#value")).to_contain_text("NaN")
    capture(vscode, "viewer.png")


def main():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary)
        workspace = folder / "language-model"
        make_users_environment(workspace / ".venv")
        shutil.copy(DOCS / "examples" / "train.py", workspace)
        with open_vscode(
            workspace, folder / "profile", [build_vsix(folder)], settings=SETTINGS, size=(1480, 840)
        ) as vscode:
            show_the_harm(vscode)
            show_the_viewer(vscode)


if __name__ == "__main__":
    main()
