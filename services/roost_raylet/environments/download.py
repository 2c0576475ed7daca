"""The program that downloads and unpacks one archive: its URL is on stdin, its folder in argv.

The installer runs it. It is a program of its own so that, on a node with a kit, all of the clouds'
libraries and their dependencies come from the kit, whichever versions the image has.
"""

import sys
import zipfile
import zlib
from pathlib import Path

from roost.sdk.runtime_env import downloads


def main() -> None:
    url, folder = sys.stdin.buffer.read().decode(), sys.argv[1]
    try:
        downloads.unpack(downloads.archive_at(url), Path(folder))
    except OSError as error:
        sys.exit(f"{error.filename or folder}: {error.strerror}")
    except (ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
