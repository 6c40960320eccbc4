// A Windows program that obeys the commands on its standard input, and prints what it sees.
// test_windows.py writes them. Each is a 32-bit word, followed by its arguments.

typedef unsigned int u32;
typedef unsigned long long u64;

enum Command { END, WRITE_ARENA, WRITE_ENTRIES, ADD, GROW, DELETE, RUN };
enum { ARENA_SIZE = 1 << 20, MAX_TABLES = 16, MAX_ENTRIES = 4096, MAX_FRAMES = 8 };
enum { SAVED_REGISTERS = 18, OUR_EXCEPTION = 0x20004a55, UNWINDING = 2, CONTINUE_SEARCH = 1 };

typedef struct { u32 code, flags; } ExceptionRecord;
typedef struct {
  u64 pc, image_base;
  void *entry;
  u64 frame, target;
  void *context, *handler;
  u32 *handler_data;
  void *history;
} DispatcherContext;

void *GetStdHandle(int which);
int ReadFile(void *file, void *to, u32 size, u32 *done, void *overlapped);
int WriteFile(void *file, const void *from, u32 size, u32 *done, void *overlapped);
void *VirtualAlloc(void *address, u64 size, u32 type, u32 protection);
int FlushInstructionCache(void *process, void *address, u64 size);
void RaiseException(u32 code, u32 flags, u32 count, const u64 *arguments);
int TerminateProcess(void *process, u32 status);
u32 RtlAddGrowableFunctionTable(void **table, void *entries, u32 count, u32 most, u64 from, u64 to);
void RtlGrowFunctionTable(void *table, u32 count);
void RtlDeleteGrowableFunctionTable(void *table);
unsigned short RtlCaptureStackBackTrace(u32 skip, u32 count, void **frames, u32 *hash);
void RtlUnwindEx(void *frame, void *pc, void *record, void *result, void *context, void *history);

#define THIS_PROCESS ((void *)-1)
#define STDIN GetStdHandle(-10)
#define STDOUT GetStdHandle(-11)

extern char __ImageBase[];
static char *arena;
static void *tables[MAX_TABLES];
static u64 entries[MAX_TABLES][MAX_ENTRIES];

static void print(const char *text) {
  u32 size = 0, done;
  while (text[size]) size++;
  WriteFile(STDOUT, text, size, &done, 0);
}

static void print_hex(u64 value) {
  char text[18], *start = text + sizeof text;
  *--start = 0;
  do *--start = "0123456789abcdef"[value % 16];
  while (value /= 16);
  *--start = ' ';
  print(start);
}

static void quit(const char *reason, u32 status) {
  print(reason);
  TerminateProcess(THIS_PROCESS, status);
}

static void read_bytes(void *to, u32 size) {
  for (u32 done; size; size -= done, to = (char *)to + done)
    if (!ReadFile(STDIN, to, size, &done, 0) || !done) quit("the input ends early\n", 2);
}

static u32 read_word(void) {
  u32 word;
  read_bytes(&word, sizeof word);
  return word;
}

// The data of a frame is a tag, and the RVA at which it catches, or 0.
static int handler(ExceptionRecord *record, void *frame, void *context, DispatcherContext *state) {
  u32 tag = state->handler_data[0], landing = state->handler_data[1];
  int unwinding = record->flags & UNWINDING;
  if (record->code != OUR_EXCEPTION) quit("a foreign exception\n", 2);
  print(unwinding ? "unwind" : "search");
  print_hex(tag);
  print("\n");
  if (landing && !unwinding)
    RtlUnwindEx(frame, arena + landing, record, 0, state->context, state->history);
  return CONTINUE_SEARCH;
}

static void trace_and_throw(void) {
  void *frames[MAX_FRAMES];
  u32 count = RtlCaptureStackBackTrace(1, MAX_FRAMES, frames, 0);
  print("backtrace");
  for (u32 n = 0; n < count; n++) {
    u64 rva = (char *)frames[n] - arena;
    if (rva >= ARENA_SIZE) {
      print((u64)((char *)frames[n] - __ImageBase) < 0x10000 ? " program" : " elsewhere");
      break;
    }
    print_hex(rva);
  }
  print("\n");
  RaiseException(OUR_EXCEPTION, 0, 0, 0);
  quit("the exception returned\n", 2);
}

static void run(u32 rva) {
  u64 registers[SAVED_REGISTERS];
  FlushInstructionCache(THIS_PROCESS, arena, ARENA_SIZE);
  ((void (*)(void *, void *))(arena + rva))(trace_and_throw, registers);
  print("caught");
  for (int n = 0; n < SAVED_REGISTERS; n++) print_hex(registers[n]);
  print("\n");
}

static void obey(enum Command command) {
  u32 first = read_word();
  switch (command) {
  case WRITE_ARENA:
    read_bytes(arena + first, read_word());
    break;
  case WRITE_ENTRIES:
    read_bytes(entries[first], read_word());
    break;
  case ADD: {
    u32 count = read_word(), most = read_word();
    u64 from = (u64)arena + read_word(), to = (u64)arena + read_word();
    if (RtlAddGrowableFunctionTable(&tables[first], entries[first], count, most, from, to))
      quit("the table was refused\n", 2);
    break;
  }
  case GROW:
    RtlGrowFunctionTable(tables[first], read_word());
    break;
  case DELETE:
    RtlDeleteGrowableFunctionTable(tables[first]);
    for (int n = 0; n < MAX_ENTRIES; n++) entries[first][n] = 0;
    break;
  case RUN:
    run(first);
    break;
  default:
    quit("an unknown command\n", 2);
  }
}

void start(void) {
  enum { COMMIT_AND_RESERVE = 0x3000, EXECUTE_READWRITE = 0x40 };
  arena = VirtualAlloc(0, ARENA_SIZE, COMMIT_AND_RESERVE, EXECUTE_READWRITE);
  // A handler's RVA counts from the arena, so the code there jumps to ours through this slot.
  *(void **)arena = handler;
  for (u32 command; (command = read_word()) != END;) obey(command);
  quit("", 0);
}
