// Shows long lists with a filter and a page at a time, so that the document's size has a bound.

import { Component, el, Fragment } from "../dom.js";
import { number } from "../format.js";
import { matching } from "../search.js";
import { empty, section } from "./parts.js";

/** A list of `items` with buttons to turn its pages. `show` draws one page of `size` items. */
export class Pages extends Component {
  state = { page: 0 };

  render({ items, size, noun, show }) {
    const last = Math.max(Math.ceil(items.length / size) - 1, 0);
    const page = Math.min(this.state.page, last);
    const shown = items.slice(page * size, (page + 1) * size);
    // A button that is `disabled` would drop the focus.
    const button = (label, to) => {
      const beyond = to < 0 || to > last;
      const onClick = () => {
        if (!beyond) this.setState({ page: to });
      };
      const props = { onClick, "aria-disabled": beyond, "aria-label": `${label} ${noun}` };
      return el("button", props, label);
    };
    const range = `${number(page * size + 1)}–${number(page * size + shown.length)}`;
    return el(Fragment, null,
      show(shown),
      last > 0 && el("div.pager", null,
        el("span.dim", null, `${range} of ${number(items.length)} ${noun}`),
        button("Previous", page - 1),
        button("Next", page + 1),
      ),
    );
  }
}

/**
 * A section with a paged list, and a filter that searches what `termsOf` gives for each item.
 * `above(filter, setFilter)` is drawn before the list, and `none` in its place if there are no
 * items. A `short` list offers no filter. `elsewhere(filter)` says where to look if nothing
 * matches.
 */
export class Listing extends Component {
  state = { filter: "" };

  render({ head, items, termsOf, noun, size, show, above, none, hint, short, elsewhere }) {
    const { filter } = this.state;
    const setFilter = (text) => this.setState({ filter: text });
    const found = matching(items, filter, termsOf);
    const input = el("input", {
      type: "search",
      value: filter,
      placeholder: hint,
      "aria-label": `Filter ${noun}`,
      onInput: (event) => setFilter(event.target.value),
    });
    let list = el(Pages, { key: filter, items: found, size, noun, show });
    const noMatch = () => empty([`No ${noun} match the filter. `, elsewhere?.(filter)]);
    if (!found.length) list = items.length ? noMatch() : none;
    const inUse = filter || this.base?.querySelector("input:focus");
    const tools = inUse || (items.length > 0 && !short) ? input : null;
    return section({ ...head, tools }, el(Fragment, null, above?.(filter, setFilter)), list);
  }
}
