"""Find the multiply loops in compiled ARM code and estimate their throughput with llvm-mca."""

import json
import re
import subprocess
from dataclasses import dataclass

LLVM_VERSION = 19  # older releases have no models of the Neoverse cores
EXTENSIONS = "--mattr=+dotprod,+i8mm"
MULTIPLY_PATTERN = re.compile(r"(smull2?|smlsl2?|sdot|sudot|usmmla|fmla)\s")
BRANCH_PATTERN = re.compile(r"(?:b|b\.\w+|cbn?z|tbn?z)\s.*?0x([0-9a-f]+) <")


def run_llvm_tool(tool, *arguments, text=None):
    command = [f"llvm-{tool}-{LLVM_VERSION}", EXTENSIONS, *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def estimate_cycles(instructions, core):
    """Return the steady-state cycle count of one loop iteration on `core`."""
    options = "-mtriple=aarch64", f"-mcpu={core}", "--iterations=200", "--json"
    report = json.loads(
        run_llvm_tool("mca", *options, text="\n".join(["loop_start:", *instructions]))
    )
    return report["CodeRegions"][0]["SummaryView"]["TotalCycles"] / 200


@dataclass(frozen=True)
class Loop:
    function: str
    instructions: list[str]

    @property
    def multiplies(self):
        return list(filter(MULTIPLY_PATTERN.match, self.instructions))

    @property
    def spills(self):
        """The stores and stack accesses, which a multiply loop needs only for spills."""
        return [line for line in self.instructions if re.search(r"^st|\[sp\b|\[x29, #-", line)]

    def compute_peak_fraction(self, core):
        """Return throughput relative to the same multiplies alone, without data dependencies."""
        independent_multiplies = [
            re.sub(r"v\d+", f"v{2 + index % 30}", re.sub(r"v\d+", "v0", line), count=1)
            for index, line in enumerate(self.multiplies * 15)
        ]
        return (
            estimate_cycles(independent_multiplies, core)
            / 15
            / estimate_cycles(self.instructions, core)
        )


def find_multiply_loops(object_file):
    """Yield the innermost loops of `object_file` that contain vector multiplies."""
    listing = run_llvm_tool(
        "objdump", "--disassemble", "--demangle", "--no-show-raw-insn", object_file
    )
    for function, body in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        block = {}
        for address, line in re.findall(r"^ *(\w+):\s+(.*?)\s*(?://.*)?$", body, re.MULTILINE):
            block[int(address, 16)] = re.sub(r"0x\w+ <.*", "loop_start", line)
            if branch := BRANCH_PATTERN.match(line):
                if (loop_start := int(branch[1], 16)) in block:
                    loop = Loop(
                        function, [text for offset, text in block.items() if offset >= loop_start]
                    )
                    if loop.multiplies:
                        yield loop
                block = {}
