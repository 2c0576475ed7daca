// Polls the dashboard's JSON routes. A `Feed` keeps the answer from one URL up to date, with at
// most one request in flight.

import { query } from "./selection.js";
import { OF_RAY } from "./source.js";

// A connection that has gone silent looks like a slow answer. So a request is made again after this
// long, and each time is given twice as long, as a question about the past may read the whole log.
const FIRST_TIMEOUT_MS = 15_000;
const MAX_TIMEOUT_MS = 15 * 60_000;
// A request that should be quick gets far less, so that the page soon recovers from a long silence.
const MAX_TIMEOUT_PER_OVERDUE_TIME = 4;
// How long a request may go on once nobody wants its answer. The next one waits for it, which
// limits how often a dragged slider asks.
const ABANDON_AFTER_MS = 1_000;
const RETRY_MS = 2_000;
// A slow answer is asked for less often, so that a large cluster is not kept busy.
const PAUSE_PER_ANSWER_TIME = 3;
const MAX_PAUSE_MS = 15_000;

export const SIGNED_OUT = "signed out";
export const UNREACHABLE = "unreachable";
export const REFUSED = "refused";

const OVERDUE = { failure: { kind: UNREACHABLE, message: "An answer is overdue." } };
const NO_SERVICE = {
  failure: {
    kind: UNREACHABLE,
    message: OF_RAY
      ? "The dashboard's service does not answer. See if `roost dashboard --ray` still runs."
      : "The dashboard's service does not answer. See if `roost status` does.",
  },
};

/** The latest answer or failure from one URL. It calls `onChange` when either arrives. */
export class Feed {
  /** The last answer. While `loading`, it is the answer from the previous URL. */
  data = null;
  /** `{kind, message}` if the last try failed. Any `data` is then stale. */
  failure = null;

  #url = null;
  #answeredUrl = null;
  #polling = {};
  #inFlight = null;
  #timer = null;
  #timeoutMs = FIRST_TIMEOUT_MS;
  #onChange;
  #prepare;

  /** `prepare` makes the feed's `data` from an answer, and the data so far from the same URL. */
  constructor(onChange, prepare = (answer) => answer) {
    this.#onChange = onChange;
    this.#prepare = prepare;
    document.addEventListener("visibilitychange", () => {
      if (this.loading || !this.#polling.noRetry) this.#poll();
    });
  }

  get loading() {
    return this.#url !== this.#answeredUrl;
  }

  /**
   * Switches the feed to `url`, or stops it if that is null. With no `polling.everyMs`, it asks
   * once. A request that takes `polling.overdueMs` counts as failed until it is answered, except
   * that the first for a URL has until its timeout if `polling.slowToStart`. One that fails is made
   * again, unless `polling.noRetry`. If `polling.paged`, each request has the last answer's
   * `cursor`, and follows at once if that has `more`.
   */
  follow(url, polling = {}) {
    if (url === this.#url) return;
    this.#url = url;
    this.#polling = polling;
    this.#timeoutMs = FIRST_TIMEOUT_MS;
    this.#inFlight?.endWithin(ABANDON_AFTER_MS);
    if (url === null) this.data = this.failure = this.#answeredUrl = null;
    this.#poll();
  }

  /** Asks again. The last answer counts as `loading` until the new one comes. */
  refresh() {
    this.#answeredUrl = null;
    this.#poll();
    this.#onChange();
  }

  async #poll() {
    clearTimeout(this.#timer);
    if (this.#inFlight || this.#url === null || document.hidden) return;
    const url = this.#url;
    const startedMs = performance.now();
    const { overdueMs, slowToStart, paged } = this.#polling;
    const cursor = paged && !this.loading && this.data?.cursor;
    const reportOverdue = () => {
      if (url === this.#url) this.#setAnswer(OVERDUE);
    };
    const canBeOverdue = overdueMs && !(slowToStart && this.loading);
    const overdue = canBeOverdue ? setTimeout(reportOverdue, overdueMs) : null;
    const request = new Deadline(this.#timeoutMs);
    this.#inFlight = request;
    const answer = await get(cursor ? `${url}&${query({ cursor })}` : url, request.signal);
    this.#inFlight = null;
    request.clear();
    clearTimeout(overdue);
    // An answer from an earlier URL is never shown, nor is a later page of what has been forgotten.
    if (url !== this.#url || (cursor && this.loading)) return this.#poll();
    // The machine may have slept meanwhile.
    const tookMs = Math.min(performance.now() - startedMs, this.#timeoutMs);
    if (request.signal.aborted) return this.#retry(tookMs, canBeOverdue);
    this.#timeoutMs = Math.max(FIRST_TIMEOUT_MS, 2 * tookMs);
    const pauseMs = this.#pauseMs(answer, tookMs);
    if (pauseMs !== null) this.#timer = setTimeout(() => this.#poll(), pauseMs);
    this.#setAnswer(answer);
  }

  /** Asks again after a request that was given up, and allows it more time. */
  #retry(tookMs, shouldBeQuick) {
    const { overdueMs } = this.#polling;
    const mostMs = shouldBeQuick ? MAX_TIMEOUT_PER_OVERDUE_TIME * overdueMs : MAX_TIMEOUT_MS;
    this.#timeoutMs = Math.max(this.#timeoutMs, Math.min(2 * tookMs, mostMs));
    if (overdueMs && tookMs >= overdueMs) this.failure = OVERDUE.failure;
    this.#poll();
    this.#onChange();
  }

  /** Returns how long to wait before the next request, or null if none follows. */
  #pauseMs({ data, failure }, tookMs) {
    const { everyMs, noRetry, paged } = this.#polling;
    const restMs = Math.min(tookMs * PAUSE_PER_ANSWER_TIME, MAX_PAUSE_MS);
    if (failure && noRetry) return null;
    // To refuse an unknown name, the cluster reads its whole log.
    if (failure) return failure.kind === REFUSED ? Math.max(RETRY_MS, restMs) : RETRY_MS;
    if (paged && data.more) return 0;
    return everyMs ? Math.max(everyMs, restMs) : null;
  }

  #setAnswer({ data = null, failure = null }) {
    const before = this.loading ? null : this.data;
    if (data || this.loading) this.data = data && this.#prepare(data, before);
    this.failure = failure;
    this.#answeredUrl = this.#url;
    this.#onChange();
  }
}

/** An `AbortController` that aborts at the earliest of the times that it was given. */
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
