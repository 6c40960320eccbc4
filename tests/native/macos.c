// What macOS's libSystem has for JITs and Linux lacks, and a thread that asks as an unwinder does.
typedef unsigned long word;
typedef struct { const unsigned *dso_base; word sections[4]; } Info;

int printf(const char *, ...);
int pthread_create(word *, void *, void *(*)(void *), void *);

static int (*callback)(word, Info *);
static word ours, foreign;
static _Atomic word rounds, wrong;

int __unw_add_find_dynamic_unwind_sections(int (*added)(word, Info *)) {
  if (callback) return -1;
  callback = added;
  return 0;
}

// qemu needs no more than this.
void sys_icache_invalidate(void *start, word size) { __asm__ volatile("dsb ish; isb"); }

int claims(word address) {
  Info info;
  return callback(address, &info) && info.dso_base[0] == 0xfeedfacf;
}

static void *ask(void *unused) {
  for (;; rounds++) wrong += !claims(ours) || claims(foreign);
}

void keep_asking(word claimed, word unclaimed) {
  word thread;
  ours = claimed, foreign = unclaimed;
  pthread_create(&thread, 0, ask, 0);
  while (!rounds) {}
}

// This runs after Python has shut down.
__attribute__((destructor)) static void report(void) {
  for (word last = rounds + 1000; ours && rounds < last;) {}
  printf("%lu wrong\n", wrong);
}
