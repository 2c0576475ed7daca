"""Internal. Keeps Serve's own frames out of the errors that users read."""

_OWN_MODULES = ("roost.serve.", "asyncio.", "concurrent.futures.", "importlib")


def hide_own_frames(error: BaseException) -> None:
    """Makes its traceback start at the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frames = frames.tb_next
    error.__traceback__ = frames
