"""The work of `seamcheck model`, whose flags come as one JSON object."""

import json
import sys

from ..core.errors import InvalidInput
from .check import check_model


def main(flags: str) -> int:
    options = json.loads(flags)
    try:
        from .loading import named_model
    except ModuleNotFoundError as error:
        raise InvalidInput(f"{error}; `pip install torch transformers` provides it") from error
    choices = {key: options.pop(key, None) for key in ("name", "tiny", "dtype", "attention")}
    model = named_model(**choices, device=options.get("device"), seed=options["seed"])
    result = check_model(model, **options)
    print(result)
    return result.exit_code


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except InvalidInput as error:
        print(f"seamcheck: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        partial = getattr(sys.exc_info()[1], "result", None)
        sys.exit(2 if partial is None else partial.exit_code)
