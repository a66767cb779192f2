"""Parses the text of one PTX kernel."""

import dataclasses
import re

from tests.ptx.emulator.faults import NotModelled, require

_COMMENT = re.compile(r"//.*|^\s*\.(loc|file)\s.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry \S+\((?P<parameters>.*?)\)[^{]*(?P<body>.*)", re.DOTALL)
_SHARED = re.compile(r"\.shared \.align \d+ \.b8 (\w+)(?:\[\])?;")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")  # a brace, a label, or up to a semicolon
_REGISTERS = re.compile(r"\.reg ?\.(?P<type>\w+) (?P<names>.*);")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+) )?(?P<opcode>[^\s;]+) ?(?P<operands>.*?) ?;")
_OPERAND = re.compile(r"\s*(\{.*?\}|[^,]+)")


@dataclasses.dataclass
class Instruction:
    text: str
    guard: str | None  # the predicate that a thread needs in order to run it
    opcode: str
    operands: list[str]
    target: int | None = None  # of a branch: the index of an instruction


@dataclasses.dataclass
class ParsedKernel:
    parameters: list[str]
    shared_symbols: list[str]
    registers: dict[str, str]  # the name of each one's type
    instructions: list[Instruction]


def parse(ptx):
    ptx = _COMMENT.sub("", ptx)
    entry = _ENTRY.search(ptx)
    parameters = [declaration.split()[-1] for declaration in entry["parameters"].split(",")]
    source = ParsedKernel(parameters, _SHARED.findall(ptx), {}, [])
    require(len(source.shared_symbols) <= 1, "several arrays in shared memory", NotModelled)

    labels, branches = {}, []
    for text, scopes in _statements(entry["body"]):
        if text.endswith(":"):
            labels[scopes[-1], text[:-1]] = len(source.instructions)
        elif declaration := _REGISTERS.fullmatch(text):
            _declare(source.registers, declaration["type"], declaration["names"])
        elif not text.startswith((".pragma", ".shared")):
            instruction = _instruction(text)
            source.instructions.append(instruction)
            if instruction.opcode in ("bra", "bra.uni"):
                branches.append((instruction, scopes))

    for branch, scopes in branches:
        innermost_first = [(scope, branch.operands[0]) for scope in reversed(scopes)]
        branch.target = next(labels[label] for label in innermost_first if label in labels)
    return source


def elements(operand):
    """The names in a vector such as `{%r1, %r2}`, or the one name of a scalar."""
    return [name.strip() for name in operand.strip("{}").split(",")]


def _statements(body):
    """Each statement, with a number for each pair of braces around it, outermost first."""
    scopes = []
    for number, match in enumerate(_STATEMENT.finditer(body)):
        text = " ".join(match[1].split())
        if text == "{":
            scopes.append(number)
        elif text == "}":
            scopes.pop()
            if not scopes:
                return
        else:
            yield text, tuple(scopes)


def _declare(registers, type_name, names):
    """`%r<3>` declares `%r0`, `%r1` and `%r2`."""
    for prefix, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
        for name in [f"{prefix}{i}" for i in range(int(count))] if count else [prefix]:
            known = registers.setdefault(name, type_name)
            require(known == type_name, f"{name} has two types", NotModelled)


def _instruction(text):
    parts = _INSTRUCTION.fullmatch(text)
    operands = [operand.strip() for operand in _OPERAND.findall(parts["operands"])]
    return Instruction(text, parts["guard"], parts["opcode"], operands)
