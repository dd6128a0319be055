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
      if (file) await runInConsole(`.save ${expression} ${JSON.stringify(file.fsPath)}`);
    }),
    onExpression("takeSnapshot", (expression) => runInConsole(`.snap ${snapshotOf(expression)} ${expression}`)),
    onExpression("compareWithSnapshot", (expression) => runInConsole(`.diff ${snapshotOf(expression)} ${expression}`)),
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

async function runInConsole(expression: string): Promise<void> {
  const { session, frameId } = pausedFrame();
  const { result } = (await session.customRequest("evaluate", { expression, frameId, context: "repl" })) as {
    result: string;
  };
  vscode.debug.activeDebugConsole.appendLine(`${expression}\n${result}`);
  await vscode.commands.executeCommand("workbench.panel.repl.view.focus");
}
