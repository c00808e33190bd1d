"""A new default process group on a store that still holds a missed rendezvous of the old one."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, Compiler, running_engines
from tests.support.programs import Program, all_reduce, data, rank, trace
from trt_collectives.integrations.torch.distributed import default_store
from trt_collectives.runtime.core import cpp

MODEL = Program(lambda x: all_reduce(x * 2))


def end_with_a_missed_rendezvous():
    dist.barrier()
    if rank() == 1:
        with pytest.raises(TimeoutError):
            trt_collectives.verify(trace(MODEL, data(4)), timeout=0.1)
    # On the same store, gloo would connect to the old group's addresses.
    for key in default_store().list_keys():
        if "cpu/" in key:
            default_store().delete_key(key)
    dist.barrier()


def restarted():
    trt_collectives.init_distributed("gloo")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        end_with_a_missed_rendezvous()
        sys.exit(1)
    assert default_store().check(["trt_collectives/aborts/0"])
    trt_collectives.verify(trace(MODEL, data(4)), timeout=30)
    dist.destroy_process_group()


def remade(folder):
    if not HAS_GPU:
        fake_gpu.load()
    process, store = int(os.environ["OMPI_COMM_WORLD_RANK"]), dist.FileStore(f"{folder}/store")
    torch.set_default_device(f"cuda:{process % torch.cuda.device_count()}" if HAS_GPU else "cpu")
    with running_engines():
        # Process 1 is rank 1 in both, with another process as its rank 0.
        for turn, members in enumerate(([0, 1], [2, 1])):
            if process in members:
                dist.init_process_group("gloo", store=store, rank=members.index(process), world_size=2)
                # Process 0 never closes its end of the old communicator, and ncclCommDestroy may wait for that.
                with mock.patch.object(cpp, "disconnect", side_effect=AssertionError):
                    compiled = Compiler(timeout=60).compile(MODEL, [data(4)])
                assert compiled(torch.full((4,), 10.0**process)).tolist() == [2 * sum(10**each for each in members)] * 4
                end_with_a_missed_rendezvous()
                dist.destroy_process_group()
            store.set(f"{turn}/{process}", "")
            store.wait([f"{turn}/{each}" for each in range(3)])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    globals()[sys.argv[1]](*sys.argv[2:])
    print("finished")
