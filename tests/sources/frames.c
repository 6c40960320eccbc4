/* Frames and references of many kinds, for comparing `encode` with llvm-mc on clang's output. */
extern int ext(int, ...);
extern void use(void *);
extern double fext(double);

int counter;
static int table[40];
static const char *names[] = {"a;b//c@d", "two\n"};
_Thread_local int per_thread;

int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
__attribute__((noinline)) static int local(int a) { return ext(a) * 3; }
int tail_calls(int a) { return a > 3 ? local(a + 1) : ext(ext(a)); }
int probed(int i) { char buffer[70000]; use(buffer); return buffer[i]; }
int realigned(void) { _Alignas(64) char buffer[64]; use(buffer); return buffer[0]; }
int thread_local_read(void) { return ext(per_thread) + 1; }
double floats(double a, double b) { return fext(a) * 1.2345 + fext(b) * a + 1.0 + (float)b * 2.5f; }
long long wide(long long a, long long b) { return (a * b >> 7) + (a < b ? 0x123456789abc : -b); }

int dynamic(int n) {
    char *p = __builtin_alloca(n);
    use(p);
    return p[1] + counter++ + table[n]++;
}

int jump_table(int key, int a) {
    switch (key) {
    case 0: return ext(a) + 1;
    case 1: return ext(a, 2) * 7;
    case 2: return a ^ 0x12345;
    case 3: return ext(3) - a;
    case 4: return local(a) / a;
    case 5: return names[a][0];
    case 6: return ext(9) & a;
    case 7: return ext(1) + (unsigned char)a;
    case 8: return ext(4) | a;
    case 9: return ext(5) << a;
    case 10: __builtin_trap();
    case 11: return ext(6) >> a;
    default: return -1;
    }
}

int variadic(int n, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, n);
    int sum = 0;
    while (n--) sum += __builtin_va_arg(arguments, int);
    use(arguments);
    return sum;
}

void vectorised(float *a, int *b, int n) {
    for (int i = 0; i < n; i++) a[i] = a[i] * 2 + b[i];
    use(a);
    use(fib);
}

#ifdef __aarch64__
int guarded(int a) { __try { return ext(a); } __except (1) { return 2; } }
int cleaned_up(int a) { __try { ext(a); } __finally { ext(2); } return 1; }
#endif
