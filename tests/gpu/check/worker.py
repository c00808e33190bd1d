"""One process of a timing job."""

import itertools
import json
import os
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.gpu.check import lineup
from tests.gpu.check.device import Fake, Gpu
from tests.gpu.check.findings import Setting
from tests.gpu.check.measure import Bench, WrongValues
from tests.gpu.check.problem import Problem
from tests.gpu.check.shim import Shim
from tests.gpu.check.teams import TEAMS

# The calls in a graph, and its timed replays. Processes take turns on a GPU, so there each call takes milliseconds.
MANY, FEW = (100, 9), (3, 3)


class Worker:
    def __init__(self, setting, ranks, has_gpu, shim, folder):
        self.rank, self.ranks, self.shim = int(os.environ["RANK"]), ranks, shim
        self.device = Gpu(self.rank) if has_gpu else Fake(shim)
        # Of the ranks that are in this process.
        self.streams = {} if setting == Setting.STREAMS else {self.rank: self.device.new_stream()}
        self.sizes = lineup.sizes(setting) if has_gpu else lineup.SIZES_ON_THE_FAKE
        self.most_elements = max(tokens * width for tokens, width in self.sizes)
        self._bench = Bench(self.device, self.gather, *(MANY if has_gpu and setting != Setting.PROCESSES else FEW))
        self._figures = folder / "figures.jsonl"
        self._store, self._rounds = None, itertools.count()
        if setting in (Setting.PROCESSES, Setting.GPUS):
            self._store = dist.FileStore(str(folder / "store"), ranks)
            dist.init_process_group("gloo", store=self._store, rank=self.rank, world_size=ranks)

    def gather(self, value):
        """Through the store, since all_gather_object needs NumPy."""
        if self._store is None:
            return [value]
        key = f"gather-{next(self._rounds)}"
        self._store.set(f"{key}-{self.rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{key}-{rank}")) for rank in range(self.ranks)]

    def run(self, contender, tokens, width):
        """Returns whether the values were right."""
        problems = [
            Problem(tokens, width, rank, self.ranks, self.device.torch_device, stream)
            for rank, stream in self.streams.items()
        ]
        before = self.shim.launches()
        try:
            microseconds = self._bench.measure(contender, problems)
        except WrongValues as error:
            print(f"FAILED {contender.name} at {tokens} x {width}: {error}")
            return False
        print(f"right: {contender.name} at {tokens} x {width}")

        figure = {"contender": contender.name, "tokens": tokens, "width": width, "microseconds": microseconds}
        if contender.name == lineup.FUSED:
            [figure["route"]] = [route for route, count in self.shim.launches().items() if count > before[route]]
        if figure.get("route") == "NCCL":
            print(f"FALLBACK: NCCL and the epilogue ran instead of the kernel at {tokens} x {width}")
        elif microseconds is not None and self.rank == 0:
            with self._figures.open("a") as file:
                file.write(json.dumps(figure) + "\n")
        return True


def main(team, setting, ranks, device, shim, folder):
    worker = Worker(Setting(setting), int(ranks), device == "gpu", Shim(shim), Path(folder))
    contenders = TEAMS[team](worker)
    are_right = [worker.run(contender, *size) for contender in contenders for size in worker.sizes]
    worker.shim.disconnect()
    worker.gather(None)
    # Here, while the contenders are alive: the destructors of some wait for peers.
    os._exit(int(not all(are_right)))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    try:
        main(*sys.argv[1:])
    except Exception as error:
        traceback.print_exc()
        print(f"FAILED with {type(error).__name__}: {error}")
        os._exit(1)
