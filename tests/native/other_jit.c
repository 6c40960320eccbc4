// What a JIT such as LLVM's defines for gdb.
struct {
  unsigned version, action;
  void *relevant, *first;
} __jit_debug_descriptor = {1};

void __jit_debug_register_code(void) { __asm__ volatile("" ::: "memory"); }
