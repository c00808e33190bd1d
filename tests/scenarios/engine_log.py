"""An error in the logger of Torch-TensorRT's real C++ runtime, which is where TensorRT reports a refused run."""

import ctypes
import importlib.util
from pathlib import Path

import pytest
import torch

from trt_collectives import CollectiveError
from trt_collectives.integrations import tensorrt
from trt_collectives.runtime.core import cpp
from trt_collectives.runtime.engine_calls import raising_logged_errors

LOGGING = "_ZN14torch_tensorrt4core4util7logging"
INTERNAL_ERROR, ERROR, WARNING = range(3)
REFUSAL = "IExecutionContext::enqueueV3: Error Code 3: API Usage Error"


def load_log():
    tensorrt.bindings()
    path = Path(importlib.util.find_spec("torch_tensorrt").origin).parent / "lib" / "libtorchtrt_runtime.so"
    library = ctypes.CDLL(str(path))
    logger = ctypes.CFUNCTYPE(ctypes.c_void_p)((f"{LOGGING}10get_loggerEv", library))()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
    log = signature((f"{LOGGING}14TorchTRTLogger3logEN8nvinfer15v_1_07ILogger8SeverityEPKc", library))
    return lambda severity, text: log(logger, severity, text.encode())


if __name__ == "__main__":
    log = load_log()
    with raising_logged_errors():
        log(WARNING, "no ERROR: at all")
    log(ERROR, "of another module")
    torch.ops.tensorrt.set_logging_level(INTERNAL_ERROR)
    cpp.begin_call(0)
    with pytest.raises(CollectiveError, match=f"refused to run an engine: .*{REFUSAL}$"), raising_logged_errors():
        log(ERROR, REFUSAL)
    assert REFUSAL in cpp.end_call()
    with raising_logged_errors():
        print("finished")
