// Adds to each status that arrives the lookups and labels that several views need.

import { shortId } from "./format.js";

// The same time as the status's counts of failures cover.
const RECENT_MS = 86_400_000;

const byId = (items) => new Map(items.map((item) => [item.id, item]));

export const isActor = (item) => "class_name" in item;

/** True if a job or actor ended in the day before the status. */
export const isRecent = (item, status) => item.ended_ms > status.time_ms - RECENT_MS;

/** Returns a node's holders, each followed by the work inside it if it is a group. */
export const allHolders = (node) => node.holders.flatMap((holder) => [holder, ...holder.members]);

/**
 * Returns the status with `byId`, which has a Map each for its nodes, jobs and actors. Each holder
 * gains a `label`, which for an unnamed actor has its id, as its name is only its class.
 */
export function withLookups(status) {
  const [nodes, jobs, actors] = [status.nodes, status.jobs, status.actors].map(byId);
  for (const holder of status.nodes.flatMap(allHolders)) {
    const unnamed = !holder.name || actors.get(holder.id)?.name === "";
    holder.label = unnamed ? `${holder.name || holder.kind} ${shortId(holder.id)}` : holder.name;
  }
  return { ...status, byId: { nodes, jobs, actors } };
}
