"""Runs loaders on mutated files, under time and memory limits, and prints each fault.

python -m tests.fuzz.run FIRST_SEED COUNT [LOADER ...]

A case passes if it raises a WorkbenchError or returns a usable result.
"""

import faulthandler
import logging
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import torch
import transformers

import workbench as wb
from tests.fuzz.loaders import LOADERS
from tests.fuzz.mutations import mutate_file
from tests.memory import measure_peak_growth

CPU_TIMEOUT_SECONDS = 5  # CPU time, so machine load has no effect
MAX_MEMORY_GROWTH_BYTES = 2**29
MAX_ADDRESS_SPACE_GROWTH_BYTES = 3 * 2**29


class CpuTimeout(BaseException):
    pass


def _raise_timeout(*_):
    raise CpuTimeout


def _limit_address_space():
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(
        resource.RLIMIT_AS, (used_bytes + MAX_ADDRESS_SPACE_GROWTH_BYTES, hard_limit)
    )


def _is_out_of_memory(error):
    """Detect a failed allocation, which without RLIMIT_AS would have used excessive memory."""
    is_allocation_failure = isinstance(error, MemoryError) or "allocate memory" in str(error)
    return is_allocation_failure or (
        error.__context__ is not None and _is_out_of_memory(error.__context__)
    )


def run_case(load_and_use):
    """Return 'loaded', 'rejected', or the description of a fault."""
    signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
    try:
        return (
            "loaded"
            if measure_peak_growth(load_and_use) < MAX_MEMORY_GROWTH_BYTES
            else "took too much memory"
        )
    except (Exception, CpuTimeout) as error:
        if isinstance(error, wb.WorkbenchError) and not _is_out_of_memory(error):
            return "rejected"
        frames = traceback.extract_tb(error.__traceback__)
        last_frame = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        return f"{error!r:.160} from {Path(last_frame.filename).name}:{last_frame.lineno}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def fuzz_loader(name, seeds, directory):
    directory.mkdir()
    torch.manual_seed(0)
    load_and_use, counts = LOADERS[name](directory), Counter()
    original_directory = shutil.copytree(directory, directory.with_suffix(".original"))
    load_and_use()
    _limit_address_space()
    paths = sorted(
        path for path in original_directory.rglob("*") if path.is_file() and path.stat().st_size
    )
    for seed in seeds:
        shutil.rmtree(directory)
        shutil.copytree(original_directory, directory)
        rng = Random(f"{name} {seed}")
        path = rng.choices(paths, [min(file.stat().st_size, 300) for file in paths])[0]
        content, description = mutate_file(path, rng)
        (directory / path.relative_to(original_directory)).write_bytes(content)
        case = f"{name} {seed}: {path.name}: {description!a}"
        print(case, file=sys.stderr)  # after a crash, the last line identifies the case
        if (result := run_case(load_and_use)) not in ("loaded", "rejected"):
            print(f"FAULT {case}: {result!a}", flush=True)
            result = "faults"
        counts[result] += 1
    print(f"{name}: {dict(counts)}", flush=True)
    return counts["faults"]


def main(first_seed, case_count, *names):
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _raise_timeout)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    seeds = range(int(first_seed), int(first_seed) + int(case_count))
    with tempfile.TemporaryDirectory() as root:
        return sum(fuzz_loader(name, seeds, Path(root, name)) for name in names or LOADERS) > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
