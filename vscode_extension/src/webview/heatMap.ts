import { element, freshContext, themeValue } from "./dom";
import { type Colour, css, inkOn, palette, SPECIALS } from "./palette";
import { type Special, SPECIAL_LEVELS, type Tile, type TileRequest, TOP_LEVEL } from "./protocol";
import { type Cell, Viewport } from "./viewport";

/** Room for the row and column numbers. */
const MARGIN = { left: 48, top: 18, right: 10, bottom: 10 };
const RING_RADIUS = 7;
/** With more than these, the cells speak for themselves and rings would hide the picture. */
const MOST_RINGS = 64;

/** A tile, decoded, with the request that says where it belongs. */
export class Picture {
  private readonly levels: Uint8Array;

  constructor(
    readonly request: TileRequest,
    readonly tile: Tile,
  ) {
    this.levels = Uint8Array.from(atob(tile.levels), (character) => character.charCodeAt(0));
  }

  get size(): number {
    return this.tile.height * this.tile.width;
  }

  /** The highest level among a cell's channels, which is a special one if any is. */
  level(cell: number): number {
    const channel = (number: number) => this.levels[number * this.size + cell] ?? 0;
    return Math.max(channel(0), channel(1), channel(2));
  }

  colour(cell: number, colours: Colour[]): Colour {
    const level = this.level(cell);
    if (level > TOP_LEVEL || this.levels.length === this.size) return colours[level] ?? [0, 0, 0];
    const channel = (number: number) => ((this.levels[number * this.size + cell] ?? 0) * 255) / TOP_LEVEL;
    return [channel(0), channel(1), channel(2)];
  }

  /** What is non-finite in the block of elements that is drawn as one with this element. */
  specialNear({ row, column }: Cell): Special | undefined {
    const { area, block } = this.request;
    const cell =
      Math.floor((row - area.top) / block[0]) * this.tile.width + Math.floor((column - area.left) / block[1]);
    return SPECIALS.find((special) => SPECIAL_LEVELS[special] === this.level(cell));
  }
}

export class HeatMap {
  readonly viewport = new Viewport();
  picture: Picture | undefined;

  constructor(readonly canvas: HTMLCanvasElement) {}

  measure(): void {
    this.viewport.rows.pixels = Math.max(this.canvas.clientHeight - MARGIN.top - MARGIN.bottom, 1);
    this.viewport.columns.pixels = Math.max(this.canvas.clientWidth - MARGIN.left - MARGIN.right, 1);
  }

  cellUnder({ offsetX, offsetY }: MouseEvent): Cell | undefined {
    return this.viewport.cellAt(offsetX - MARGIN.left, offsetY - MARGIN.top);
  }

  draw(cursor: Cell | undefined): void {
    const context = freshContext(this.canvas);
    if (!this.picture) return;
    const { rows, columns, square } = this.viewport;
    const colours = palette(this.picture.request, square);
    context.translate(MARGIN.left, MARGIN.top);
    this.drawNumbers(context);
    context.save();
    // While a new tile is on its way, the old one is drawn where it belongs, which may be partly out of sight.
    context.rect(0, 0, columns.count * columns.scale, rows.count * rows.scale);
    context.clip();
    this.drawCells(context, this.picture, colours);
    if (this.viewport.hasRoomForLabels) this.drawLabels(context, this.picture, colours);
    context.restore();
    this.drawRings(context, this.picture, colours);
    if (cursor) this.drawCursor(context, cursor);
  }

  private centreOf({ request: { area, block }, tile }: Picture, cell: number): [number, number] {
    return [
      this.viewport.columns.pixelOf(area.left + ((cell % tile.width) + 0.5) * block[1]),
      this.viewport.rows.pixelOf(area.top + (Math.floor(cell / tile.width) + 0.5) * block[0]),
    ];
  }

  private drawCells(context: CanvasRenderingContext2D, picture: Picture, colours: Colour[]): void {
    const { height, width } = picture.tile;
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let cell = 0; cell < picture.size; cell++) image.data.set(picture.colour(cell, colours), 4 * cell);
    const source = element("canvas", { width, height });
    source.getContext("2d")?.putImageData(image, 0, 0);
    const { area, block } = picture.request;
    const { rows, columns } = this.viewport;
    const [x, y] = [columns.pixelOf(area.left), rows.pixelOf(area.top)];
    context.imageSmoothingEnabled = false;
    context.drawImage(source, x, y, width * block[1] * columns.scale, height * block[0] * rows.scale);
  }

  private drawLabels(context: CanvasRenderingContext2D, picture: Picture, colours: Colour[]): void {
    context.textAlign = "center";
    picture.tile.labels.forEach((label, cell) => {
      context.fillStyle = inkOn(picture.colour(cell, colours));
      context.fillText(label, ...this.centreOf(picture, cell), this.viewport.columns.scale - 4);
    });
  }

  /** A cell of two pixels is easily missed, so rare non-finite ones get a ring. */
  private drawRings(context: CanvasRenderingContext2D, picture: Picture, colours: Colour[]): void {
    if (Math.min(this.viewport.rows.scale, this.viewport.columns.scale) >= RING_RADIUS) return;
    context.lineWidth = 2;
    for (const level of Object.values(SPECIAL_LEVELS)) {
      const cells = [];
      for (let cell = 0; cell < picture.size && cells.length <= MOST_RINGS; cell++) {
        if (picture.level(cell) === level) cells.push(cell);
      }
      if (cells.length > MOST_RINGS) continue;
      context.strokeStyle = css(colours[level]);
      for (const cell of cells) {
        context.beginPath();
        context.arc(...this.centreOf(picture, cell), RING_RADIUS, 0, 2 * Math.PI);
        context.stroke();
      }
    }
  }

  private drawCursor(context: CanvasRenderingContext2D, { row, column }: Cell): void {
    const { rows, columns } = this.viewport;
    const [x, y] = [columns.pixelOf(column + 0.5), rows.pixelOf(row + 0.5)];
    if (!this.viewport.cellAt(x, y)) return;
    const [width, height] = [Math.max(columns.scale, RING_RADIUS), Math.max(rows.scale, RING_RADIUS)];
    context.lineWidth = 2;
    context.strokeStyle = themeValue("--vscode-editor-foreground");
    context.strokeRect(x - width / 2, y - height / 2, width, height);
  }

  private drawNumbers(context: CanvasRenderingContext2D): void {
    const { rows, columns } = this.viewport;
    context.fillStyle = themeValue("--vscode-descriptionForeground");
    context.textBaseline = "middle";
    context.textAlign = "right";
    for (const row of ticks(rows, 18)) context.fillText(String(row), -6, rows.pixelOf(row + 0.5), MARGIN.left - 6);
    context.textAlign = "center";
    const spacing = 16 + 8 * String(columns.length).length;
    for (const column of ticks(columns, spacing)) context.fillText(String(column), columns.pixelOf(column + 0.5), -8);
  }
}

/** Positions in sight at a power of two apart, and at least `spacing` pixels. */
function* ticks({ start, count, scale }: Viewport["rows"], spacing: number): Generator<number> {
  const step = 2 ** Math.max(Math.ceil(Math.log2(spacing / scale)), 0);
  for (let position = Math.ceil(start / step) * step; position < start + count; position += step) yield position;
}
