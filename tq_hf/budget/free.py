"""How much more memory this process can take on a device."""

from collections.abc import Iterator
from pathlib import Path

import torch

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1 of Linux's control groups: the limit, the use, and the use that can be reclaimed.
_GROUP_FIELDS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device) -> int:
    """What torch's allocator holds and does not use counts as free."""
    if device.type == "cpu":
        return _free_on_host()
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), _free_on_host())
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    share = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else 1.0
    return min(free + module.memory_reserved(device), int(share * total)) - module.memory_allocated(device)


def _free_on_host() -> int:
    import psutil  # late, since few calls need it

    # The system counts mapped files as available, but ours hold weights that every token reads.
    mapped = getattr(psutil.Process().memory_info(), "shared", 0)
    return min([psutil.virtual_memory().available - mapped, *_free_in_control_groups()])


def _free_in_control_groups() -> Iterator[int]:
    """A container's limit is lower than its machine's memory, and a process that passes it is killed."""
    if not _MEMBERSHIPS.exists():
        return
    for membership in _MEMBERSHIPS.read_text().splitlines():
        _, controller, name = membership.split(":", 2)
        if controller not in _GROUP_FIELDS:
            continue
        limit_file, use_file, reclaimable = _GROUP_FIELDS[controller]
        group = Path(name.lstrip("/"))
        for folder in (_GROUPS / controller / ancestor for ancestor in (group, *group.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int(limit) - int((folder / use_file).read_text()) + int(counts.get(reclaimable, 0))
