// The native ends of a chain of JIT functions. Each of those calls the next address of a list.
#include <stdint.h>
#include <unwind.h>

extern "C" {

uintptr_t seen[256];
int seen_count;

static _Unwind_Reason_Code visit(_Unwind_Context *context, void *) {
  seen[seen_count++] = _Unwind_GetIP(context);
  return seen_count < 256 ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void take_backtrace() { _Unwind_Backtrace(visit, nullptr); }

// The C library's, whose headers are not here. Its jmp_buf has 39 words.
int _setjmp(uint64_t *) __attribute__((returns_twice));
void _longjmp(uint64_t *, int);
static uint64_t escape[64];

void escape_from(void **chain) {
  if (!_setjmp(escape))
    ((void (*)(void **))chain[0])(chain + 1);
  asm volatile("");  // that was no tail call
}

void take_backtrace_and_escape() {
  take_backtrace();
  _longjmp(escape, 1);
}

void throw_exception() { throw 42; }

// Notes the LSDA of each frame that the search for a handler passes.
_Unwind_Reason_Code note_lsda(int, _Unwind_Action actions, uint64_t, _Unwind_Exception *,
                              _Unwind_Context *context) {
  if (actions & _UA_SEARCH_PHASE)
    seen[seen_count++] = (uintptr_t)_Unwind_GetLanguageSpecificData(context);
  return _URC_CONTINUE_UNWIND;
}

// Returns whether the chain threw. It must use no callee-saved register, or its own epilog would
// repair that one; a test checks that damage to each gets through.
int enter(void **chain) {
  try {
    ((void (*)(void **))chain[0])(chain + 1);
  } catch (...) {
    return 1;
  }
  return 0;
}

// Returns how often the chain threw, until another thread said to stop.
int keep_throwing(void **chain, volatile int *stop) {
  int count = 0;
  while (!*stop)
    count += enter(chain);
  return count;
}

// `enter`, with x19-x28 and d8-d15 loaded from `registers` before it, and stored there after it.
int enter_with(void **chain, uint64_t *registers);
}

asm(R"(
  .macro each operation, base
  \operation x19, x20, [\base]
  \operation x21, x22, [\base, 16]
  \operation x23, x24, [\base, 32]
  \operation x25, x26, [\base, 48]
  \operation x27, x28, [\base, 64]
  \operation d8, d9, [\base, 80]
  \operation d10, d11, [\base, 96]
  \operation d12, d13, [\base, 112]
  \operation d14, d15, [\base, 128]
  .endm

  .text
  .globl enter_with
  .type enter_with, %function
enter_with:
  .cfi_startproc
  sub sp, sp, 160
  stp x1, x30, [sp, 144]
  .cfi_def_cfa_offset 160
  .cfi_offset x30, -8
  each stp, sp
  each ldp, x1
  bl enter
  ldp x1, x30, [sp, 144]
  each stp, x1
  each ldp, sp
  add sp, sp, 160
  ret
  .cfi_endproc
  .size enter_with, . - enter_with

// The callee of a generated function. x0 points at the address of a script, whose next word says
// how many bytes of arguments to free. At a negative one, it goes on along the chain instead.
  .globl play
  .type play, %function
play:
  ldr x9, [x0]
  ldr x10, [x9], 8
  str x9, [x0]
  tbnz x10, 63, 1f
  add sp, sp, x10
  ret
1:
  ldr x16, [x0, 8]
  add x0, x0, 16
  br x16
  .size play, . - play
)");
