// Bundles the extension and the viewer's page into dist/, with the licences of the npm packages that went in.
import { mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { build } from "esbuild";

const shared = { bundle: true, minify: true, outdir: "dist", target: "es2022", logLevel: "warning" };
await mkdir("dist", { recursive: true });
await build({
  ...shared,
  entryPoints: ["src/webview/viewer.ts", "src/webview/viewer.css", "src/webview/viewer.html"],
  loader: { ".html": "copy" },
});
const { metafile } = await build({
  ...shared,
  entryPoints: ["src/extension.ts"],
  platform: "node",
  external: ["vscode"],
  metafile: true,
});

const packages = new Set(
  Object.keys(metafile.inputs).map((file) => /.*node_modules\/(@[^/]+\/)?[^/]+/.exec(file)?.[0]),
);
packages.delete(undefined);
const notices = [];
for (const folder of [...packages].sort()) {
  const licence = (await readdir(folder)).find((name) => /^licen[cs]e/i.test(name));
  if (!licence) throw new Error(`${folder} has no licence file`);
  notices.push(`${folder.split("node_modules/").at(-1)}\n\n${await readFile(`${folder}/${licence}`, "utf8")}`);
}
await writeFile("dist/third-party-licences.txt", notices.join(`\n${"-".repeat(79)}\n`));
