import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import { promisify } from "node:util";
import * as vscode from "vscode";
import { log, messageOf } from "./notifications";

type Folder = vscode.WorkspaceFolder | undefined;

interface Candidate {
  command: string;
  source: string;
  /** The user named it, so another must not silently run their program in its place. */
  chosen: boolean;
}

interface Interpreter {
  executable: string;
  major: number;
  minor: number;
}

/** The part of the Python extension's API that we use. */
interface PythonExtension {
  environments: {
    getActiveEnvironmentPath(scope?: vscode.Uri): { path: string };
    resolveEnvironment(environment: { path: string }): Promise<{ executable: { uri?: vscode.Uri } } | undefined>;
  };
}

const OLDEST_MINOR = 11;
const PROBE = "import json, sys; print(json.dumps([sys.executable, *sys.version_info[:2]]))";
const PROBE_TIMEOUT_MS = 30_000;
const ENVIRONMENT_FOLDERS = [".venv", "venv", "env", ".conda"];
const IN_ENVIRONMENT = process.platform === "win32" ? ["Scripts/python.exe", "python.exe"] : ["bin/python"];
const ADVICE = 'Set "python" in launch.json, or the setting torchDap.python, to the Python that has your torch.';

/** The interpreter that runs the user's program. */
export async function interpreterForProgram(folder: Folder, configured?: string): Promise<string> {
  for await (const candidate of candidates(folder, configured)) {
    const found = await probe(candidate, folder);
    if (found) return announce("The program", found, candidate);
    if (candidate.chosen)
      throw new Error(`Cannot run the Python ${candidate.command}, from ${candidate.source}. ${ADVICE}`);
  }
  throw new Error(`Found no Python in this workspace or on PATH. ${ADVICE}`);
}

/** The interpreter that runs one of our own servers: the program's, unless that is too old. */
export async function interpreterForServer(server: string, folder: Folder, configured?: string): Promise<string> {
  for await (const candidate of candidates(folder, configured)) {
    const found = await probe(candidate, folder);
    if (found?.major === 3 && found.minor >= OLDEST_MINOR) return announce(server, found, candidate);
    if (found) log.info(`Passed over ${found.executable}: Python ${found.major}.${found.minor} is too old.`);
  }
  throw new Error(`torch-dap needs Python 3.${OLDEST_MINOR} or newer, and found none. ${ADVICE}`);
}

function announce(user: string, found: Interpreter, candidate: Candidate): string {
  log.info(`${user} uses ${found.executable} (Python ${found.major}.${found.minor}), from ${candidate.source}.`);
  return found.executable;
}

async function* candidates(folder: Folder, configured?: string): AsyncGenerator<Candidate> {
  // Even a probe runs a program that the workspace may have supplied.
  if (!vscode.workspace.isTrusted) throw new Error("torch-dap runs no Python until you trust this workspace.");
  if (configured) yield { command: expand(configured, folder), source: "the launch configuration", chosen: true };
  const setting = vscode.workspace.getConfiguration("torchDap", folder).get<string>("python")?.trim();
  if (setting) yield { command: expand(setting, folder), source: "the setting torchDap.python", chosen: true };
  const selected = await pythonExtensionChoice(folder);
  if (selected) yield { command: selected, source: "the Python extension", chosen: true };
  for (const name of ENVIRONMENT_FOLDERS) {
    const command = folder && inEnvironment(path.join(folder.uri.fsPath, name));
    if (command) yield { command, source: "the workspace's virtual environment", chosen: true };
  }
  for (const command of ["python3", "python"]) yield { command, source: "PATH", chosen: false };
}

function inEnvironment(environment: string): string | undefined {
  return IN_ENVIRONMENT.map((file) => path.join(environment, file)).find((file) => existsSync(file));
}

/** Takes a path as people write it: with `~` or `${workspaceFolder}`, relative, or to an environment's folder. */
function expand(written: string, folder: Folder): string {
  const root = folder?.uri.fsPath ?? homedir();
  const text = written.replace(/^~(?=[/\\])/, () => homedir()).replace("${workspaceFolder}", () => root);
  const absolute = path.resolve(root, text);
  return inEnvironment(absolute) ?? (/[/\\]/.test(text) ? absolute : text);
}

async function pythonExtensionChoice(folder: Folder): Promise<string | undefined> {
  try {
    const python = await vscode.extensions.getExtension<PythonExtension>("ms-python.python")?.activate();
    const active = await python?.environments.resolveEnvironment(
      python.environments.getActiveEnvironmentPath(folder?.uri),
    );
    return active?.executable.uri?.fsPath;
  } catch (error) {
    log.warn(`The Python extension named no interpreter: ${messageOf(error)}`);
    return undefined;
  }
}

async function probe(candidate: Candidate, folder: Folder): Promise<Interpreter | undefined> {
  try {
    // The folder matters to shims such as pyenv's; -I keeps its files from being imported.
    const options = { cwd: folder?.uri.fsPath, timeout: PROBE_TIMEOUT_MS };
    const { stdout } = await promisify(execFile)(candidate.command, ["-I", "-c", PROBE], options);
    const [executable, major, minor] = JSON.parse(lastLine(stdout)) as [string, number, number];
    // A path is kept as given, since it may be a wrapper that prepares the environment.
    return { executable: path.isAbsolute(candidate.command) ? candidate.command : executable, major, minor };
  } catch (error) {
    log.info(`Cannot run ${candidate.command}, from ${candidate.source}: ${lastLine(messageOf(error))}`);
    return undefined;
  }
}

export function lastLine(text: string): string {
  return text.trim().split("\n").at(-1) ?? "";
}
