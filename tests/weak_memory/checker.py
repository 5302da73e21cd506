"""Runs a C file of this folder under GenMC, which tries all that a weak memory model allows.

It needs `genmc` 0.10 on the path, in the folder in which it was built, and LLVM 14's programs.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PROGRAMS = "genmc", "clang-14", "opt-14"
PATIENCE = 400
# Readers race with writers by design, and validate afterwards. The others are shortcuts, which
# either assume more than the core promises or do not cope with its code.
LEFT_OFF = "race-detection estimation sr ipr mm-detector loop-jump-threading load-annotation"


def check(file, entry, model, core):
    """Returns what GenMC says of a program that starts at `entry`. `core` is a csrc folder."""
    headers = HERE / "shim", Path(shutil.which("genmc")).resolve().with_name("include"), core
    code = output_of(
        *(
            "clang-14",
            "-S",
            "-emit-llvm",
            "-o-",
            "-w",
            "-gline-tables-only",
            "-Xclang",
            "-disable-O0-optnone",
        ),
        *("-D__CONFIG_GENMC_INODE_DATA_SIZE=32", f"-D{entry}=main", HERE / f"{file}.c"),
        *(f"-I{folder}" for folder in headers),
    )
    # Private variables go into registers, or each access to them would be one more event.
    code = output_of(
        *("opt-14", "-S", "-internalize-public-api-list=main", "-inline-threshold=100000"),
        "-passes=internalize,globaldce,cgscc(inline),function(scalarizer,sroa,adce),globaldce",
        *("-scalarize-load-store", "-enable-noalias-to-md-conversion=false"),
        input=member_by_member(code).replace(" noinline ", " "),
    )
    options = [f"-disable-{each}" for each in LEFT_OFF.split()]
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as program:
        print(code, file=program, flush=True)
        return output_of("genmc", f"-{model}", *options, "-input-from-bitcode-file", program.name)


def output_of(*command, input=None):
    result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode in (0, 42), result.stderr  # 42: GenMC has found an error
    return result.stdout + result.stderr * bool(result.returncode)


def member_by_member(code):
    """Spells out each copy and zeroing of a struct. GenMC needs one size for each address."""
    members = dict(re.findall(r"^(%[\w.]+) = type <?\{ (.*) \}>?$", code, re.M))

    def leaves(kind, path):
        if array := re.fullmatch(r"\[(\d+) x (.*)\]", kind):
            parts = [array[2]] * int(array[1])
        elif kind in members:
            parts = re.split(r", (?![^(]*\))", members[kind])
        else:
            return [(kind, path)]
        return [x for i, part in enumerate(parts) for x in leaves(part, f"{path}, i32 {i}")]

    lines, cast_from = [], {}
    for number, line in enumerate(code.splitlines()):
        if cast := re.match(r"  (%\S+) = bitcast (.*)\* \S+ to i8\*", line):
            cast_from[cast[1]] = cast[2]
        call = re.match(
            r"  call void @llvm.mem(cpy|set)\S*\(i8\* align \d+ (.*), i64 \d+, i1", line
        )
        if not call:
            lines.append(line)
            continue
        to, source = re.fullmatch(r"(.*), i8(?:\* align \d+)? (.*)", call[2]).groups()
        kind = cast_from[to] if to in cast_from else re.match(r"bitcast \((.*?)\* ", to)[1]
        ends = {"to": to} | ({"from": source} if call[1] == "cpy" else {})
        lines += [f"%{end}{number} = bitcast i8* {at} to {kind}*" for end, at in ends.items()]
        for i, (leaf, path) in enumerate(leaves(kind, "i32 0")):
            name, value = f"{number}.{i}", "zeroinitializer"
            for end in ends:
                lines.append(f"%{end}{name} = getelementptr {kind}, {kind}* %{end}{number}, {path}")
            if "from" in ends:
                lines.append(f"{(value := f'%value{name}')} = load {leaf}, {leaf}* %from{name}")
            lines.append(f"store {leaf} {value}, {leaf}* %to{name}")
    return "\n".join(lines)
