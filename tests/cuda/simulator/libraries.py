"""Builds what the CUDA build of torch links to: the runtime, and empty shells for the rest.

The shells stand for cuBLAS, cuDNN, NCCL and their kin, which are 2 GB to download.
"""

import re
import subprocess
from pathlib import Path

RUNTIME = Path(__file__).with_name("runtime.c")
_SHELLED = r"cublas|cudnn|cufft|cuFile|cupti|curand|cusparse|nccl|nvrtc|nvshmem"


def build(packages):
    """Give the runtime, for a folder that pip has filled. The shells are beside it."""
    folder = packages / "simulated"
    runtime = folder / "libcuda.so.1"
    if not runtime.exists() or runtime.stat().st_mtime < RUNTIME.stat().st_mtime:
        folder.mkdir(exist_ok=True)
        _build_shells(sorted((packages / "torch" / "lib").glob("libtorch*.so")), folder)
        headers = packages / "nvidia" / "cu13" / "include"
        _compile(runtime, "-O1", f"-Wl,-soname,{runtime.name}", "-I", headers, RUNTIME)
    return runtime


def _build_shells(users, folder):
    """One library has every name and every version. Each of its functions ends the process."""
    needed = _find(rf"(?i)NEEDED\s+(lib(?:{_SHELLED})\S*)", "objdump", "--private-headers", *users)
    symbols = _find(rf"(?m) U ((?:{_SHELLED})\S*)$", "nm", "--dynamic", "--undefined-only", *users)
    names = {symbol.partition("@")[0] for symbol in symbols}
    versions = {symbol.partition("@")[2] for symbol in symbols} - {""}
    source, script, shell = folder / "shell.c", folder / "shell.map", folder / "shell.so"
    bodies = (f'void {name}(void) {{ errx(70, "{name} is not simulated"); }}\n' for name in names)
    source.write_text("#include <err.h>\n" + "".join(bodies))
    script.write_text("".join(f"{version} {{}};\n" for version in versions))
    _compile(shell, f"-Wl,--version-script={script}", source)
    for name in needed:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(shell.name)


def _find(pattern, *command):
    return set(re.findall(pattern, subprocess.check_output(command, text=True)))


def _compile(library, *arguments):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, *arguments], check=True)
