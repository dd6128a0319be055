/** The page's line to the extension. */
import type { FromPage, Queries, ToPage } from "./protocol";

declare function acquireVsCodeApi(): { postMessage(message: FromPage): void };

type News = Exclude<ToPage, { id: number }>;

const extension = acquireVsCodeApi();
const waiting = new Map<number, { resolve(answer: unknown): void; reject(error: Error): void }>();
let lastId = 0;

export function connect(onNews: (news: News) => void): void {
  window.addEventListener("message", ({ data }: MessageEvent<ToPage>) => {
    if (data.type === "answer") waiting.get(data.id)?.resolve(data.answer);
    else if (data.type === "failure") waiting.get(data.id)?.reject(new Error(data.reason));
    else onNews(data);
  });
  extension.postMessage({ type: "ready" });
}

export async function ask<Kind extends keyof Queries>(
  kind: Kind,
  details: Queries[Kind][0],
): Promise<Queries[Kind][1]> {
  const id = ++lastId;
  try {
    return await new Promise((resolve, reject) => {
      waiting.set(id, { resolve, reject });
      extension.postMessage({ type: "query", id, query: { kind, ...details } });
    });
  } finally {
    waiting.delete(id);
  }
}

/** Makes a job that never overlaps itself: calls that come while it runs become one more run. */
export function coalesced(job: () => Promise<void>, onError: (error: unknown) => void): () => void {
  let running = false;
  let wanted = false;
  const start = () => {
    wanted = running;
    if (running) return;
    running = true;
    job()
      .catch(onError)
      .finally(() => {
        running = false;
        if (wanted) start();
      });
  };
  return start;
}
