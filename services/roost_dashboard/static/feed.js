// Keeps the answer to one question up to date, with at most one request in flight.

const OVERDUE_MS = 6_000;
const GIVE_UP_MS = 60_000;
const RETRY_MS = 2_000;
// A slow answer is asked for less often, so that a large cluster is not kept busy.
const PAUSE_PER_ANSWER_TIME = 3;
const MAX_PAUSE_MS = 15_000;

export const SIGNED_OUT = "signed out";
export const UNREACHABLE = "unreachable";
export const REFUSED = "refused";

export class Feed {
  /** The last answer. While `loading`, it is to the question before. */
  data = null;
  /** `{kind, message}` if the last try failed. Any `data` is then stale. */
  failure = null;

  #url = null;
  #answeredUrl = null;
  #everyMs = null;
  #inFlight = false;
  #timer = null;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.#poll());
  }

  get loading() {
    return this.#url !== this.#answeredUrl;
  }

  /** A null `url` stops the feed. With a null `everyMs`, one answer is enough. */
  follow(url, everyMs) {
    if (url === this.#url) return;
    this.#url = url;
    this.#everyMs = everyMs;
    if (url === null) this.forget();
    this.#poll();
  }

  forget() {
    this.data = this.failure = this.#answeredUrl = null;
  }

  async #poll() {
    clearTimeout(this.#timer);
    if (this.#inFlight || this.#url === null || document.hidden) return;
    const url = this.#url;
    const startedMs = performance.now();
    const late = { failure: { kind: UNREACHABLE, message: "An answer is overdue." } };
    const overdue = setTimeout(() => this.#take(late), OVERDUE_MS);
    this.#inFlight = true;
    const answer = await get(url);
    this.#inFlight = false;
    clearTimeout(overdue);
    // The question changed on the way, so this answer is never shown.
    if (url !== this.#url) return this.#poll();
    const pauseMs = answer.failure ? RETRY_MS : this.#pauseMs(performance.now() - startedMs);
    if (pauseMs !== null) this.#timer = setTimeout(() => this.#poll(), pauseMs);
    this.#take(answer);
  }

  #pauseMs(tookMs) {
    if (this.#everyMs === null) return null;
    return Math.max(this.#everyMs, Math.min(tookMs * PAUSE_PER_ANSWER_TIME, MAX_PAUSE_MS));
  }

  #take({ data = null, failure = null }) {
    if (data || this.loading) this.data = data;
    this.failure = failure;
    this.#answeredUrl = this.#url;
    this.#onChange();
  }
}

async function get(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    if (response.ok) return { data: await response.json() };
    // A proxy's error page is not JSON.
    const body = await response.json().catch(() => null);
    const message = String(body?.error ?? `The answer had the HTTP status ${response.status}.`);
    return { failure: { kind: failureKind(response.status), message } };
  } catch {
    return { failure: { kind: UNREACHABLE, message: "The dashboard's service does not answer." } };
  }
}

function failureKind(httpStatus) {
  if (httpStatus === 401) return SIGNED_OUT;
  return httpStatus >= 500 ? UNREACHABLE : REFUSED;
}
