"""What a kernel must compile to for a card, which need not be present."""

from graphpdl.runtime.inspect import sass
from graphpdl.runtime.inspect.disassembly import disassemble
from graphpdl.runtime.jit.compiler import architecture_of, compile_kernel


def assert_no_spill_or_early_access(program, gpu):
    binary = compile_kernel(program.source, program.entry, architecture_of(gpu))
    assert not any(each.mnemonic == "STL" for each in disassemble(binary).instructions)
    assert not (gpu.has_pdl and sass.inspect(binary).early_accesses)
