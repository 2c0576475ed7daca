// Looks up the subject of the open story in the status, and lists the facts to show about it.

import { holderKey } from "../colours.js";
import { el } from "../dom.js";
import { amounts, commandLine, counted, devicesOf, duration, labels } from "../format.js";
import { allHolders } from "../status.js";
import { swatch } from "./bars.js";
import { bundlePlacements } from "./groups.js";
import { Pages } from "./listing.js";
import { nodeBars } from "./nodes.js";
import { actorName, nodeLink, nodeName, stateBadge, storyLink } from "./parts.js";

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

/** Returns `{kind, name, facts}`, or null for an unknown id. A fact is a label and its content. */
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
  const subject = describe(find(items), { nodes, jobLink, demands, holdings });
  const held = ({ node, holder }) => ["on ", nodeLink(node.id, nodes), share(holder)];
  subject.facts.push(["Holds", holdings.length > 0 && lines(holdings, "nodes", held)]);
  return subject;
}

const state = (item) => [stateBadge(item.state), item.detail && `: ${item.detail}`];

function describeNode(node) {
  const holder = (each) => [
    el("div", null, swatch(holderKey(each)), holding(each)),
    each.members.length > 0 && el("div.members", null, lines(each.members, "members", holding)),
  ];
  const facts = [
    ["State", state(node)],
    ["Type", node.type],
    ["Host", [node.hostname, node.address].filter(Boolean).join(", ")],
    ["Labels", labels(node.labels)],
    ["Held", node.state !== "DEAD" && nodeBars(node, MAX_RESOURCES)],
    ["Held by", node.holders.length > 0 && lines(node.holders, "holders", holder)],
  ];
  return { kind: "node", name: nodeName(node), facts };
}

function holding(holder) {
  const what = holder.kind === "task" ? counted(holder.count, holder.kind) : holder.kind;
  return [`${what} `, storyLink(holder.id, holder.label), share(holder)];
}

function share({ resources, devices }) {
  const where = devices.length ? `, on ${devicesOf(devices)}` : "";
  return el("div.dim", null, amounts(resources) + where);
}

function describeInstance(instance, { nodes }) {
  const facts = [
    ["State", state(instance)],
    ["Type", instance.type],
    ["Node", nodeLink(instance.node_id, nodes)],
  ];
  return { kind: "instance", name: instance.id, facts };
}

function describeJob(job, { nodes, holdings }) {
  const facts = [
    ["State", state(job)],
    ["Command", job.command.length > 0 && el("code", null, commandLine(job.command))],
    ["Node", !holdings.length && nodeLink(job.node_id, nodes)],
    ["Driver", job.driver_away && "away, and may yet reconnect"],
    ["Tries", job.retries > 0 && `${job.tries} of ${job.retries + 1} used`],
    ["Age", duration(job.age_s)],
  ];
  return { kind: "job", name: job.name, facts };
}

function describeActor(actor, { nodes, jobLink, holdings }) {
  const facts = [
    ["State", state(actor)],
    ["Class", actor.class_name],
    ["Job", jobLink(actor)],
    ["Node", !holdings.length && nodeLink(actor.node_id, nodes)],
  ];
  return { kind: "actor", name: actorName(actor), facts };
}

function describeGroup(group, { nodes, jobLink }) {
  const facts = [
    ["State", stateBadge(group.state)],
    ["Strategy", group.strategy],
    ["Job", jobLink(group)],
    ["Bundles", lines(bundlePlacements(group, nodes), "places", (each) => each)],
  ];
  return { kind: "group", name: group.name, facts };
}

/**
 * Describes a backlog or other demand. Functions that need the same resources share an id, so it
 * has all of their names.
 */
function describeDemand(demand, { jobLink, demands }) {
  const name = [...new Set(demands.map((each) => each.name))].filter(Boolean).join(", ");
  return { kind: demand.kind, name, facts: [["Job", jobLink(demand)]] };
}

function lines(items, noun, line) {
  const show = (shown) =>
    shown.map((item) => el("div.line", { key: item.id ?? item.key }, line(item)));
  return el(Pages, { items, noun, size: LINES_PER_PAGE, show });
}
