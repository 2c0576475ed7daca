"""Generate Python code from protos/. With --check, only fail if the committed code is stale."""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
TARGET = ROOT / "shared"
# protoc makes its code refuse any runtime that is older than protoc itself. That code is only a
# descriptor and stubs, which the oldest ones in pyproject.toml load, as `make test-versions` shows.
VERSION_CHECKS = re.compile(
    r"^from google.protobuf import runtime_version .*?\n"
    r"|^_runtime_version.ValidateProtobufRuntimeVersion\(.*?^\)\n"
    r"|^import warnings\n"
    r"|^GRPC_GENERATED_VERSION = .*?^    \)\n",
    re.MULTILINE | re.DOTALL,
)


def read_generated(folder: Path) -> dict[Path, bytes]:
    """Return the content of each generated file under a folder, by its relative path."""
    paths = (path for path in folder.glob("roost/**/*_pb2*.py*") if path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def generate(folder: Path) -> None:
    """Run protoc on every proto, writing modules and type stubs under a folder."""
    tools = Path(sys.executable).parent
    for proto in sorted(PROTOS.rglob("*.proto")):
        outputs = ["python", "mypy"]
        if "\nservice " in proto.read_text():
            outputs += ["grpc_python", "mypy_grpc"]
        arguments = [
            f"--proto_path={PROTOS}",
            f"--plugin=protoc-gen-mypy={tools / 'protoc-gen-mypy'}",
            f"--plugin=protoc-gen-mypy_grpc={tools / 'protoc-gen-mypy_grpc'}",
            "--mypy_opt=quiet",
            *(["--mypy_grpc_opt=quiet"] if "mypy_grpc" in outputs else []),
            *(f"--{output}_out={folder}" for output in outputs),
        ]
        if protoc.main(["protoc", *arguments, str(proto)]):
            sys.exit(f"protoc refused {proto.relative_to(ROOT)}")
    for module in folder.rglob("*.py"):
        module.write_bytes(VERSION_CHECKS.sub("", module.read_bytes().decode()).encode())


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh = read_generated(Path(scratch))
    committed = read_generated(TARGET)
    stale = sorted(path for path in fresh | committed if fresh.get(path) != committed.get(path))
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date, so run `make protos`: {', '.join(map(str, stale))}")
    for path in stale:
        if path in fresh:
            (TARGET / path).write_bytes(fresh[path])
        else:
            (TARGET / path).unlink()


if __name__ == "__main__":
    main()
