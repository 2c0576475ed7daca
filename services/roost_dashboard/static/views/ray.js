// Draws the last section of a Ray cluster's page: what could not be read from that cluster.

import { el } from "../dom.js";
import { section, withCode } from "./parts.js";

export function aboutRay({ status: { ray } }) {
  const summary = `Roost only reads this cluster, which runs Ray ${ray.version}`;
  return section({ id: "unseen", title: "Not seen", summary },
    el("ul.dim", null, ray.unseen.map((line) => el("li", null, withCode(line)))),
  );
}
