// Looks up the subject of the open story in the status, and lists the facts to show about it.

import { holderKey } from "../../colours.js";
import { el } from "../../dom.js";
import {
  amounts, clock, commandLine, counted, devicesOf, duration, elapsed, labels, measured,
} from "../../format.js";
import { allHolders } from "../../status.js";
import { swatch } from "../bars.js";
import { bundlePlacements } from "../groups.js";
import { Pages } from "../listing.js";
import { nodeBars } from "../nodes.js";
import { actorName, nodeLink, nodeName, stateBadge, storyLink, workState } from "../parts.js";
import { idleMark, pidWords, useWords } from "../use.js";

const LINES_PER_PAGE = 20;
const MAX_RESOURCES = 50;

/**
 * Returns the id of the one thing that has `name`. If none has, or several have, it returns `name`.
 */
export function idOf(name, { nodes, jobs, actors, groups, waiting }) {
  const named = [...jobs, ...actors, ...groups, ...waiting].filter((item) => item.name === name);
  const heads = nodes.filter((node) => node.head && nodeName(node) === name);
  const ids = new Set([...named, ...heads].map((item) => item.id));
  return ids.size === 1 ? [...ids][0] : name;
}

/** True if a story's subject has failed, or is not in the status and so may have. */
export function mayHaveFailed(name, status) {
  const subject = subjectOf(idOf(name, status), status);
  return !subject || Boolean(subject.failure);
}

/**
 * Returns `{kind, name, facts, tabs, failure}`, or null for an unknown id. A fact is a label and
 * its content, and `failure` is the first link of the chain, if it has failed.
 */
export function subjectOf(id, status) {
  const { nodes, jobs } = status.byId;
  const find = (items) => items.find((item) => item.id === id);
  const jobLink = ({ job_id: jobId }) => jobId && storyLink(jobId, jobs.get(jobId)?.name);
  const holdings = status.nodes.flatMap((node) =>
    allHolders(node).filter((holder) => holder.id === id).map((holder) => ({ node, holder })),
  );
  const waits = status.waiting.filter((entry) => entry.id === id);
  const demands = [...waits, ...holdings.map(({ holder }) => holder)];
  const kinds = [
    [status.nodes, describeNode],
    [status.instances, describeInstance],
    [status.jobs, describeJob],
    [status.actors, describeActor],
    [status.groups, describeGroup],
    [demands, describeDemand],
  ];
  const [items, describe] = kinds.find(([each]) => find(each)) ?? [];
  if (!items) return null;
  const item = find(items);
  const subject = describe(item, { status, nodes, jobLink, demands, holdings });
  const held = ({ node, holder }) => ["on ", nodeLink(node.id, nodes), share(holder, node, status)];
  subject.facts.push(["Runs", holdings.length > 0 && lines(holdings, "nodes", held)]);
  const { kind, name } = subject;
  return { ...subject, failure: item.failed && { kind, id, name, error: item.error } };
}

const state = (item) => [stateBadge(item.state), item.detail && `: ${item.detail}`];

/** Returns the facts of how a job or an actor stands. Why it failed is shown above them. */
function standing(item) {
  const detail = !item.failed && item.detail && `: ${item.detail}`;
  return [
    ["State", [stateBadge(workState(item)), detail]],
    ["Ended", item.ended_ms && clock(item.ended_ms)],
  ];
}

function describeNode(node, { status }) {
  const holding = (each) => [
    `${each.kind === "task" ? counted(each.count, each.kind) : each.kind} `,
    storyLink(each.id, each.label),
    share(each, node, status),
  ];
  const [memoryUsed, memoryLimit] = [node.machine_memory_used, node.machine_memory_limit].map(
    (bytes) => measured("memory", bytes),
  );
  const holder = (each) => [
    el("div", null, swatch(holderKey(each)), holding(each)),
    each.members.length > 0 && el("div.members", null, lines(each.members, "members", holding)),
  ];
  const facts = [
    ["State", state(node)],
    ["Type", node.type],
    ["Host", [node.hostname, node.address].filter(Boolean).join(", ")],
    ["Raylet", node.state !== "DEAD" && node.pid > 0 && pidWords([node.pid])],
    ["Labels", labels(node.labels)],
    ["Uses", useWords(node.used)],
    ["Machine", node.machine_memory_limit > 0 && `${memoryUsed} of ${memoryLimit} memory in use`],
    ["Held", node.state !== "DEAD" && nodeBars(node, MAX_RESOURCES)],
    ["Held by", node.holders.length > 0 && lines(node.holders, "holders", holder)],
  ];
  const tabs = ["tasks", "logs", "workers", node.state !== "DEAD" && "stack"];
  return { kind: "node", name: nodeName(node), facts, tabs };
}

/** Returns what a holder holds on a node, beside what it uses there and its processes. */
function share(holder, node, status) {
  const { resources, devices, used, pids } = holder;
  const where = devices.length ? `, on ${devicesOf(devices)} ` : "";
  return [
    pids.length > 0 && el("span.dim", null, ` ${pidWords(pids)}`),
    el("dl.share", null,
      el("dt", null, "holds"),
      el("dd", null, (amounts(resources) || "nothing") + where, idleMark(holder, node, status)),
      useWords(used) && [el("dt", null, "uses"), el("dd", null, useWords(used))],
    ),
  ];
}

function describeInstance(instance, { nodes }) {
  const facts = [
    ["State", state(instance)],
    ["Type", instance.type],
    ["Node", nodeLink(instance.node_id, nodes)],
  ];
  return { kind: "instance", name: instance.id, facts, tabs: [] };
}

/** Returns the fact of a job's age, or once it has ended, of how long it took with its wait. */
function lifetime({ age_s: ageS, ended_ms: endedMs }, { time_ms: nowMs }) {
  if (!endedMs) return ["Age", duration(ageS)];
  const tookMs = Math.max(Math.round(ageS * 1000) - (nowMs - endedMs), 0);
  return ["Took", elapsed(tookMs / 1000)];
}

function describeJob(job, { status, nodes, holdings }) {
  const facts = [
    ...standing(job),
    ["Command", job.command.length > 0 && el("code", null, commandLine(job.command))],
    ["Node", !holdings.length && nodeLink(job.node_id, nodes)],
    ["Driver", job.driver_away && "away, and may yet reconnect"],
    ["Tries", job.retries > 0 && `${job.tries - (job.preemptions ?? 0)} of ${job.retries + 1} used`],
    lifetime(job, status),
  ];
  const [submitted, runs] = [job.command.length > 0, job.state === "RUNNING"];
  const tabs = ["tasks", "logs", submitted && "workers", runs && "stack"];
  return { kind: "job", name: job.name, facts, tabs };
}

function describeActor(actor, { nodes, jobLink, holdings }) {
  const facts = [
    ...standing(actor),
    ["Class", actor.class_name],
    ["Job", jobLink(actor)],
    ["Node", !holdings.length && nodeLink(actor.node_id, nodes)],
  ];
  const tabs = ["tasks", "logs", holdings.length > 0 && "stack"];
  return { kind: "actor", name: actorName(actor), facts, tabs };
}

function describeGroup(group, { nodes, jobLink }) {
  const facts = [
    ["State", stateBadge(group.state)],
    ["Strategy", group.strategy],
    ["Job", jobLink(group)],
    ["Bundles", lines(bundlePlacements(group, nodes), "places", (each) => each)],
  ];
  return { kind: "group", name: group.name, facts, tabs: [group.state === "CREATED" && "stack"] };
}

/**
 * Describes a backlog or other demand. Functions that need the same resources share an id, so it
 * has all of their names.
 */
function describeDemand(demand, { jobLink, demands, holdings }) {
  const name = [...new Set(demands.map((each) => each.name))].filter(Boolean).join(", ");
  const tabs = demand.kind === "task" ? ["tasks", "logs", holdings.length > 0 && "stack"] : [];
  return { kind: demand.kind, name, facts: [["Job", jobLink(demand)]], tabs };
}

function lines(items, noun, line) {
  const show = (shown) =>
    shown.map((item) => el("div.line", { key: item.id ?? item.key }, line(item)));
  return el(Pages, { items, noun, size: LINES_PER_PAGE, show });
}
