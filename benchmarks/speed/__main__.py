"""Times relume and its peers, interleaved in one run. It needs Linux and 20 GB of memory."""

import argparse
import logging
import os
import tempfile
import time
import warnings
from pathlib import Path
from pkgutil import resolve_name

import targets

SECTIONS = {
    "lost": "lost:measure",
    "large": "blocking:large",
    "small": "blocking:small",
    "background": "background:measure",
    "frozen": "frozen:measure",
    "staging": "staging:measure",
    "cuda": "simulated:measure",
    "fsdp": "fsdp:measure",
    "replicas": "fsdp:replicas",
    "scale": "scale:measure",
    "ranks": "ranks:measure",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--without", nargs="+", choices=SECTIONS, default=())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="of torch's state")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--chart", type=Path, help="where to draw the large state's timings")
    arguments = parser.parse_args()

    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu"}
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as scratch:
        for name in [name for name in arguments.only if name not in arguments.without]:
            folder, began = Path(scratch).resolve() / "round", time.perf_counter()
            timings = resolve_name(SECTIONS[name])(folder, arguments.rounds, arguments.device)
            if name == "large" and arguments.chart:
                resolve_name("chart:draw")(timings, arguments.chart)
            print(f"\n[{name} took {time.perf_counter() - began:.0f} s]", flush=True)
    targets.show()


if __name__ == "__main__":
    main()
