"""Words the reasons that preemption gives. `explainer` calls it."""

from roost.core.explain.cause_words import cause_words
from roost.core.model.phrases import sentence
from roost.core.model.reasons import Wording
from roost.internal.causes_pb2 import Cause


def after_giving_way(cause: Cause, now: Wording | None) -> Wording:
    """Say what work gave way to, and why it waits `now`. With no such words, its group leaves."""
    if now is None:
        return Wording(
            f"Its group is giving way, as {cause_words(cause.behind)}.",
            "Wait for the group to be placed again.",
        )
    return Wording(f"{sentence(cause_words(cause))} {now.detail}", now.fix)
