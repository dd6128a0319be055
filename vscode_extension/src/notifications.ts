import * as vscode from "vscode";

export const log = vscode.window.createOutputChannel("torch-dap", { log: true });

const SET_INTERPRETER = "Set Interpreter";
const SHOW_LOG = "Show Log";

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** A notification turns `[label](command:…)` into a link; a zero-width space keeps a name or a value as text. */
export function asText(message: string): string {
  return message.replaceAll("](", "]\u200b(");
}

/** Tells the user that Python could not be started or has died, and offers the two things that help. */
export function reportProcessFailure(message: string): void {
  log.error(message);
  void vscode.window.showErrorMessage(asText(message), SET_INTERPRETER, SHOW_LOG).then((choice) => {
    if (choice === SHOW_LOG) log.show();
    if (choice === SET_INTERPRETER)
      void vscode.commands.executeCommand("workbench.action.openSettings", "torchDap.python");
  });
}

/** Registers `torchDap.NAME`; whatever it throws reaches the user as one sentence. */
export function command(name: string, run: (argument: never) => unknown): vscode.Disposable {
  return vscode.commands.registerCommand(`torchDap.${name}`, async (argument: never) => {
    try {
      await run(argument);
    } catch (error) {
      log.error(`${name}: ${messageOf(error)}`);
      void vscode.window.showErrorMessage(asText(messageOf(error)));
    }
  });
}
