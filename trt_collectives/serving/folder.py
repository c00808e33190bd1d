"""The folder of a saved model, in which a save replaces the model on all ranks or on none.

Each save has a name that all ranks share, and a rank's files are in ``rank<N>/<name>``. A rank deletes its older saves
only when all ranks have the new one. So wherever a save stops, the newest that all ranks have is whole.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch.distributed as dist

from trt_collectives import options
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.calls import open_call
from trt_collectives.distributed.ranks import Groups
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.formats.archives import flush
from trt_collectives.ops.groups import Group
from trt_collectives.runtime import connection

_NAME = re.compile(r"\d{6}-[0-9a-f]{32}")
_UNFINISHED = ".unfinished"
# The name that stands for a file ``rank<N>.pt2``, as causal LMs of format 1 have.
_FORMAT_1 = "000000"


class _HasGroups(Protocol):
    groups: list[Group]


Opened = TypeVar("Opened", bound=_HasGroups)


def save(folder: str | os.PathLike[str], groups: Sequence[Group], write: Callable[[Path], None]) -> None:
    """``write`` creates a folder with this rank's files."""
    # The rank that the model was compiled for, which ``groups`` may have moved.
    rank = groups[0].ranks[groups[0].position] if groups else _own_rank()
    peers = [connection.current().ranks[group.ranks] for group in groups if has_peers()]
    with Rendezvous(peers, options.timeout_or_default(), "save") as rendezvous:
        # A barrier: once all ranks have arrived, a failure on one reaches them all.
        rendezvous.all_reduce("arrived", True, all)
        own = Path(folder, f"rank{rank}")
        older = _saves_of(own)
        name = rendezvous.all_reduce("name", f"{int(max(older, default='0')[:6]) + 1:06}-{uuid.uuid4().hex}", max)
        draft = own / f"{name}{_UNFINISHED}"
        try:
            with rendezvous.long_work():
                for stale in own.glob(f"*{_UNFINISHED}"):
                    shutil.rmtree(stale)
                write(draft)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        # From here on nothing is rolled back, since a peer may already count on this save.
        draft.rename(own / name)
        for path in (own, own.parent):
            flush(path)
        rendezvous.all_reduce("renamed", True, all)
    for path in older.values():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextlib.contextmanager
def loading(folder: str | os.PathLike[str], groups: Groups, opened: Callable[[Path], Opened]) -> Iterator[Opened]:
    """Yields the newest save that all ranks have. A failure on one rank, here or inside, is raised on all."""
    with open_call("load", is_collective=True) as call:
        own = Path(folder, f"rank{_compiled_rank(groups)}")
        if not (saves := _saves_of(own)):
            found = sorted(each.name for each in own.parent.glob("rank*") if each != own)
            raise FileNotFoundError(
                f"there is no saved model in {own}, and the folder has {', '.join(found) or 'no other rank'}; call "
                "save on every rank, and load on as many, or pass groups"
            )
        saved = opened(saves[newest := max(saves)])
        peers = connection.current().ranks.of(saved.groups, [], groups).values() if has_peers() and saved.groups else []
        call.may_keep_anyone_waiting = False
        with Rendezvous(peers, options.timeout_or_default(), "load") as rendezvous:
            if not (shared := rendezvous.all_reduce("saves", sorted(saves), _in_all)):
                raise ValueError(
                    f"{own} holds {', '.join(saves)}, but no save is in the folders of all ranks; copy all of "
                    f"{own.parent} from one save, or save the model again"
                )
            with rendezvous.long_work():
                yield saved if max(shared) == newest else opened(saves[max(shared)])


def _saves_of(own: Path) -> dict[str, Path]:
    saves = {path.name: path for path in own.glob("*") if _NAME.fullmatch(path.name)}
    return saves | ({_FORMAT_1: file} if (file := own.with_suffix(".pt2")).exists() else {})


def _in_all(names: list[list[str]]) -> list[str]:
    return sorted(set.intersection(*map(set, names)))


def _own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _compiled_rank(groups: Groups) -> int:
    stands_for = (compiled[p] for compiled, group in groups.items() if 0 <= (p := dist.get_rank(group)) < len(compiled))
    return next(stands_for, _own_rank())
