// Two functions for ARM64 Linux, each with a usual mistake that assemblers accept.
//
//     clang --target=aarch64-linux-gnu -c examples/slips.s && jitunwind verify slips.o
    .text

    .globl swapped
swapped:
    .cfi_startproc
    stp x19, x30, [sp, #-16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x30, -16        // the two slots are the other way round
    .cfi_offset x19, -8
    blr x0
    brk #1
    .cfi_endproc

    .globl forgotten
forgotten:                      // it has no unwind info at all
    str x30, [sp, #-16]!
    blr x0
    ldr x30, [sp], #16
    ret
