// Draws the section that lists placement groups, and the nodes that their bundles are on.

import { el } from "../dom.js";
import { amounts, labels, number } from "../format.js";
import { byState, groupBy } from "../lists.js";
import { Listing } from "./listing.js";
import { empty, few, nodeLink, nodeTerms, stateBadge, storyLink, table } from "./parts.js";

const GROUPS_PER_PAGE = 8;
const PLACEMENTS_SHOWN = 8;

export function Groups({ status, nodes }) {
  const termsOf = ({ id, name, state, strategy, bundles }) => ({
    names: [name],
    text: [state, strategy, ...bundles.flatMap((bundle) => nodeTerms(nodes.get(bundle.node_id)))],
    hidden: [id, ...bundles.map((bundle) => bundle.node_id)],
  });
  const row = (group) => ({
    key: group.id,
    cells: [
      storyLink(group.id, group.name),
      stateBadge(group.state),
      el("code", null, group.strategy),
      el("div.bundles", null,
        few(bundlePlacements(group, nodes), PLACEMENTS_SHOWN, (each) => each),
      ),
    ],
  });
  return el(Listing, {
    head: { id: "groups", title: "Placement groups" },
    items: byState(status.groups, ["RESCHEDULING", "PENDING", "CREATED", "REMOVED"]),
    termsOf,
    noun: "groups",
    hint: "Filter by name, state or node",
    size: GROUPS_PER_PAGE,
    none: empty("There are no placement groups."),
    show: (groups) => table(["Group", "State", "Strategy", "Bundles"], groups.map(row)),
  });
}

/** Returns one element for each set of equal bundles that are on the same node. */
export function bundlePlacements(group, nodes) {
  const shape = (bundle) =>
    [amounts(bundle.resources), labels(bundle.label_selector)].filter(Boolean).join("; ");
  const alike = groupBy(group.bundles, (bundle) => `${bundle.node_id} ${shape(bundle)}`);
  return [...alike].map(([key, bundles]) => {
    const { node_id: id } = bundles[0];
    return el("span.bundle", { key, class: !id && "unplaced" },
      `${number(bundles.length)} × {${shape(bundles[0])}} `,
      id ? ["on ", nodeLink(id, nodes)] : group.state !== "REMOVED" && "not placed",
    );
  });
}
