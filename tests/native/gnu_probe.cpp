// probe.cpp, and a backtrace by GNU libunwind, whose headers are not here.
#include "probe.cpp"

extern "C" {

int _ULaarch64_init_local(void *cursor, void *context);
int _ULaarch64_step(void *cursor);
int _ULaarch64_get_reg(void *cursor, int number, uintptr_t *value);
int getcontext(void *context);

alignas(16) static uint64_t context[1024], cursor[4096];
const int UNW_REG_IP = 30;

void take_gnu_backtrace() {
  getcontext(context);
  _ULaarch64_init_local(cursor, context);
  while (seen_count < 256 && _ULaarch64_step(cursor) > 0)
    _ULaarch64_get_reg(cursor, UNW_REG_IP, &seen[seen_count++]);
}
}
