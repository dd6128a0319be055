import * as vscode from "vscode";
import type { LanguageServer } from "./languageServer";
import { command, log, messageOf } from "./notifications";

/** What VS Code hands to a command in the gutter's menu. The line counts from 1. */
interface GutterLine {
  uri: vscode.Uri;
  lineNumber: number;
}

interface Verdict {
  error: string | null;
  warnings: string[];
}

interface ConditionItem extends vscode.QuickPickItem {
  condition: string;
}

const PREFIX = /^\s*tensor\s*:\s*/i;

export function registerGutterCommands(server: LanguageServer): vscode.Disposable[] {
  return [
    command("breakOnNaN", (line?: GutterLine) => setBreakpoint(line ?? lineAtCursor(), "tensor: nan")),
    command("addTensorBreakpoint", async (clicked?: GutterLine) => {
      const line = clicked ?? lineAtCursor();
      const existing = breakpointsOn(line).find(({ condition }) => PREFIX.test(condition ?? ""));
      const condition = await askForCondition(server, line, existing?.condition?.replace(PREFIX, "") ?? "");
      if (condition) setBreakpoint(line, `tensor: ${condition}`);
    }),
    // For the language server's code action.
    command("addBreakpoint", ({ uri, line, condition }: { uri: string; line: number; condition: string }) =>
      setBreakpoint({ uri: vscode.Uri.parse(uri), lineNumber: line }, condition),
    ),
  ];
}

function lineAtCursor(): GutterLine {
  const editor = vscode.window.activeTextEditor;
  if (!editor) throw new Error("Put the cursor on the line to break on.");
  return { uri: editor.document.uri, lineNumber: editor.selection.active.line + 1 };
}

function breakpointsOn({ uri, lineNumber }: GutterLine): vscode.SourceBreakpoint[] {
  return vscode.debug.breakpoints
    .filter((breakpoint) => breakpoint instanceof vscode.SourceBreakpoint)
    .filter(
      ({ location }) => location.uri.toString() === uri.toString() && location.range.start.line === lineNumber - 1,
    );
}

function setBreakpoint(line: GutterLine, condition: string): void {
  const replaced = breakpointsOn(line);
  const location = new vscode.Location(line.uri, new vscode.Position(line.lineNumber - 1, 0));
  vscode.debug.removeBreakpoints(replaced);
  vscode.debug.addBreakpoints([new vscode.SourceBreakpoint(location, true, condition, replaced[0]?.hitCondition)]);
}

/** Offers the presets, under what is being typed and the language server's verdict on it. */
async function askForCondition(server: LanguageServer, line: GutterLine, initial: string): Promise<string | undefined> {
  const presets = (await server.ask<{ condition: string; description: string }[]>("torchDap/presets", {})) ?? [];
  const presetItems = presets.map((preset) => ({ ...preset, label: preset.condition }));
  const picker = vscode.window.createQuickPick<ConditionItem>();
  picker.title = `Stop when a tensor computed on line ${line.lineNumber} meets a condition`;
  picker.placeholder = "Type a condition, or pick one";
  picker.matchOnDescription = true;
  picker.value = initial;

  const typed = () => picker.value.replace(PREFIX, "").trim();
  const check = (text: string) => server.ask<Verdict>("torchDap/checkCondition", { text });
  const showVerdict = async () => {
    const condition = typed();
    const verdict = condition ? await check(condition) : undefined;
    if (condition !== typed()) return;
    const others = presetItems.filter((preset) => preset.condition !== condition);
    picker.items = condition ? [typedItem(condition, picker.value, verdict), ...others] : others;
  };
  const logFailure = (error: unknown) => log.error(`Could not check a condition: ${messageOf(error)}`);

  return new Promise((resolve) => {
    const accept = async () => {
      // Enter can come before the verdict, when the list still shows older text.
      const active = picker.activeItems[0];
      const condition =
        active && presetItems.some((preset) => preset === active) && !picker.busy ? active.condition : typed();
      if (!condition || (await check(condition))?.error) return;
      resolve(condition);
      picker.hide();
    };
    const refresh = () => {
      picker.busy = true;
      showVerdict()
        .catch(logFailure)
        .finally(() => (picker.busy = false));
    };
    picker.onDidChangeValue(refresh);
    picker.onDidAccept(() => accept().catch(logFailure));
    picker.onDidHide(() => {
      resolve(undefined);
      picker.dispose();
    });
    refresh();
    picker.show();
  });
}

/** Its label is the very text in the box, which keeps it first when VS Code sorts by match. */
function typedItem(condition: string, label: string, verdict: Verdict | undefined): ConditionItem {
  const [icon, detail] = verdict?.error
    ? ["error", verdict.error]
    : verdict?.warnings.length
      ? ["warning", verdict.warnings.join(" ")]
      : ["check", verdict ? "Press Enter to set it." : "It will be checked when the program starts."];
  return { condition, label, detail, iconPath: new vscode.ThemeIcon(icon), alwaysShow: true };
}
