"""Reads label selectors and their fallbacks, for the readers of workload files and of Serve's."""

from roost.config.keys import required
from roost.config.value import YamlValue
from roost.core.model.labels import parse_selector
from roost.core.model.shapes import Shape


def read_selector(selector: YamlValue) -> dict[str, str]:
    """Return a checked selector as text, leaving out the labels that are null."""
    requirements = {}
    for key, value in selector.entries().items():
        if value.content is not None:
            requirements[key] = text = value.text()
            if "(" in text and ")" not in text and not value.quoted:
                raise value.error(f"{value.name} ends at a comma in {{braces}}: put it in quotes")
            with value.locating_errors():
                parse_selector({key: text})
    return requirements


def read_fallbacks(strategy: YamlValue) -> list[dict[str, str]]:
    """Return the checked selector of each entry of a `fallback_strategy`."""
    selectors = []
    for entry in strategy.items():
        if entry.entries().keys() != {"label_selector"}:
            required(entry, "label_selector")
            raise entry.error(f"{entry.name} may have only a label_selector")
        selectors.append(read_selector(entry["label_selector"]))
    return selectors


def with_fallbacks(shape: Shape, strategy: YamlValue) -> Shape:
    """Return the shape with the selectors of a `fallback_strategy` after its own."""
    selectors = read_fallbacks(strategy)
    with strategy.locating_errors():
        return shape.with_fallbacks(selectors)
