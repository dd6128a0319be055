import { clamp } from "./dom";
import type { Area } from "./protocol";

export interface Cell {
  row: number;
  column: number;
}

const LARGEST_CELL = { height: 36, width: 72 };
const SMALLEST_LABELLED_CELL = { height: 14, width: 52 };
const SMALLEST_DRAWN_CELL = 2;
const MOST_CELLS_ON_A_SIDE = 512;

/** One direction of the viewport: which elements are in sight, and where. */
class Extent {
  length = 1;
  pixels = 1;
  /** Pixels for each element. */
  scale = 1;
  private offset = 0;

  get count(): number {
    return clamp(Math.floor(this.pixels / this.scale + 1e-6), 1, this.length);
  }

  get start(): number {
    return Math.round(clamp(this.offset, 0, this.length - this.count));
  }

  /** How many elements to fold into one drawn cell. */
  get block(): number {
    return Math.ceil(Math.max(SMALLEST_DRAWN_CELL / this.scale, this.count / MOST_CELLS_ON_A_SIDE));
  }

  pixelOf(position: number): number {
    return (position - this.start) * this.scale;
  }

  positionAt(pixel: number): number | undefined {
    const steps = Math.floor(pixel / this.scale);
    return steps >= 0 && steps < this.count ? this.start + steps : undefined;
  }

  /** Changes the scale while `position` stays where it is on the screen. */
  rescale(scale: number, position: number): void {
    const pixel = this.pixelOf(position + 0.5);
    this.scale = scale;
    this.offset = position + 0.5 - pixel / scale;
  }

  pan(pixels: number): void {
    this.offset = clamp(this.offset - pixels / this.scale, 0, this.length - this.count);
  }

  reveal(position: number): void {
    const distance = Math.max(this.start - position, position - (this.start + this.count - 1));
    if (distance > 1) this.offset = position - this.count / 2;
    else if (distance === 1) this.offset = this.start + (position < this.start ? -1 : 1);
  }
}

/** The part of a plane that is in sight. Cells stretch to fill the room, unless they are an image's pixels. */
export class Viewport {
  readonly rows = new Extent();
  readonly columns = new Extent();
  square = false;
  private zoom = 1;

  get area(): Area {
    return { top: this.rows.start, left: this.columns.start, height: this.rows.count, width: this.columns.count };
  }

  get hasRoomForLabels(): boolean {
    return this.rows.scale >= SMALLEST_LABELLED_CELL.height && this.columns.scale >= SMALLEST_LABELLED_CELL.width;
  }

  /** Multiplies the zoom around a cell. A factor of 0 fits the whole plane; 1 adapts to new lengths and sizes. */
  zoomBy(factor: number, anchor: Cell): void {
    let height = this.rows.pixels / this.rows.length;
    let width = this.columns.pixels / this.columns.length;
    if (this.square) height = width = Math.min(height, width);
    const tallest = this.square ? LARGEST_CELL.width : LARGEST_CELL.height;
    this.zoom = clamp(this.zoom * factor, 1, Math.max(tallest / height, LARGEST_CELL.width / width));
    this.rows.rescale(Math.min(height * this.zoom, tallest), anchor.row);
    this.columns.rescale(Math.min(width * this.zoom, LARGEST_CELL.width), anchor.column);
  }

  reveal({ row, column }: Cell): void {
    this.rows.reveal(row);
    this.columns.reveal(column);
  }

  cellAt(x: number, y: number): Cell | undefined {
    const [row, column] = [this.rows.positionAt(y), this.columns.positionAt(x)];
    return row === undefined || column === undefined ? undefined : { row, column };
  }
}
