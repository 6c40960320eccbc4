@ int sum_to(int n) = n + sum_to(n - 1), for Thumb-2.
@
@     jitunwind encode examples/sum_to.s --arch arm
@
@ Each code also gives the width of its instruction: _w marks the 32-bit ones.
    .text
    .syntax unified
    .thumb
    .globl sum_to
    .p2align 1
    .seh_proc sum_to
sum_to:
    push.w {r4, r5, r11, lr}
    .seh_save_regs_w {r4, r5, r11, lr}
    add.w r11, sp, #8
    .seh_nop_w
    .seh_endprologue

    movs r4, r0
    beq 1f
    subs r0, #1
    bl sum_to
    add r0, r4

1:  .seh_startepilogue
    pop.w {r4, r5, r11, pc}
    .seh_save_regs_w {r4, r5, r11, lr}
    .seh_endepilogue
    .seh_endproc
