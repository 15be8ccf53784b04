"""Read the loops of a compiled kernel, with the disassembler that Triton ships."""

import re
import subprocess
from pathlib import Path

import pytest

INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([\w.]+)(.*?);")
INSTRUCTION_BYTES = 16


def innermost_loops(binary, kernel, folder):
    """Each one's opcodes. A barrier's wait spins at the kernel's end, so it is within no other loop."""
    return loops_around("", binary, kernel, folder)


def loops_around(work, binary, kernel, folder):
    """The opcodes of the innermost loops among those that have an opcode which starts with `work`."""
    tools = Path(pytest.importorskip("triton").knobs.nvidia.cuobjdump.path).parent
    (file := folder / "kernels.cubin").write_bytes(binary)
    listing = subprocess.check_output([tools / "cuobjdump", "-sass", "-fun", kernel, file], env={"PATH": tools})
    code = INSTRUCTION.findall(listing.decode())
    jumps = [
        (int(re.search("0x[0-9a-f]+", operands)[0], 16) // INSTRUCTION_BYTES, index)
        for index, (opcode, operands) in enumerate(code)
        if opcode in ("BRA", "BRA.U")
    ]
    loops = [(first, last) for first, last in jumps if any(opcode.startswith(work) for opcode, _ in code[first:last])]
    loops = [(first, last) for first, last in loops if not (work and "EXIT" in dict(code[first:last]))]
    return [
        [opcode for opcode, _ in code[first:last]]
        for first, last in loops
        if not any(first <= start and end < last for start, end in loops)
    ]
