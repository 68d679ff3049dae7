"""With SEAMCHECK_UNTUNED=1, each Triton kernel runs in one of its configurations.

Tuning compiles them all, which takes minutes.
"""

import functools
import os
from typing import Any


def is_untuned() -> bool:
    return os.environ.get("SEAMCHECK_UNTUNED") == "1"


@functools.cache
def skip_tuning_if_asked() -> None:
    if not is_untuned():
        return
    from triton.runtime.autotuner import Autotuner

    run = Autotuner.run

    def run_untuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        every, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args, strict=False))
        fitting = tuner.prune_configs(kwargs) if len(every) > 1 else every
        tuner.configs = [min(fitting, key=lambda each: (abs(each.num_warps - 4), each.num_stages))]
        try:
            return run(tuner, *args, **kwargs)
        finally:
            tuner.configs = every

    Autotuner.run = run_untuned
