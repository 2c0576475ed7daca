// Formats numbers, amounts of resources and times, in the same way as `roost status`.

const BYTE_RESOURCES = ["memory", "object_store_memory", "GPU_memory"];
const BYTE_UNITS = [[2 ** 40, "Ti"], [2 ** 30, "Gi"], [2 ** 20, "Mi"], [2 ** 10, "Ki"]];
const TIME_UNITS = [[86_400, "d"], [3600, "h"], [60, "min"]];
const FIRST_RESOURCES = ["CPU", "GPU", "memory"];
const PLAIN_WORD = /^[\w@%+=:,./-]+$/;
// A terminal's codes for colours and for moving its cursor.
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const ZONE_NAME = new Intl.DateTimeFormat("en", { timeZoneName: "short" });
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 4 });
const DOLLARS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const SMALL_DOLLARS = new Intl.NumberFormat("en", {
  style: "currency",
  currency: "USD",
  maximumFractionDigits: 4,
});

export const number = (value) => NUMBER.format(value);
export const price = (dollars) => (dollars < 0.1 ? SMALL_DOLLARS : DOLLARS).format(dollars);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const listed = (phrases) => new Intl.ListFormat("en-GB").format(phrases);
export const shortId = (id) => id.slice(0, 8);
export const withoutColours = (text) => text.replace(TERMINAL_CODES, "");
export const isBytes = (resource) => BYTE_RESOURCES.includes(resource);

/**
 * Returns a map's own value, or 0. A resource may be called `constructor`, which every object has.
 */
export const amountIn = (map, name) => (Object.hasOwn(map, name) ? map[name] : 0);

export function amount(resource, value) {
  const unit = isBytes(resource) && BYTE_UNITS.find(([size]) => value >= size);
  if (!unit) return number(value);
  const [size, suffix] = unit;
  return `${number(Math.round((value / size) * 10) / 10)}${suffix}`;
}

/** Returns a measured amount, with no more digits than hold still from one sample to the next. */
export function measured(resource, value) {
  if (!isBytes(resource)) return value.toFixed(1);
  return amount(resource, value < 2 ** 30 ? value - (value % 2 ** 20) : value);
}

/** Returns how much of a resource is held, as in "12 / 32Gi". */
export function fraction(resource, used, total) {
  const [part, whole] = [amount(resource, used), amount(resource, total)];
  const unit = whole.match(/\D*$/)[0];
  return `${unit && part.endsWith(unit) ? part.slice(0, -unit.length) : part} / ${whole}`;
}

/** Returns the distinct names: CPU, GPU and memory first, and then the rest alphabetically. */
export function inOrder(resources) {
  const rank = (name) => [...FIRST_RESOURCES, name].indexOf(name);
  return [...new Set(resources)].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
}

export function eachAmount(resources) {
  return inOrder(Object.keys(resources)).map((name) => `${amount(name, resources[name])} ${name}`);
}

export const amounts = (resources) => eachAmount(resources).join(", ");

/** Returns which devices some shares are on, as in "GPU 0–3, 6". */
export function devicesOf(shares) {
  return inOrder(shares.map((share) => share.resource)).map((resource) => {
    const runs = [];
    for (const { index } of shares.filter((share) => share.resource === resource)) {
      if (runs.at(-1)?.at(-1) === index - 1) runs.at(-1).push(index);
      else runs.push([index]);
    }
    const words = (run) => (run.length > 2 ? `${run[0]}–${run.at(-1)}` : run.join(", "));
    return `${resource} ${runs.map(words).join(", ")}`;
  }).join("; ");
}

/** Returns a command as it would be typed into a shell. */
export function commandLine(words) {
  const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;
  return words.map((word) => (PLAIN_WORD.test(word) ? word : quoted(word))).join(" ");
}

export function labels(map) {
  return Object.entries(map)
    .map(([name, value]) => `${name}=${value}`)
    .join(", ");
}

export function duration(seconds) {
  const [size, unit] = TIME_UNITS.find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/** Returns how long a task took, which may be far less than a second. */
export function elapsed(seconds) {
  if (seconds >= 10) return duration(seconds);
  if (seconds < 0.001) return "<1 ms";
  const [value, unit] = seconds < 1 ? [seconds * 1000, "ms"] : [seconds, "s"];
  return `${number(Number(value.toPrecision(2)))} ${unit}`;
}

export const ago = (timeMs, nowMs) => `${duration(Math.max(nowMs - timeMs, 0) / 1000)} ago`;

/** Returns a time in the viewer's zone, as in 2026-03-01T23:10:05. */
export function localTime(timeMs) {
  const offsetMs = new Date(timeMs).getTimezoneOffset() * 60_000;
  return new Date(timeMs - offsetMs).toISOString().replace(/\.\d+Z$/, "");
}

/**
 * Returns the moment of a time in the viewer's zone. When the clocks go back, some times come
 * twice, and it takes the one on the same side of that change as `nearMs`.
 */
export function momentOf(local, nearMs) {
  const sameSideMs = Date.parse(`${local}Z`) + new Date(nearMs).getTimezoneOffset() * 60_000;
  return sameSideMs && localTime(sameSideMs).startsWith(local) ? sameSideMs : Date.parse(local);
}

/** Returns the time of day, with the date unless that is today. */
export function clock(timeMs) {
  const [day, time] = localTime(timeMs).split("T");
  return localTime(Date.now()).startsWith(day) ? time : `${day} ${time}`;
}

/** Returns a stretch of time, as in "03:00:00–04:08:16". It names a day only once. */
export function period(startMs, endMs) {
  const [[startDay], [endDay, endTime]] = [startMs, endMs].map((ms) => localTime(ms).split("T"));
  const [start, end] = [clock(startMs), startDay === endDay ? endTime : `${endDay} ${endTime}`];
  return start.endsWith(end) ? start : `${start}–${end}`;
}

/** Returns the short name that the viewer's zone has at a time, such as PST or GMT+1. */
export function zoneName(timeMs) {
  return ZONE_NAME.formatToParts(timeMs).find((part) => part.type === "timeZoneName").value;
}
