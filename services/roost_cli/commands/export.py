"""`roost export` saves the part of the log that the cluster still keeps, as one file."""

import os
from pathlib import Path

from roost.core.model.errors import InvalidInput
from roost.history.clock import iso_time
from roost.history.export_file import ExportFile
from roost.system.ids import new_id
from roost_cli.control.client import ControlClient
from roost_cli.output.display import show, spinner, text
from roost_cli.output.messages import print_json


def export(path: Path, *, json: bool) -> None:
    """Write the cluster's kept log to `path`, which is replaced only by a whole export."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise InvalidInput(f"cannot export to {path}: name a regular file")
    client, target = ControlClient.find(), path.resolve()
    # The file takes its name only once it is whole, so a failure leaves any older one as it was.
    draft = target.with_name(f".roost-export-{new_id()}")
    try:
        with draft.open("xb") as file, spinner("Exporting the log"):
            client.export(file)
            file.flush()
            os.fsync(file.fileno())
        written, size_bytes = ExportFile(draft), draft.stat().st_size
        draft.replace(target)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
    if json:
        span = {"kept_since_ms": written.first_ms, "time_ms": written.last_ms}
        print_json({"file": str(path), "bytes": size_bytes, **span})
    else:
        times = f"{iso_time(written.first_ms)} to {iso_time(written.last_ms)}"
        show(text(f"Wrote {path} ({size_bytes:,} bytes), with the history from {times}."))
