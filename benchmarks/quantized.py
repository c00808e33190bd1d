"""What a decoded token launches and moves with quantized weights, by the plans of TensorRT-RTX's builder."""

import argparse
import logging

from tests.support import quantized_plans
from tests.support.fast_export import fast_export

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 16])
    parser.add_argument("--formats", nargs="+", choices=quantized_plans.FORMATS, default=list(quantized_plans.FORMATS))
    arguments = parser.parse_args()
    logging.getLogger("torch_tensorrt").setLevel(logging.ERROR)
    with fast_export():
        for form in arguments.formats:
            saved, loaded = quantized_plans.bytes_over_share("Qwen3-8B", form, layers=6)
            print(f"{form}: a rank saves {saved:.3f} and loads {loaded:.3f} times its share", flush=True)
            for batch in arguments.batches:
                plan, in_bf16, _ = quantized_plans.decode_of("Qwen3-8B", form, batch)
                print(
                    f"{form}, batch {batch}: a token moves {plan.bytes_moved(batch, 1) / in_bf16:.3f} of the weights "
                    f"in bf16; {len(plan.launches)} launches: "
                    + ", ".join(launch.short_name for launch in plan.launches),
                    flush=True,
                )
