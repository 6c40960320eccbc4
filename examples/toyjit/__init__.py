"""A small Scheme, compiled to ARM64 and run under Unicorn. See docs/walking.md.

`python -m examples.toyjit --help` lists the options. Each sample in `programs/` has its output
beside it. `huge.scm` compiles to over 1 MiB, and throws from one fragment to another.

The files, in reading order. Those with a star make most of the calls to jitunwind.

    reader, forms, syntax, expansions,        from text to a tree with resolved names
        unsupported, tree
    values                                    tagged words and the calling convention
    codegen, inlining, operations, builder    from the tree to hot and cold instructions
    frame*, link*, tables*                    prologs, handlers, blocks, GC info and source maps
    machine, runtime*, heap*, primitives      the emulator, exceptions, the collector, built-ins
    checker*, cli                             the options

The language is a subset of R7RS. It has no fractions or closures, and a function is not a value.
`syntax`, `operations`, `primitives`, `runtime` and `heap` each state their own limits.

    values         61-bit integers, floats, #t, #f, strings, symbols, pairs, (), vectors, errors
    definitions    define, at top level and at the start of a body; set! on global variables
    control        if cond when unless and or not begin let let*, named let, proper tail calls
    numbers        + - * / < > = <= >= quotient remainder modulo abs min max zero? even? odd?
    tests          eq? eqv? number? integer? string? symbol?
    output         display newline
    exceptions     raise guard error error-object? error-object-message
    lists          cons car cdr set-car! set-cdr! list null? pair?, quoted lists
    vectors        make-vector vector-ref vector-set! vector-length

It has two forms of its own:

    (unwind-protect body clean-up ...)    runs the clean-up, a funclet, on a return or a raise
    (unroll count body ...)               compiles the body up to 100,000 times, to make much code
"""
