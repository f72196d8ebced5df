"""What the conformance suite tests the `eqx` format with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


class EqxKit:
    """Calls `numpy.save` for each leaf, which is all that Equinox does."""

    dtypes = ("bool", "uint8", "int32", "float16", "float32", "float64", "bfloat16")

    def write(self, folder: Path, arrays: Sequence[NDArray[Any]]) -> tuple[Path, list[str]]:
        with (path := folder / "model.eqx").open("wb") as file:
            for array in arrays:
                np.save(file, array)
        return path, [str(index) for index in range(len(arrays))]
