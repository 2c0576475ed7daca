"""Words the reasons of tasks and actors that name a bundle of a placement group."""

from roost.core.explain.asks import needs
from roost.core.explain.holders import largest_share, lease_title, tally
from roost.core.model.reasons import Wording
from roost.core.model.shapes import ANY_BUNDLE
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Group


def waiting_for_group(group: Group, code: str, of_group: Wording) -> Wording:
    """Word WAITING_FOR_GROUP, given the code and the words of the group's own reason."""
    detail, fix = of_group
    return Wording(f"It waits for {group.title}, whose reason is {code}. {detail}", fix)


def bundle_lacks_labels(ask: Ask, group: Group) -> Wording:
    return Wording(
        f"{needs(ask)} Its bundle in {group.title} is on a node without those labels.",
        "Move the selector to the group's bundle_label_selector.",
    )


def bundle_full(state: State, ask: Ask, group: Group, position: int) -> Wording:
    placed = [group.placed[index] for index in group.named(position) if index in group.placed]
    leases = (state.leases[id] for reservation in placed for id in sorted(reservation.leases))
    holders = tally(lease_title(state, lease) for lease in leases)
    where = "The bundles" if position == ANY_BUNDLE else f"Bundle {position}"
    share = largest_share([ask.to_place], [reservation.resources for reservation in placed])
    verb = "are" if position == ANY_BUNDLE else "is"
    return Wording(
        f"{needs(ask)} {where} of {group.title} {verb} in use by {holders}. {share}".strip(),
        "Wait for that work to end, or reserve more in the group.",
    )
