"""The instructions that move values among registers and memory."""

import numpy as np

from tests.ptx.emulator.faults import require
from tests.ptx.emulator.registers import TYPES
from tests.ptx.emulator.syntax import elements

_SHARED_WINDOW = 2**60  # where shared memory lies among generic addresses


def _move(bind, operands, type_name):
    """`mov`, which also packs a vector into a register and unpacks it. The lowest part is first."""
    results, sources = map(elements, operands)
    part = f"b{8 * TYPES[type_name].itemsize // max(len(results), len(sources))}"

    def pack(*parts):
        return np.stack(parts, 1).view(TYPES[type_name])[:, 0]

    if len(sources) > 1:
        return bind.function(pack, results + sources, [part] * len(sources))
    if len(results) == 1:
        return bind.function(np.asarray, operands, [type_name])
    read = bind.reader(sources[0], type_name)
    unpack = _unpacker(bind, results, part)
    return lambda threads, mask: unpack(threads, mask, read(threads)[:, None])


def _unpacker(bind, names, type_name):
    """`unpack(threads, mask, rows)`, which splits each thread's row among these registers."""
    writes = list(map(bind.writer, names))

    def unpack(threads, mask, rows):
        columns = rows.view(TYPES[type_name]).T.copy()
        for write, column in zip(writes, columns, strict=True):
            write(threads, mask, column)

    return unpack


def _convert_address(bind, operands, from_generic, space):
    offset = _SHARED_WINDOW if space == "shared" else 0
    offset = np.int64(-offset if from_generic else offset)
    return bind.function(lambda address: address + offset, operands, ["s64"])


def _load_parameter(bind, operands):
    write = bind.writer(operands[0])
    index = bind.parameters.index(operands[1].strip("[]"))

    def load(threads, mask):
        pointer = threads.block.device.parameters[index]
        write(threads, mask, np.full(threads.size, pointer, np.uint64))

    return load


def _locate(block, space, addresses, size):
    """The memory that an access is for, and its addresses there."""
    require(addresses % size == 0, "misaligned access")
    if space is None and addresses[0] >= _SHARED_WINDOW:
        return block.shared, addresses - _SHARED_WINDOW
    return block.shared if space == "shared" else block.device, addresses


def _load(bind, operands, space, type_name):
    names = elements(operands[0])
    address = bind.address(operands[1])
    unpack = _unpacker(bind, names, type_name)
    size = len(names) * TYPES[type_name].itemsize

    def load(threads, mask):
        memory, addresses = _locate(threads.block, space, address(threads)[mask], size)
        rows = np.zeros((threads.size, size), np.uint8)
        rows[mask] = memory.load(threads.ids[mask], addresses, size)
        unpack(threads, mask, rows)

    return load


def _store(bind, operands, space, type_name):
    address = bind.address(operands[0])
    reads = [bind.reader(name, type_name) for name in elements(operands[1])]
    size = len(reads) * TYPES[type_name].itemsize

    def store(threads, mask):
        memory, addresses = _locate(threads.block, space, address(threads)[mask], size)
        rows = np.stack([read(threads) for read in reads], 1).view(np.uint8)
        memory.store(threads.ids[mask], addresses, rows[mask])

    return store


_TYPE = r"([bus](?:8|16|32|64)|f32)"
_ACCESS = rf"(?:\.(global|shared)(?:::cta|\.nc)?)?(?:\.v[248])?\.{_TYPE}"

DECODERS = {
    r"mov\.([bus](?:16|32|64)|f32|f64|pred)": _move,
    r"cvta(\.to)?\.(global|shared)\.u64": _convert_address,
    r"ld\.param(?:::entry)?\.[bu]64": _load_parameter,
    f"ld{_ACCESS}": _load,
    f"st{_ACCESS}": _store,
}
