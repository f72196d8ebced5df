"""What the conformance suite tests the `numpy` format with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


class NumpyKit:
    """Has NumPy itself write the files that the format must read."""

    dtypes = ("bool", "int8", "uint16", "int64", "float16", "float32", "complex64", "bfloat16")

    def write(self, folder: Path, arrays: Sequence[NDArray[Any]]) -> tuple[Path, list[str]]:
        np.savez(path := folder / "arrays.npz", *arrays)
        return path, [f"arr_{index}" for index in range(len(arrays))]
