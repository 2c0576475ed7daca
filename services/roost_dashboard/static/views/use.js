// Words what holders use, as measured, and points out those that hold a GPU and leave it idle.

import { el } from "../dom.js";
import { counted, devicesOf, duration, measured, number } from "../format.js";
import { sum } from "../lists.js";
import { allHolders } from "../status.js";
import { Pages } from "./listing.js";
import { nodeLink, storyLink, tabLink } from "./parts.js";

const IDLE_PER_PAGE = 3;
const PIDS_SHOWN = 16;
const USE_NAMES = { CPU: "CPU", GPU: "GPU", memory: "memory", GPU_memory: "GPU memory" };

/** Returns a `used` map in words, as in "0.9 CPU, 320Mi memory", or "" if nothing is measured. */
export function useWords(used) {
  return Object.entries(USE_NAMES)
    .filter(([resource]) => resource in used)
    .map(([resource, name]) => `${measured(resource, used[resource])} ${name}`)
    .join(", ");
}

export function pidWords(pids) {
  const rest = pids.length > PIDS_SHOWN ? ` and ${number(pids.length - PIDS_SHOWN)} more` : "";
  const noun = pids.length > 1 ? "pids" : "pid";
  return pids.length ? `${noun}\u00a0${pids.slice(0, PIDS_SHOWN).join(", ")}${rest}` : "";
}

/** Returns a mark for a holder that has long left GPUs idle on a node, or whose members have. */
export function idleMark(holder, node, status) {
  const ids = [holder, ...holder.members].map((each) => each.id);
  const idle = status.idle_gpus.find((each) => each.node_id === node.id && ids.includes(each.id));
  return idle && el("span.state.stuck", null, `idle ${duration(idle.idle_s)}`);
}

/** Returns the notice that lists who holds GPUs idle, or null if nobody does. */
export function idleGpus({ idle_gpus: items, byId: { nodes } }) {
  if (!items.length) return null;
  const total = sum(items, (each) => each.amount);
  const line = ({ id, kind, name, node_id: nodeId, devices, idle_s: idleS }) => {
    const holders = nodes.has(nodeId) ? allHolders(nodes.get(nodeId)) : [];
    return el("li", { key: `${id} ${nodeId}` },
      `${kind} `, storyLink(id, holders.find((each) => each.id === id)?.label ?? name),
      ` has left ${devicesOf(devices.map((index) => ({ resource: "GPU", index })))} of `,
      nodeLink(nodeId, nodes), ` idle for ${duration(idleS)}. `, tabLink(id, "stack", "Stack"),
    );
  };
  const show = (shown) => el("ul", null, shown.map(line));
  return el("div.warning.stuck.idle-gpus", null,
    el("strong", null, `${counted(total, "GPU")} ${total === 1 ? "is" : "are"} held and idle`),
    el(Pages, { items, size: IDLE_PER_PAGE, noun: "holders", show }),
  );
}
