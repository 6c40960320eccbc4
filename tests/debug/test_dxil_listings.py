"""Real shaders, judged by dxc's own listings and by llvm-bcanalyzer."""

import re
from pathlib import Path

import pytest

from jitunwind.debug import dxil
from jitunwind.debug._dxil.bitstream import read_blocks
from jitunwind.debug._dxil.container import find_bitcode
from tests.support import llvm

SAMPLES = Path(__file__).parents[1] / "samples"
SHADERS = ["shader", "classes", "library"]

# From the DWARF standard, and LLVM 3.7's own tags and flags.
WORDS = {"null": None, "true": True, "false": False, "DW_LANG_C_plus_plus": 4}
WORDS |= {"DW_ATE_boolean": 2, "DW_ATE_float": 4, "DW_ATE_signed": 5, "DW_ATE_unsigned": 7}
WORDS |= {"DIFlagPublic": 3, "DIFlagArtificial": 64, "DIFlagPrototyped": 256}
WORDS |= {"DIFlagObjectPointer": 1024, "DIFlagStaticMember": 4096, "DW_OP_bit_piece": 0x9D}
TAGS = {"array_type": 1, "class_type": 2, "enumeration_type": 4, "imported_declaration": 8}
TAGS |= {"member": 0xD, "reference_type": 0x10, "structure_type": 0x13, "typedef": 0x16}
TAGS |= {"inheritance": 0x1C, "const_type": 0x26, "restrict_type": 0x37, "imported_module": 0x3A}
TAGS |= {"auto_variable": 0x100, "arg_variable": 0x101}
WORDS |= {f"DW_TAG_{name}": tag for name, tag in TAGS.items()}
UNLISTED_TAGS = {"DIBasicType": 0x24, "DITemplateValueParameter": 0x30}


def unquoted(text):
    return re.sub(r"\\([0-9A-F]{2})", lambda match: chr(int(match[1], 16)), text.strip('"'))


def items(text):
    return [item.strip() for item in re.findall(r'(?:"[^"]*"|\([^)]*\)|[^,])+', text)]


class Listing:
    """Pairs the listing's numbers with our nodes, while comparing all that they lead to."""

    def __init__(self, text):
        self.text = text
        pattern = r"^(!\d+) = (distinct )?!(\w*)[({](.*)[)}]$"
        self.entries = {number: rest for number, *rest in re.findall(pattern, text, re.M)}
        self.paired = {}

    def fields(self, number):
        return dict(item.split(": ", 1) for item in items(self.entries[number][2]))

    def bodies(self):
        """The line of each instruction. A switch takes several."""
        for name, body in re.findall(r"^define .*?@(\S+?)\(.*?\n(.*?)^}", self.text, re.M | re.S):
            yield unquoted(name), re.findall(r"^  \S.*", re.sub(r"\[\n[^\]]*\]", "", body), re.M)

    def functions(self):
        """The `!dbg` of each instruction."""
        for name, lines in self.bodies():
            yield name, [(re.findall(r"!dbg (!\d+)", x) or [None])[0] for x in lines]

    def compare(self, text, ours):
        if text in self.entries:
            self.compare_node(text, ours)
        elif "@" in text and not text.startswith('"'):
            assert ours.name == unquoted(text.partition("@")[2])
        elif re.fullmatch(r"i\d+ -?\d+", text):
            assert ours.integer == int(text.split()[1])
        elif text.startswith('"'):
            assert (ours or "") == unquoted(text)  # a listing shows a null string as empty
        elif " | " in text:
            assert ours == sum(WORDS[flag] for flag in text.split(" | "))
        else:
            assert ours == (WORDS[text] if text in WORDS else int(text))

    def compare_node(self, number, node):
        if number in self.paired:
            assert self.paired[number] is node
            return
        self.paired[number] = node
        distinct, kind, body = self.entries[number]
        assert (node.kind, node.distinct) == (kind or "MDTuple", bool(distinct))
        if kind in ("", "DIExpression"):
            (ours,) = node.fields.values()
            assert len(ours) == len(items(body))
            for text, each in zip(items(body), ours, strict=True):
                self.compare(text, each)
            return
        listed = self.fields(number)
        assert listed.keys() <= node.fields.keys()
        for name, ours in node.fields.items():
            if name in listed:
                self.compare(listed[name], ours)
            else:
                assert ours == UNLISTED_TAGS[kind] if name == "tag" else not ours

    def compare_location(self, number, location):
        if number is None:
            assert location is None
            return
        listed = self.fields(number)
        assert location.line == int(listed["line"])
        assert location.column == int(listed.get("column", 0))
        self.compare_node(listed["scope"], location.scope)
        self.compare(self.fields(self.fields(listed["scope"])["file"])["filename"], location.file)
        self.compare_location(listed.get("inlinedAt"), location.inlined_at)

    def find(self, number, nodes):
        """Pairs a node that only instructions refer to with the one of ours that equals it."""
        for node in set(nodes) - set(self.paired.values()):
            before = dict(self.paired)
            try:
                return self.compare_node(number, node)
            except AssertionError:
                self.paired = before
        return pytest.fail(f"no node equals {number} = {self.entries[number]}")


@pytest.mark.parametrize("name", SHADERS)
def test_nodes_and_locations_equal_the_listing(name):
    info = dxil.read((SAMPLES / f"{name}.dxil").read_bytes())
    listing = Listing((SAMPLES / f"{name}.listing.txt").read_text(encoding="utf-8"))
    (unit,) = [node for node in info.nodes if node.kind == "DICompileUnit"]
    listing.compare_node("!0", unit)
    functions = dict(listing.functions())
    assert list(info.locations) == list(functions)
    for function, numbers in functions.items():
        for number, location in zip(numbers, info.locations[function], strict=True):
            listing.compare_location(number, location)
    for number, (distinct, kind, _) in listing.entries.items():
        # An instruction's own location is listed as a node, but stored with the instruction.
        is_stored = kind and (kind != "DILocation" or distinct)
        if is_stored and number not in listing.paired:
            listing.find(number, info.nodes)
    paired = [node for node in listing.paired.values() if node.kind != "MDTuple"]
    assert sorted(paired, key=lambda node: node.id) == list(info.nodes)


@pytest.mark.parametrize("name", SHADERS)
def test_debug_calls_are_those_of_the_listing(name):
    info = dxil.read((SAMPLES / f"{name}.dxil").read_bytes())
    listing = Listing((SAMPLES / f"{name}.listing.txt").read_text(encoding="utf-8"))
    for function, lines in listing.bodies():
        calls = {index for index, line in enumerate(lines) if "call void @llvm.dbg." in line}
        assert info.debug_calls[function] == calls
        kept = [it for index, it in enumerate(info.locations[function]) if index not in calls]
        assert list(info.stripped_locations[function]) == kept


@pytest.mark.parametrize("file", [*(f"{name}.dxil" for name in SHADERS), "pdb/sep.pdb"])
def test_the_shader_that_runs_is_the_debug_module_without_those_calls(file):
    def instructions(data):
        (module,) = read_blocks(find_bitcode(data))
        bodies = [block.records for block in module.blocks if block.id == 12]
        return [[it.code for it in body if it.code not in (1, 33, 35)] for body in bodies]

    data = (SAMPLES / file).read_bytes()
    shader = (SAMPLES / file).with_suffix(".dxil").read_bytes().replace(b"ILDB", b"none")
    functions = zip(instructions(data), dxil.read(data).debug_calls.values(), strict=True)
    kept = [[it for i, it in enumerate(codes) if i not in calls] for codes, calls in functions]
    assert kept == instructions(shader) != instructions(data)


@pytest.mark.parametrize("name", SHADERS)
def test_records_equal_those_of_llvm_bcanalyzer(name):
    def records(block):
        if block.id != 0:  # it does not show the block info
            yield from block.records
            for inner in block.blocks:
                yield from records(inner)

    bitcode = find_bitcode((SAMPLES / f"{name}.dxil").read_bytes())
    dump = llvm.run("llvm-bcanalyzer-22", "-dump", "-", source=bitcode).decode(errors="replace")
    lines = re.findall(r"^ *<(?!BLOCKINFO)\w+((?: \w+=-?\d+)*)/>", dump, re.M)
    theirs = [[int(n) % 2**64 for n in re.findall(r"op\d+=(-?\d+)", line)] for line in lines]
    (module,) = read_blocks(bitcode)
    assert [each.numbers for each in sorted(records(module), key=lambda r: r.bit)] == theirs
