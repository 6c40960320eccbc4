"""Emits a recursive Thumb-2 function, runs it, and walks its stack: python -m examples.thumb"""

import sys

import jitunwind as ju
from jitunwind.asm import Assembler

try:
    from unicorn import UC_ARCH_ARM, UC_HOOK_CODE, UC_MODE_THUMB, Uc, arm_const
except ImportError:
    print("this example needs Unicorn: pip install unicorn", file=sys.stderr)
    sys.exit(2)

CODE, STACK, EXIT, PAGE = 0x10000, 0x20000, 0x30000, 0x1000
REGISTERS = {
    name: getattr(arm_const, f"UC_ARM_REG_{name.upper()}")
    for name in ("r0", "r4", "sp", "lr", "pc", "cpsr")
}


def emit_factorial(asm: Assembler) -> ju.UnwindInfo:
    info = ju.UnwindInfo("arm", asm)
    asm.emit("factorial: push {r4, lr}")
    info.infer_codes()
    asm.emit("mov r4, r0; cmp r0, #1; deepest: it eq")

    info.add_epilog(condition="eq")  # an epilog inside an IT block
    asm.emit("popeq {r4, pc}")
    info.infer_codes()

    asm.emit("subs r0, #1; bl factorial; muls r0, r4, r0")
    info.add_epilog()
    asm.emit("pop {r4, pc}")
    info.add_code(ju.arm.save_regs(["r4", "lr"]))  # a code can also be given, and is checked
    info.close()
    return info


def main() -> None:
    asm = Assembler("arm")
    info = emit_factorial(asm)
    code = asm.finish()
    blocks = info.allocate()
    print(ju.dump(code, blocks))
    print("verdict:", ju.verify(code, blocks).verdict)

    table = ju.FunctionTable("arm", base=CODE, size=PAGE)
    table.add(CODE, blocks, owner="factorial")

    cpu = Uc(UC_ARCH_ARM, UC_MODE_THUMB)
    for address in (CODE, STACK, EXIT):
        cpu.mem_map(address, PAGE)
    cpu.mem_write(CODE, code)
    for name, value in {"r0": 4, "r4": 99, "sp": STACK + PAGE, "lr": EXIT | 1}.items():
        cpu.reg_write(REGISTERS[name], value)

    def print_stack(*_: object) -> None:
        registers = {name: cpu.reg_read(number) for name, number in REGISTERS.items()}
        if registers["r0"] == 1:
            for frame in ju.walk(table, registers, cpu.mem_read):
                print(frame, "r4 =", frame.registers["r4"])

    deepest = CODE + asm.offset(asm.label("deepest"))
    cpu.hook_add(UC_HOOK_CODE, print_stack, begin=deepest, end=deepest)
    cpu.emu_start(CODE | 1, EXIT)
    print("4! =", cpu.reg_read(REGISTERS["r0"]))


if __name__ == "__main__":
    main()
