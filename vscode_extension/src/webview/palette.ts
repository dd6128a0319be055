import { themeValue } from "./dom";
import { type Range, type Special, SPECIAL_LEVELS, TOP_LEVEL } from "./protocol";

export type Colour = [number, number, number];

export const SPECIAL_NAMES: Record<Special, string> = { nan: "NaN", "+inf": "+Inf", "-inf": "-Inf" };
export const SPECIALS = Object.keys(SPECIAL_NAMES) as Special[];

/** viewer.css gives these for each kind of theme, as `#rrggbb`. */
function themeColour(name: string): Colour {
  const digits = parseInt(themeValue(name).slice(1), 16);
  return [digits >> 16, (digits >> 8) & 255, digits & 255];
}

/** How strongly to colour a value, from -1 to 1. Zero is neutral wherever the range holds it. */
function strength(fraction: number, { low, high }: Range): number {
  if (low === high) return Math.sign(low) / 2;
  if (low >= 0) return fraction;
  if (high <= 0) return fraction - 1;
  return (low * (1 - fraction) + high * fraction) / Math.max(-low, high);
}

/** The colour of each level of a tile. */
export function palette(range: Range, greys: boolean): Colour[] {
  const [zero, negative, positive] = [themeColour("--zero"), themeColour("--negative"), themeColour("--positive")];
  const colours = Array.from({ length: TOP_LEVEL + 1 }, (_, level): Colour => {
    const fraction = level / TOP_LEVEL;
    if (greys) return [255 * fraction, 255 * fraction, 255 * fraction];
    const signed = strength(fraction, range);
    const end = signed < 0 ? negative : positive;
    const mix = (part: 0 | 1 | 2) => zero[part] + (end[part] - zero[part]) * Math.abs(signed);
    return [mix(0), mix(1), mix(2)];
  });
  colours[SPECIAL_LEVELS.nan] = themeColour("--nan");
  colours[SPECIAL_LEVELS["+inf"]] = themeColour("--plus-inf");
  colours[SPECIAL_LEVELS["-inf"]] = themeColour("--minus-inf");
  return colours;
}

export function css(colour: Colour | undefined): string {
  return colour ? `rgb(${colour.join(" ")})` : "transparent";
}

export function inkOn([red, green, blue]: Colour): string {
  return 0.299 * red + 0.587 * green + 0.114 * blue > 115 ? "black" : "white";
}
