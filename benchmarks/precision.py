"""Dev accuracy after training on a CPU in float32 and in bf16, with the same seeds.

    python benchmarks/precision.py TASK_DIRECTORY... [--model NAME] [key=value ...]

Each directory has train.jsonl and dev.jsonl. The last weights are scored on dev, which chooses nothing. On a
processor without bf16, each matrix product is emulated as the instructions compute it: bf16 operands,
float32 sums and a bf16 result.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lit_adapt
from lit_adapt.nn.hardware import has_native_bf16

_MATMUL_OPERATORS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class EmulatedBf16(TorchDispatchMode):
    """Computes bf16 matrix products in float32. torch's emulation is over ten times slower."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if operator in _MATMUL_OPERATORS and args[0].dtype == torch.bfloat16:
            return operator(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="+", metavar="TASK_DIRECTORY or key=value")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    overrides = [argument for argument in args.arguments if "=" in argument]
    is_native = has_native_bf16(torch.device("cpu"))
    for task in (Path(argument) for argument in args.arguments if "=" not in argument):
        for precision in ("32", "auto"):
            with (
                tempfile.TemporaryDirectory() as directory,
                mock.patch("lit_adapt.nn.hardware.has_native_bf16", return_value=True),
                nullcontext() if is_native or precision == "32" else EmulatedBf16(),
            ):
                settings = [
                    *(f"model={args.model}", "arms=[base]", f"run_dir={directory}/run"),
                    *(f"cache_dir={directory}/cache", f"task.train={task}/train.jsonl"),
                    *(f"task.test={task}/dev.jsonl", "task.dev_fraction=0", "task.metric=accuracy"),
                    *(
                        "trainer.accelerator=cpu",
                        "trainer.parallel_stages=1",
                        f"trainer.precision={precision}",
                    ),
                ]
                arms = lit_adapt.train(None, [*settings, *overrides])["arms"]
            for name, arm in arms.items():
                scores = ", ".join(f"{100 * score:.1f}" for score in arm["scores"])
                print(
                    f"RESULT {task.name}, {name}, {precision}: {100 * arm['mean']:.1f} ({scores})", flush=True
                )


if __name__ == "__main__":
    main()
