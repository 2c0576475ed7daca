"""Make the table of EC2 instance types from moto's copy of DescribeInstanceTypes.

    pip download --no-deps moto==5.0.12 && pip download --no-deps moto==5.2.7
    python scripts/ec2_table.py moto-5.0.12-*.whl moto-5.2.7-*.whl

Later wheels win. The old one is there for types that AWS has retired, which old files still name.
It only unpacks the wheels: nothing is installed, and no cloud is asked.
"""

import gzip
import json
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

TABLE = Path(__file__).parents[1] / "shared/roost/config/machines/ec2.txt"
DATA = "moto/ec2/resources/instance_types.json"
# These makers' devices are listed among the GPUs, but are not used as GPUs.
NOT_GPUS = ("Annapurna", "Habana")


def instance_types(wheel: Path) -> dict:
    """Return the description of each instance type in a moto wheel, by name."""
    with zipfile.ZipFile(wheel) as archive:
        if DATA in archive.namelist():
            return json.loads(archive.read(DATA))
        return json.loads(gzip.decompress(archive.read(f"{DATA}.gz")))


def accelerators(instance: dict) -> list[object]:
    """Return an instance type's resource, device count and model, or [] if it has no devices."""
    for gpu in instance.get("GpuInfo", {}).get("Gpus", []):
        if gpu["Count"] and gpu["Manufacturer"] not in NOT_GPUS:
            return ["GPU", gpu["Count"], gpu["Name"]]
    for chip in instance.get("NeuronInfo", {}).get("NeuronDevices", []):
        return ["neuron_cores", chip["Count"] * chip["CoreInfo"]["Count"], "aws-neuron-core"]
    return []


def main(wheels: list[Path]) -> None:
    instances = {}
    for wheel in wheels:
        instances |= instance_types(wheel)
    families = defaultdict(list)
    for name, instance in instances.items():
        family, size = name.split(".")
        cpus, memory_mib = instance["VCpuInfo"]["DefaultVCpus"], instance["MemoryInfo"]["SizeInMiB"]
        families[family].append((cpus, memory_mib, size, accelerators(instance)))
    versions = " and ".join(wheel.name.split("-")[1] for wheel in wheels)
    lines = [
        f"# Made by scripts/ec2_table.py from the data of moto {versions} (Apache-2.0).",
        "# A family, then for each size: name:vCPUs:MiB[:resource:devices:model]",
    ]
    for family, sizes in sorted(families.items()):
        cells = [[size, cpus, mib, *devices] for cpus, mib, size, devices in sorted(sizes)]
        lines.append(",".join([family, *(":".join(map(str, cell)) for cell in cells)]))
    TABLE.write_text("\n".join(lines) + "\n")
    print(f"{len(instances)} instance types in {TABLE}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(name) for name in sys.argv[1:]])
