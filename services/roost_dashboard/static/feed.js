// Keeps the answer to one question up to date, with at most one request in flight.

// A question about the past may read the whole log.
const GIVE_UP_MS = 15 * 60_000;
// How long a request may go on once nobody wants its answer. This paces a dragged slider.
const ABANDON_AFTER_MS = 1_000;
const RETRY_MS = 2_000;
// A slow answer is asked for less often, so that a large cluster is not kept busy.
const PAUSE_PER_ANSWER_TIME = 3;
const MAX_PAUSE_MS = 15_000;

export const SIGNED_OUT = "signed out";
export const UNREACHABLE = "unreachable";
export const REFUSED = "refused";

const LATE = { failure: { kind: UNREACHABLE, message: "An answer is overdue." } };
const NO_SERVICE = {
  failure: {
    kind: UNREACHABLE,
    message: "The dashboard's service does not answer. See if `roost status` does.",
  },
};

export class Feed {
  /** The last answer. While `loading`, it is to the question before. */
  data = null;
  /** `{kind, message}` if the last try failed. Any `data` is then stale. */
  failure = null;

  #url = null;
  #answeredUrl = null;
  #pace = {};
  #inFlight = null;
  #timer = null;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.#poll());
  }

  get loading() {
    return this.#url !== this.#answeredUrl;
  }

  /**
   * A null `url` stops the feed. With no `pace.everyMs`, one answer is enough. A request that takes
   * `pace.overdueMs` counts as failed until it is answered.
   */
  follow(url, pace) {
    if (url === this.#url) return;
    this.#url = url;
    this.#pace = pace;
    this.#inFlight?.endWithin(ABANDON_AFTER_MS);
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
    const { overdueMs } = this.#pace;
    const overdue = overdueMs && setTimeout(() => url === this.#url && this.#take(LATE), overdueMs);
    const request = (this.#inFlight = new Deadline(overdueMs ? 10 * overdueMs : GIVE_UP_MS));
    const answer = await get(url, request.signal);
    this.#inFlight = null;
    request.clear();
    clearTimeout(overdue);
    // The question changed on the way, so this answer is never shown.
    if (url !== this.#url || request.signal.aborted) return this.#poll();
    const pauseMs = answer.failure ? RETRY_MS : this.#pauseMs(performance.now() - startedMs);
    if (pauseMs !== null) this.#timer = setTimeout(() => this.#poll(), pauseMs);
    this.#take(answer);
  }

  #pauseMs(tookMs) {
    const { everyMs } = this.#pace;
    const restMs = Math.min(tookMs * PAUSE_PER_ANSWER_TIME, MAX_PAUSE_MS);
    return everyMs ? Math.max(everyMs, restMs) : null;
  }

  #take({ data = null, failure = null }) {
    if (data || this.loading) this.data = data;
    this.failure = failure;
    this.#answeredUrl = this.#url;
    this.#onChange();
  }
}

/** Aborts its signal at the earliest time that it was given. */
class Deadline extends AbortController {
  #timers = [];

  constructor(afterMs) {
    super();
    this.endWithin(afterMs);
  }

  endWithin(afterMs) {
    this.#timers.push(setTimeout(() => this.abort(), afterMs));
  }

  clear() {
    this.#timers.forEach(clearTimeout);
  }
}

async function get(url, signal) {
  try {
    const response = await fetch(url, { signal });
    if (response.ok) return { data: await response.json() };
    // A proxy's error page is not JSON.
    const body = await response.json().catch(() => null);
    const message = String(body?.error ?? `The answer had the HTTP status ${response.status}.`);
    return { failure: { kind: failureKind(response.status), message } };
  } catch {
    return NO_SERVICE;
  }
}

function failureKind(httpStatus) {
  if (httpStatus === 401) return SIGNED_OUT;
  return httpStatus >= 500 ? UNREACHABLE : REFUSED;
}
