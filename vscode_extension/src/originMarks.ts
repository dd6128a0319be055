import * as path from "node:path";
import * as vscode from "vscode";
import { command } from "./notifications";
import { DEBUG_TYPE, onDidLeaveStop } from "./session";

interface Place {
  file: string;
  line: number;
}

interface Origin extends Place {
  op: string | null;
  phase: string | null;
  address: string | null;
}

interface Hit {
  condition: string;
  rank: number;
  at: Place | null;
  origin: Origin | null;
}

const LENS_REMINDERS_MS = [1000, 3000, 10_000];

/** While a session rests at a hit, marks the origin's line and links to it from the line that stopped. */
export class OriginMarks implements vscode.Disposable, vscode.CodeLensProvider {
  private readonly hits = new Map<string, Hit & { session: vscode.DebugSession }>();
  private readonly changes = new vscode.EventEmitter<void>();
  readonly onDidChangeCodeLenses = this.changes.event;
  private readonly mark = vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    backgroundColor: new vscode.ThemeColor("torchDap.originBackground"),
    overviewRulerColor: new vscode.ThemeColor("editorError.foreground"),
    overviewRulerLane: vscode.OverviewRulerLane.Full,
    after: { color: new vscode.ThemeColor("editorError.foreground"), margin: "0 0 0 2em", fontWeight: "bold" },
  });
  private readonly subscriptions = vscode.Disposable.from(
    this.mark,
    this.changes,
    vscode.languages.registerCodeLensProvider({ language: "python" }, this),
    vscode.window.onDidChangeVisibleTextEditors(() => this.draw()),
    vscode.debug.onDidChangeActiveStackItem(() => this.draw()),
    // A tracker sees the hit in order with the resume before it; the custom event can arrive later.
    vscode.debug.registerDebugAdapterTrackerFactory(DEBUG_TYPE, {
      createDebugAdapterTracker: (session) => this.track(session),
    }),
    onDidLeaveStop((session) => {
      if (this.hits.delete(session.id)) this.draw();
    }),
    command("goToOrigin", () => this.goToOrigin(vscode.debug.activeDebugSession)),
  );

  provideCodeLenses(document: vscode.TextDocument): vscode.CodeLens[] {
    const lenses: vscode.CodeLens[] = [];
    for (const { at, origin, session } of this.hits.values()) {
      if (!at || !origin || isSameLine(at, origin)) continue;
      const add = (place: Place, title: string, name: string) => {
        const command = { title, command: `torchDap.${name}.${session.id}` };
        if (isIn(place, document)) lenses.push(new vscode.CodeLens(rangeOf(place), command));
      };
      add(at, `Go to origin: ${path.basename(origin.file)}:${origin.line}`, "goToOrigin");
      if (origin.address && canRerun(rootOf(session))) add(origin, "Restart and stop here", "rerunToOrigin");
    }
    return lenses;
  }

  dispose(): void {
    this.subscriptions.dispose();
  }

  private track(session: vscode.DebugSession): vscode.DebugAdapterTracker {
    // Each session has its own commands, since a lens that takes arguments is dead from a refresh until its redraw.
    const commands = vscode.Disposable.from(
      command(`goToOrigin.${session.id}`, () => this.goToOrigin(session)),
      command(`rerunToOrigin.${session.id}`, () => this.rerunToOrigin(session)),
    );
    return {
      onDidSendMessage: (message: { event?: string; body: Hit }) => {
        if (message.event !== "torchDap/hit") return;
        this.hits.set(session.id, { ...message.body, session });
        this.draw();
      },
      onWillStopSession: () => void commands.dispose(),
    };
  }

  private async goToOrigin(session: vscode.DebugSession | undefined): Promise<void> {
    const origin = session && this.hits.get(session.id)?.origin;
    if (!origin) throw new Error("This stop has no origin.");
    await vscode.window.showTextDocument(vscode.Uri.file(origin.file), { selection: rangeOf(origin) });
  }

  private async rerunToOrigin(session: vscode.DebugSession): Promise<void> {
    const hit = this.hits.get(session.id);
    if (!hit?.origin?.address) throw new Error("That stop is over.");
    const onItsRank = session.parentSession ? ` and rank == ${hit.rank}` : "";
    await restartWith(rootOf(session), `address == ${JSON.stringify(hit.origin.address)}${onItsRank}`);
  }

  private draw(): void {
    const origins = [...this.hits.values()].filter(deservesMark).flatMap(({ origin }) => origin ?? []);
    for (const editor of vscode.window.visibleTextEditors) {
      const here = origins.filter((origin) => isIn(origin, editor.document));
      // Ranks often share an origin.
      const byLine = new Map(here.map((origin) => [origin.line, decorationOf(origin)]));
      editor.setDecorations(this.mark, [...byLine.values()]);
    }
    // VS Code drops a pending update of the lenses when the editor loses the focus, as it does to the report.
    if (this.hits.size) for (const delay of LENS_REMINDERS_MS) setTimeout(() => this.changes.fire(), delay);
    this.changes.fire();
  }
}

function rootOf(session: vscode.DebugSession): vscode.DebugSession {
  return session.parentSession ? rootOf(session.parentSession) : session;
}

/** A recording would have to be overwritten, which is the user's to decide. */
function canRerun({ configuration }: vscode.DebugSession): boolean {
  return configuration.request === "launch" && !configuration.trace && !configuration.record;
}

async function restartWith(session: vscode.DebugSession, condition: string): Promise<void> {
  const { configuration, workspaceFolder } = session;
  const breakOn = [configuration.breakOn ?? [], condition].flat();
  await vscode.debug.stopDebugging(session);
  await vscode.debug.startDebugging(workspaceFolder, { ...configuration, breakOn });
}

function isSameLine(a: Place | null, b: Place | null): boolean {
  return a?.file === b?.file && a?.line === b?.line;
}

/** At a watch or a gutter condition the origin is mostly the running line, where red would only alarm. */
function deservesMark({ condition, at, origin }: Hit): boolean {
  return /\bharm\b/.test(condition) || !isSameLine(at, origin);
}

function isIn(place: Place, document: vscode.TextDocument): boolean {
  return vscode.Uri.file(place.file).fsPath === document.uri.fsPath;
}

function rangeOf({ line }: Place): vscode.Range {
  const start = new vscode.Position(Math.max(line - 1, 0), 0);
  return new vscode.Range(start, start);
}

function decorationOf(origin: Origin): vscode.DecorationOptions {
  const operation = origin.op ? `: ${origin.op}` : "";
  const contentText = `◀ origin${operation}${origin.phase === "backward" ? ", in backward" : ""}`;
  return { range: rangeOf(origin), renderOptions: { after: { contentText } } };
}
