// long fib(long n), for ARM64.
//
//     jitunwind encode examples/fib.s --arch arm64
//
// A .seh_ directive follows each instruction of the prolog and of the two epilogs.
    .text
    .globl fib
    .p2align 2
    .seh_proc fib
fib:
    stp x19, x20, [sp, #-32]!
    .seh_save_r19r20_x 32
    stp x29, x30, [sp, #16]
    .seh_save_fplr 16
    add x29, sp, #16
    .seh_add_fp 16
    .seh_endprologue

    cmp x0, #2
    b.ge 1f

    .seh_startepilogue          // fib(0) = 0 and fib(1) = 1
    ldp x29, x30, [sp, #16]
    .seh_save_fplr 16
    ldp x19, x20, [sp], #32
    .seh_save_r19r20_x 32
    .seh_endepilogue
    ret

1:  mov x19, x0
    sub x0, x19, #1
    bl fib
    mov x20, x0
    sub x0, x19, #2
    bl fib
    add x0, x0, x20

    .seh_startepilogue
    ldp x29, x30, [sp, #16]
    .seh_save_fplr 16
    ldp x19, x20, [sp], #32
    .seh_save_r19r20_x 32
    .seh_endepilogue
    ret
    .seh_endproc
