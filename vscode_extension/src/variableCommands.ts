/** Menu entries for the adapter's console commands. Each shows in the Debug Console as if it had been typed. */
import * as vscode from "vscode";
import { command } from "./notifications";
import { expressionOf, pausedFrame, type VariableRow } from "./session";

export function registerVariableCommands(): vscode.Disposable[] {
  return [
    onExpression("save", async (expression) => {
      const folder = pausedFrame().session.workspaceFolder?.uri;
      const file = await vscode.window.showSaveDialog({
        title: `Save ${expression}`,
        defaultUri: folder && vscode.Uri.joinPath(folder, `${nameFor(expression)}.pt`),
        filters: { PyTorch: ["pt"], NumPy: ["npy"], safetensors: ["safetensors"] },
      });
      if (!file) return;
      // The console's quotes have no escapes. The dialog has already asked before replacing a file.
      const quote = file.fsPath.includes('"') ? "'" : '"';
      await runInConsole(`.save --force ${expression} ${quote}${file.fsPath}${quote}`);
    }),
    onExpression("takeSnapshot", (expression) => runInConsole(`.snap ${snapshotOf(expression)} ${expression}`)),
    onExpression("compareWithSnapshot", async (expression) => {
      const name = snapshotOf(expression);
      const taken = (await evaluateInConsole(".snap")).split("\n").some((line) => line.startsWith(`${name}:`));
      if (!taken) throw new Error(`There is no snapshot of ${expression} yet. Choose Take Snapshot first.`);
      await runInConsole(`.diff ${name}`);
    }),
    command("goToProducer", ({ container, variable }: VariableRow) =>
      pausedFrame().session.customRequest("torchDap/gotoProducer", {
        variablesReference: container.variablesReference,
        name: variable.name,
      }),
    ),
  ];
}

function onExpression(name: string, run: (expression: string) => Promise<void>): vscode.Disposable {
  return command(name, async (row?: VariableRow) => {
    const expression = await expressionOf(row);
    if (expression) await run(expression);
  });
}

function nameFor(expression: string): string {
  return expression.match(/[\p{L}\p{N}]+/gu)?.join("_") ?? "tensor";
}

function snapshotOf(expression: string): string {
  return `before_${nameFor(expression)}`;
}

async function evaluateInConsole(expression: string): Promise<string> {
  const { session, frameId } = pausedFrame();
  const { result } = (await session.customRequest("evaluate", { expression, frameId, context: "repl" })) as {
    result: string;
  };
  return result;
}

async function runInConsole(line: string): Promise<void> {
  vscode.debug.activeDebugConsole.appendLine(`${line}\n${await evaluateInConsole(line)}`);
  await vscode.commands.executeCommand("workbench.panel.repl.view.focus");
}
