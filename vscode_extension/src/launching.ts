import * as path from "node:path";
import * as vscode from "vscode";
import { AdapterProcess } from "./adapterProcess";
import { interpreterForProgram, interpreterForServer } from "./interpreter";
import { command, messageOf, reportProcessFailure } from "./notifications";
import { DEBUG_TYPE } from "./session";

export function registerLaunching(bundle: string): vscode.Disposable[] {
  return [
    vscode.debug.registerDebugConfigurationProvider(DEBUG_TYPE, {
      provideDebugConfigurations: () => [configurationFor("${file}", "torch-dap: current file")],
      resolveDebugConfiguration: (_folder, configuration) => (configuration.request ? configuration : forOpenFile()),
      resolveDebugConfigurationWithSubstitutedVariables: withInterpreter,
    }),
    vscode.debug.registerDebugAdapterDescriptorFactory(DEBUG_TYPE, {
      async createDebugAdapterDescriptor({ workspaceFolder, configuration }) {
        const python = await adapterInterpreter(workspaceFolder, configuration);
        return new vscode.DebugAdapterInlineImplementation(new AdapterProcess(python, [bundle, "adapter"]));
      },
    }),
    command("debugFile", async (file?: vscode.Uri) => {
      const configuration = forOpenFile(file);
      const folder =
        configuration && vscode.workspace.getWorkspaceFolder(vscode.Uri.file(configuration.program as string));
      if (configuration) await vscode.debug.startDebugging(folder, configuration);
    }),
  ];
}

function configurationFor(program: string, name: string): vscode.DebugConfiguration {
  return { type: DEBUG_TYPE, request: "launch", name, program, console: "integratedTerminal" };
}

function forOpenFile(file = openPythonFile()): vscode.DebugConfiguration | undefined {
  if (file?.scheme === "file") return configurationFor(file.fsPath, path.basename(file.fsPath));
  void vscode.window.showErrorMessage(
    "Open a saved Python file to debug it with torch-dap, or add a launch configuration.",
  );
  return undefined;
}

function openPythonFile(): vscode.Uri | undefined {
  // The viewer or a panel may have the focus while the script is in plain sight.
  const editors = [vscode.window.activeTextEditor, ...vscode.window.visibleTextEditors];
  return editors.find((editor) => editor?.document.languageId === "python")?.document.uri;
}

function configuredPython(configuration: vscode.DebugConfiguration): string | undefined {
  // debugpy also takes a list, of the interpreter and its arguments, and the older name pythonPath.
  const python = [configuration.python ?? configuration.pythonPath].flat()[0] as unknown;
  return typeof python === "string" ? python : undefined;
}

function adapterInterpreter(folder: vscode.WorkspaceFolder | undefined, configuration: vscode.DebugConfiguration) {
  return interpreterForServer("The adapter", folder, configuredPython(configuration));
}

async function withInterpreter(
  folder: vscode.WorkspaceFolder | undefined,
  configuration: vscode.DebugConfiguration,
): Promise<vscode.DebugConfiguration | undefined> {
  try {
    if (configuration.request === "launch") {
      const python = await interpreterForProgram(folder, configuredPython(configuration));
      const written: unknown = configuration.python;
      configuration.python = Array.isArray(written) ? [python, ...(written as unknown[]).slice(1)] : python;
      delete configuration.pythonPath;
      configuration.cwd ??= folder?.uri.fsPath;
    }
    // Tried here too, since a failure in the adapter factory would show as a modal dialog with no way forward.
    await adapterInterpreter(folder, configuration);
    return configuration;
  } catch (error) {
    reportProcessFailure(messageOf(error));
    return undefined;
  }
}
