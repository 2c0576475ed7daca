// Draws the section "Nodes": a table of node types, and a card for each node with its holders.

import { assignColours, holderKey } from "../colours.js";
import { el, Fragment } from "../dom.js";
import { counted, devicesOf, duration, eachAmount, measured, number, price } from "../format.js";
import { byState, groupBy, naturally } from "../lists.js";
import { allHolders } from "../status.js";
import { devicesRow, resourceRow, resourcesOf, swatch } from "./bars.js";
import { Listing, Pages } from "./listing.js";
import {
  clipped, empty, few, nodeName, nodeTerms, Prose, stateBadge, storyLink, table,
} from "./parts.js";
import { idleGpus, idleMark } from "./use.js";

const NODES_PER_PAGE = 12;
const TYPES_PER_PAGE = 8;
const RESOURCES_OF_A_TYPE = 3;
const OFFERS_OF_A_TYPE = 4;
const RESOURCES_OF_A_NODE = 8;
const HOLDERS_OF_A_NODE = 8;
const HOLDERS_IN_LEGEND = 16;
// What the API gives for a cap that is not set.
const NO_LIMIT = 2 ** 31 - 1;
const BY_HAND = "(by hand)";

const typeOf = (node) => node.type || BY_HAND;

export function Nodes({ status }) {
  const liveNodes = status.nodes.filter((node) => node.state !== "DEAD");
  const holders = assignColours(liveNodes.flatMap((node) => node.holders));
  const headLast = [...status.nodes].sort(
    (a, b) => a.head - b.head || naturally(nodeName(a), nodeName(b)),
  );
  return el(Listing, {
    head: { id: "nodes", title: "Nodes", summary: summary(status, liveNodes) },
    items: byState(headLast, ["DRAINING", "ALIVE", "DEAD"]),
    termsOf,
    noun: "nodes",
    hint: "Filter by name, type, label or holder",
    size: NODES_PER_PAGE,
    none: empty("No node has joined."),
    above: (filter, setFilter) => {
      const pick = (term, ...content) => {
        const picked = filter === `"${term}"`;
        const onClick = () => setFilter(picked ? "" : `"${term}"`);
        const props = { key: term, onClick, "aria-pressed": picked, title: "Show only its nodes" };
        return el("button.quiet", props, ...content);
      };
      return el(Fragment, null,
        idleGpus(status),
        consolidation(status),
        types(status, liveNodes, pick),
        legend(holders, pick, liveNodes),
      );
    },
    show: (nodes) => el("div.nodes", null, nodes.map((node) => card(node, status))),
  });
}

function summary(status, liveNodes) {
  const { launched, byHand } = workers(liveNodes);
  const cap = status.max_workers === NO_LIMIT ? "" : ` of at most ${number(status.max_workers)}`;
  const cost = status.price_per_hour > 0 && `${price(status.price_per_hour)} an hour`;
  const joined = byHand && `${number(byHand)} joined by hand`;
  return [counted(launched, "worker") + cap, joined, cost].filter(Boolean).join(" · ");
}

/** Says how many nodes are being emptied, and what could be saved if more work could move. */
function consolidation({ consolidation: about }) {
  if (!about) return null;
  const moving = about.moving_node_ids.length;
  const saving = about.could_save_per_hour > 0
    ? `${price(about.could_save_per_hour)} an hour`
    : about.could_save_nodes > 0 && counted(about.could_save_nodes, "node");
  const also = about.enabled ? "" : " and consolidation were on";
  const lines = [
    moving > 0 && `Emptying ${counted(moving, "node")} to save money.`,
    saving && `About ${saving} could be saved if more work were preemptible${also}.`,
  ].filter(Boolean);
  return lines.length > 0 && el("p.consolidation", null, lines.join(" "));
}

/** Counts the workers that were launched and those joined by hand. Caps count only the first. */
function workers(nodes) {
  const all = nodes.filter((node) => !node.head);
  const launched = all.filter((node) => node.instance_id).length;
  return { launched, byHand: all.length - launched };
}

function termsOf(node) {
  const held = allHolders(node).flatMap((holder) => [holderKey(holder), holder.name]);
  const idle = node.idle_s === null ? "" : "idle";
  const labels = Object.entries(node.labels).map(([name, value]) => `${name}=${value}`);
  const ids = [node.id, ...allHolders(node).map((holder) => holder.id)];
  return {
    names: nodeTerms(node),
    text: [typeOf(node), node.state, idle, node.detail, ...held],
    hidden: [...ids, node.hostname, node.address, ...labels, ...eachAmount(node.total)],
  };
}

function types(status, liveNodes, pick) {
  const members = groupBy(liveNodes, typeOf);
  const declared = new Map(status.node_types.map((type) => [type.name, type]));
  const row = (name) => {
    const [type, nodes] = [declared.get(name), members.get(name) ?? []];
    const resources = resourcesOf(nodes, RESOURCES_OF_A_TYPE);
    const bars = few(resources, RESOURCES_OF_A_TYPE, (each) => resourceRow(each, nodes));
    const cells = [
      pick(name, clipped(name)),
      [size(type, nodes), type?.launch_error && el("div.state.stuck", null, "launches fail")],
      type && offers(type),
      type?.price ? price(type.price) : null,
      resources.length > 0 && el("div.resources", null, bars),
    ];
    return { key: name, cells };
  };
  return el(Pages, {
    items: [...new Set([...declared.keys(), ...members.keys()])],
    size: TYPES_PER_PAGE,
    noun: "types",
    show: (names) => table(["Type", "Nodes", "Each offers", "Per hour", "Held"], names.map(row)),
  });
}

function offers({ resources }) {
  const all = eachAmount(resources);
  if (!all.length) return el("span.dim", null, "no resources");
  return el("div.offers", null, few(all, OFFERS_OF_A_TYPE, clipped));
}

function size(type, nodes) {
  const count = number(nodes.length);
  if (type?.suspended) return `${count}, suspended`;
  const capped = type?.max_workers > 0 && type.max_workers !== NO_LIMIT;
  if (!capped) return count;
  const { launched, byHand } = workers(nodes);
  const others = byHand ? `, and ${number(byHand)} by hand` : "";
  return `${number(launched)} of ${number(type.max_workers)}${others}`;
}

function legend(holders, pick, nodes) {
  if (!holders.size) return null;
  const count = (key) => holders.get(key).length;
  const commonest = [...holders.keys()].sort((a, b) => count(b) - count(a));
  const keys = [...commonest.splice(0, HOLDERS_IN_LEGEND).sort(naturally), ...commonest];
  return el("div.legend", { role: "group", "aria-label": "Holders" },
    el("span.dim", null, "Held by"),
    few(keys, HOLDERS_IN_LEGEND, (key) => pick(key, swatch(key), clipped(key))),
    el("span.dim.legend-notes", null,
      nodes.some((node) => "CPU" in node.used) &&
        el("span", null, el("span.meter"), "In use, as measured"),
      keys.some((key) => holders.get(key)[0].kind === "group") &&
        el("span", null, "Faded: reserved by a group, and unused"),
    ),
  );
}

function card(node, status) {
  const idle = node.state === "ALIVE" && node.idle_s !== null && !node.head;
  const notes = [node.detail, node.obstacle && `It cannot leave yet: ${node.obstacle}`];
  return el("article.card.node", { key: node.id, class: node.state === "DEAD" && "ended" },
    el("div.node-head", null,
      el("h3", null, storyLink(node.id, nodeName(node))),
      !node.head && el("span.dim.node-type", null, clipped(typeOf(node))),
      idle ? el("span.state", null, `idle ${duration(node.idle_s)}`) : stateBadge(node.state),
    ),
    node.state !== "DEAD" && nodeBars(node),
    notes.map((text) => text && el("p.dim", null, el(Prose, { text }))),
    node.holders.length > 0 && holderList(node, status),
  );
}

/** Returns a line for each holder, those with devices first, and below a group its members. */
function holderList(node, status) {
  const firstDevice = (holder) => holder.devices[0]?.index ?? Number.MAX_SAFE_INTEGER;
  const items = [...node.holders]
    .sort((a, b) => firstDevice(a) - firstDevice(b))
    .flatMap((holder) => [
      { holder },
      ...holder.members.map((member) => ({ holder: member, groupId: holder.id })),
    ]);
  const line = ({ holder, groupId }) =>
    el("li", { key: `${groupId} ${holder.id}` },
      el("span.holder-name", { class: groupId && "member" },
        !groupId && swatch(holderKey(holder)),
        holder.kind === "task" && holder.count > 1 && el("span.dim", null, `${holder.count} ×`),
        storyLink(holder.id, holder.label),
      ),
      el("span.dim", null, devicesOf(holder.devices), " ", idleMark(holder, node, status)),
      el("span.uses", null, "CPU" in holder.used && usedBy(holder)),
    );
  const show = (shown) => el("ul.holders", null, shown.map(line));
  return el(Pages, { items, size: HOLDERS_OF_A_NODE, noun: "holders", show });
}

function usedBy({ used }) {
  return `${measured("CPU", used.CPU)} CPU, ${measured("memory", used.memory)} used`;
}

export function nodeBars(node, most = RESOURCES_OF_A_NODE) {
  const resources = resourcesOf([node], most);
  if (!resources.length) return el("p.dim", null, "It offers no resources.");
  const row = (resource) =>
    node.devices.some((device) => device.resource === resource)
      ? devicesRow(resource, node)
      : resourceRow(resource, [node]);
  return el("div.resources", null, few(resources, most, row));
}
