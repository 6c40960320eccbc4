"""The toy JIT. Expected outputs follow from R7RS or from Python, never from the compiler."""

import math
from dataclasses import replace

import pytest
from unicorn import UC_HOOK_CODE, Uc

import jitunwind as ju
from examples.toyjit import cli
from examples.toyjit.checker import Checker, CheckError
from examples.toyjit.heap import Heap
from examples.toyjit.machine import CODE, Machine
from examples.toyjit.runtime import Runtime
from tests.support import toyjit
from tests.support.effort import THOROUGH
from tests.support.toyjit import SAMPLES, STRESS, sample

run = toyjit.run


def compiled(source, max_fragment=None):
    return cli.compile_program(source, "p.scm", max_fragment)


def verdict(source, max_fragment=None):
    image, _ = compiled(source, max_fragment)
    return ju.verify(image.code, image.blocks).verdict


@pytest.mark.parametrize("options", [[], STRESS], ids=["whole", "split and moving"])
@pytest.mark.parametrize("name", SAMPLES if THOROUGH else sorted(set(SAMPLES) - {"huge"}))
def test_a_sample_unwinds_at_every_instruction(run, name, options):
    assert run(sample(name), "--check", *options) == (0, sample(name, ".out"), "")


@pytest.mark.parametrize("name", sorted(set(SAMPLES) - {"huge"}))
def test_a_sample_is_proved(name):
    assert verdict(sample(name)) == verdict(sample(name), 48) == "proved"


def test_check_needs_nothing_private_of_unicorn(run, monkeypatch):
    monkeypatch.setattr(Uc, "_do_reg_read_batch", None, raising=False)
    assert run("(define (f n) (+ n 1)) (display (f 2))", "--check") == (0, "3", "")


def test_the_huge_sample_throws_across_the_cut():
    image, _ = compiled(sample("huge"))
    hot, cold = (part for part in image.parts if part.owner.name == "huge")
    first, second = hot.blocks
    assert second.end > 1 << 20
    assert second.decode().phantom

    def calls(block):
        top_bytes = image.code[hot.start + block.start + 3 : hot.start + block.end : 4]
        return sum(byte >> 2 == 0b100101 for byte in top_bytes)

    assert (calls(first), calls(second)) == (0, 1)
    assert all(block.decode().handler for block in hot.blocks + cold.blocks)
    assert ju.verify(image.code, image.blocks).verdict == "proved"


@pytest.mark.parametrize(
    ("name", "routine", "kind", "complaint"),
    [
        ("fib", "fib", "save_reg_x", "sp of frame 1"),
        ("fib", "fib", "save_regp", "x19 of frame 1"),
        ("floats", "keep", "save_fregp", "d8 of frame 1"),
        ("vectors", "sum-of-squares", "save_fplr_x", "sp of frame 1"),
    ],
)
def test_check_fails_when_one_code_is_corrupted(run, monkeypatch, name, routine, kind, complaint):
    image, objects = compiled(sample(name))
    blocks = next(part.blocks for part in image.parts if part.owner.name == routine)
    raw = next(code.raw for code in blocks[0].decode().prolog if code.name == kind)
    wrong = raw[:-1] + bytes([raw[-1] + 2])  # 16 bytes further
    blocks[0] = replace(blocks[0], xdata=blocks[0].xdata.replace(raw, wrong, 1))
    monkeypatch.setattr(cli, "compile_program", lambda *_: (image, objects))

    status, _, error = run(sample(name), "--check")
    assert status == 1
    assert f"in {routine}: {complaint} is really" in error
    assert ju.verify(image.code, image.blocks).verdict == "wrong"


def test_check_sees_an_outer_frame_change_between_two_calls():
    source = "(define (f n) (if (= n 0) 0 (+ 1 (f (- n 1))))) (f 3)"
    image, objects = compiled(source)
    machine = Machine(image, objects)
    heap = Heap(machine)
    damaged = []

    def damage(_cpu, pc, *_):
        frames = list(machine.walk(machine.registers()))
        if len(frames) == 5 and frames[0].part == "body" and not damaged:
            machine.store(frames[3].saved_at["x19"], 0xBAD)
            damaged.append(pc - CODE)

    machine.cpu.hook_add(UC_HOOK_CODE, damage)
    Checker(machine, heap)
    with pytest.raises(CheckError, match=r"x19 of frame 3 .* unwinds to 0xbad") as caught:
        Runtime(machine, heap).run()
    assert f"failed at {damaged[0]:#x}," in str(caught.value)


def test_only_vectors_and_funclets_need_a_frame_pointer():
    def with_frame_pointer(name):
        image, _ = compiled(sample(name))
        prologs = [(part.owner.name, part.blocks[0].decode().prolog) for part in image.parts]
        return {name for name, codes in prologs if any(code.name == "set_fp" for code in codes)}

    assert with_frame_pointer("floats") == set()
    assert with_frame_pointer("vectors") == {"sum-of-squares"}
    assert with_frame_pointer("exceptions") == {"dive", "top level"}


def test_branches_shrink_between_reserve_and_allocate(monkeypatch):
    ends = []

    def watch(method):
        def watched(info):
            ends.append(info.fragments[-1].end)
            return method(info)

        return watched

    monkeypatch.setattr(ju.UnwindInfo, "reserve", watch(ju.UnwindInfo.reserve))
    image, _ = compiled(sample("fib"))
    assert sum(ends) > sum(part.blocks[-1].end for part in image.parts)
    assert image.reserved == sum(len(block.xdata or b"") for block in image.blocks)


VALUES = {
    "(+)": "0",
    "(- 5)": "-5",
    "(- 0.0)": "-0.0",
    "(- 10 1 2 -3)": "10",
    "(* 2 3 -4)": "-24",
    "(+ 1 1.5)": "2.5",
    "(* (id 1.5) (id 2))": "3.0",
    "(- (id -7) .5)": "-7.5",
    "(* 1e21 10)": "1e22",
    "(/ 6 3)": "2",
    "(/ -1 0.0)": "-inf.0",
    "(+ (* 100 (quotient 17 5)) (* 10 (remainder 17 5)) (modulo 9 4))": "321",
    "(zero? 0.0)": "#t",
    "(list (even? -2) (even? 3.0) (odd? -3) (odd? 0))": "(#t #f #t #f)",
    "(list (max 3 4) (max 3.9 4) (min 2 -1 5) (min 7))": "(4 4.0 -1 7)",
    "(modulo 7 -2)": "-1",
    "(quotient -7 2)": "-3",
    "(remainder -7 2)": "-1",
    "(modulo -7 2)": "1",
    "(* 1073741824 -1073741824)": str(-(2**60)),
    "(< 1 2 3)": "#t",
    "(< 1 3 2)": "#f",
    "(>= 2 2.0 -1)": "#t",
    "(<= 1.0 +nan.0)": "#f",
    "(= 9007199254740993 9007199254740992.0)": "#f",
    "(if 0 'yes 'no)": "yes",
    "(if (not 0.0) 1 2.5)": "2.5",
    "(cond (#f 1) (7) (else 3))": "7",
    "(or #f (and 1 2) (raise 0))": "2",
    "(eq? 'a 'a)": "#t",
    "(eqv? 1 1.0)": "#f",
    '"a;\\"(b"': 'a;"(b',
    "(let ((x 1)) (let ((x 2) (y x)) (+ x y)))": "3",
    "(let* ((x 1) (x (+ x 1))) x)": "2",
    "(let ((k 0.5)) (let up ((i 0)) (if (< i 3) (let again ((k 1)) (up (+ i k))) (* i k))))": "1.5",
    "(let ((x 1)) (define y (+ x 1)) (define (f) (* x y 1.5)) (define z (f)) (list y z))": (
        "(2 3.0)"
    ),
    "(let ((x 5)) (define (f) x) (let ((x 6)) (define counter (f)) (list x counter)))": "(6 5)",
    "(guard (e (else e)) (define f (lambda (x) (define y (list x)) (raise y))) (f 1))": "(1)",
    "(begin (set! counter (+ counter 1)) counter)": "11",
    "(guard (e ((= e 1) 'one) ((= e 2) 'two)) (raise 2))": "two",
    '(guard (e (#t (error-object-message e))) (error "bad" 1 2))': "bad",
    "(guard (e (else e)) (guard (e (#f 0)) (raise 2.5)))": "2.5",
    "(let ((x 1.5)) (unwind-protect (* x 2) (display (+ x (id 1)))))": "2.53.0",
    "(unwind-protect 1 (guard (e (#t (display e))) (unwind-protect (raise 2) (display 3))))": "321",
    "(let ((v (make-vector 2 1.5))) (vector-set! v 1 (make-vector 0)) v)": "#(1.5 #())",
    "'(1 (2.5 a) () #t . b)": "(1 (2.5 a) () #t . b)",
    "(cons (list) (cons 1.5 (cons (* 2 (id 1.25)) '())))": "(() 1.5 2.5)",
    "(list (null? '()) (null? #f) (pair? '()) (pair? '(1)) (pair? 1.5))": "(#t #f #f #t #f)",
    "(let ((p '(1))) (list (eq? p (id p)) (eq? p (list 1)) (eq? '() (cdr p))))": "(#t #f #t)",
    "(let ((p '(1 2))) (set-car! p 0.5) (set-cdr! (cdr p) (car '((3)))) p)": "(0.5 2 3)",
    "(let ((p '(1))) (set-cdr! p p) (cons 0 0) (eq? p (cdr (cdr p))))": "#t",
    "(begin (set! counter (list 1.5)) (cons 0 0) counter)": "(1.5)",
    "(let ((v (make-vector 1))) (vector-set! v 0 (cons v 0.5)) (list 0) (cdr (vector-ref v 0)))": (
        "0.5"
    ),
    "(guard (e (else e)) (guard (e ((null? (list e)) 0)) (raise (list 1.5))))": "(1.5)",
    "(unwind-protect (list 1) (unwind-protect (list 2) (display (list 3))))": "(3)(1)",
    "(let ((p '(1))) (guard (e (else (cons (list e) p))) (id (cons 0 0)) (raise p)))": "(((1)) 1)",
}


@pytest.mark.parametrize(("expression", "value"), VALUES.items())
def test_an_expression_has_its_scheme_value(run, expression, value):
    source = f"""
        (define id (lambda (x) (if #t x (id x))))  ; being recursive, it is not inlined
        (define counter 10)
        (display {expression})
    """
    assert run(source, "--check", *STRESS) == (0, value, "")
    assert verdict(source) == "proved"


def test_tail_calls_take_no_stack(run):
    source = """
        (define (a n) (cond ((= n 0) 'done) (else (let ((m (- n 1))) (b m 1 2 3 4 5 6 7 8 9)))))
        (define (b n p q r s t u v w x) (begin 1 (and #t (or #f (when #t (c n))))))
        (define (c n) (make-vector 9 0) (a n))
        (define (count n total) (if (= n 0) total (count (- n 1) (+ total 0.5))))
        (display (a 100000))
        (display (count 1000000 0))
    """
    # A frame of `a`, `b` or `c` takes at least 96 bytes, so 100,000 would not fit on the stack.
    assert run(source) == (0, "done500000.0", "")


def test_local_functions_call_each_other_in_constant_space(run):
    source = """
        (define (parity n yes)
          (define no (list 'odd n))
          (define (even? k) (if (= k 0) yes (odd? (- k 1))))
          (define (odd? k) (if (= k 0) no (even? (- k 1))))
          (even? n))
        (display (list (parity 1000001 'even) (parity 4 'even) (even? 4)))
    """
    assert run(source) == (0, "((odd 1000001) even #t)", "")


def test_a_guard_clause_is_in_tail_position(run):
    source = """
        (define (retry n) (make-vector 100000 0) (guard (e ((> n 0) (retry (- n 1)))) (raise n)))
        (retry 20)
    """
    trace = "  in retry at p.scm:2\n  in top level at p.scm:3\n"
    assert run(source) == (1, "", f"p.scm:2: uncaught exception: 0\n{trace}")


def test_a_large_frame_survives_a_raise(run):
    count = 4200  # the last slots are beyond the reach of an immediate offset
    bindings = " ".join(f"(v{n} {n % 7})" for n in range(count))
    source = f"""
        (define (f) (let ({bindings}) (guard (e (else (+ e v1 v600 v4199))) (raise 100))))
        (display (f))
    """
    assert run(source, "--check") == (0, str(100 + 1 + 600 % 7 + 4199 % 7), "")
    assert verdict(source) == "proved"


def test_many_parameters_and_deep_recursion(run):
    names = [f"p{n}" for n in range(40)]
    source = f"""
        (define (weigh {" ".join(names)}) (+ {" ".join(f"(* {p} {p[1:]})" for p in names)}))
        (define (sum n) (if (= n 0) 0 (+ n (sum (- n 1)))))
        (define (factorial n) (if (= n 0) 1 (* n (factorial (- n 1)))))
        (display (+ (weigh {" ".join(map(str, range(40)))}) (sum 100000) (factorial 19)))
    """
    expected = sum(n * n for n in range(40)) + sum(range(100001)) + math.factorial(19)
    assert run(source) == (0, str(expected), "")


def test_a_backtrace_keeps_the_frames_below_a_guard_that_declines(run):
    source = """(define (inner n) (+ 1 (if (= n 0) (raise 'oops) (inner (- n 1)))))
        (define (middle) (guard (e ((number? e) e))
          (inner 2)))
        (define (outer) (unwind-protect
          (middle) (display "bye")))
        (outer)"""
    status, output, error = run(source, "--check")
    assert (status, output) == (1, "bye")
    assert error.splitlines() == [
        "p.scm:1: uncaught exception: oops",
        "  in inner at p.scm:1 (3 times)",
        "  in middle at p.scm:3",
        "  in outer at p.scm:5",
        "  in top level at p.scm:6",
    ]


def test_a_backtrace_shows_inlined_calls_and_clean_ups(run):
    source = """(define (first p) (car p))
        (define (second p)
          (first (cdr p)))
        (define (work p)
          (unwind-protect (second '(1 2))
            (guard (e (#f 0))
              (second p))))
        (work '(1))"""
    status, _, error = run(source, "--check", *STRESS)
    assert status == 1
    assert error.splitlines() == [
        "p.scm:1: car: expected a pair, got ()",
        "  in first at p.scm:1 (inlined)",
        "  in second at p.scm:3 (inlined)",
        "  in clean-up in work at p.scm:7",
        "  in work at p.scm:6",
        "  in top level at p.scm:8",
    ]


def test_an_inlined_call_evaluates_each_argument_once_and_in_order(run):
    source = """
        (define (twice a b) (list b a a))
        (define (noisy x) (display x) x)
        (display (twice (noisy 1) (twice (noisy 2.5) (noisy 3))))
    """
    assert run(source, *STRESS) == (0, "12.53((3 2.5 2.5) 1 1)", "")


MISTAKES = {
    "(display (+ 1 2)": "this `(` is never closed",
    "(newline))": "unexpected `)`",
    '(display "a)': "this string is never closed",
    "(display 1/2)": "the syntax '1/2' is not supported",
    "(display '(1 . 2 3))": "a dot must come before the last item of a list",
    "(define (f . rest) 1)": "a dot is supported only in a quoted list",
    "(cdr 5)": "cdr: expected a pair, got 5",
    "(set-car! '() 1)": "set-car!: expected a pair, got ()",
    "(let ((p '(1))) (set-cdr! p p) (display p))": "cannot show a circular list",
    "(let ((p '(1))) (set-car! p p) (raise p))": (
        "uncaught exception: cannot show a value that is circular or this deep"
    ),
    "(define (f) (list (make-vector 1))) (f)": "a vector cannot outlive the call that made it",
    "(define (f p) (set-cdr! p (make-vector 1))) (f '(1))": (
        "a vector cannot outlive the call that made it"
    ),
    "(display x)": "`x` is not defined",
    "(define (f x) x) (f 1 2)": "`f` takes 1 argument, but got 2",
    "(define (f) 1) (define (f) 2)": "`f` is defined twice",
    "(define (f x x) 1)": "`x` is bound twice",
    "(define (f g) (g 1))": "`g` is a variable, and cannot be called",
    "((lambda (x) x) 1)": "`lambda` is supported only as (define name (lambda ...))",
    "(let ((x 1)) (set! x 2))": "`set!` is supported only on globals; define `x` at top level",
    "(let ((y 1)) (define x y) (define y 2) x)": "`y` is used before its definition; move that up",
    "(let () (define (f) y) (define y 2) (f))": "`y` is used before its definition; move that up",
    "(let () (define x 1) (define (x) 2) x)": "`x` is bound twice",
    "(let () (define x 1 2) x)": "`x` takes one value",
    "(define (f) (define x 1))": "a body needs an expression after its definitions",
    "(define (f) (newline) (define x 1) x)": (
        "`define` is supported only at top level and at the start of a body; move it, or use `let`"
    ),
    "(guard (e (e => display)) 1)": "`=>` is not supported; bind the test's value with `let`",
    "(equal? 1 1)": "`equal?` is not supported",
    "(even? 1.5)": "even?: expected an integer, got 1.5",
    "(if)": "expected (if test then [otherwise])",
    "(let (x) x)": "expected (name value)",
    "(cond (else 1) (#t 2))": "`else` must start the last clause",
    "(unroll 1000 (unroll 1000 1))": "`unroll` makes from 1 to 100000 copies",
    "(- " * 9000 + "1" + ")" * 9000: "this form is nested too deeply",
    "(display y) (define y 1)": "`y` is used before its definition",
    "(+ 1 #f)": "+: expected a number, got #f",
    "(* 1.5 'a)": "*: expected a number, got a",
    "(quotient 1 0)": "quotient: division by zero",
    f"{2**60}": f"integer overflow: {2**60} does not fit in 61 bits",
    f"(+ {2**60 - 1} 1)": f"integer overflow: {2**60} does not fit in 61 bits",
    f"(- {-(2**60)})": f"integer overflow: {2**60} does not fit in 61 bits",
    f"(* {2**40} {2**40})": f"integer overflow: {2**80} does not fit in 61 bits",
    "(define (f) (make-vector 99 0) (+ 1 (f))) (f)": "stack overflow",
    f"(make-vector {2**60 - 1} 0)": "stack overflow",
    "(make-vector -1 0)": "make-vector: expected a length, got -1",
    "(vector-ref (make-vector 2 0) -1)": "vector-ref: the vector has no index -1",
    "(vector-ref 5 0)": "vector-ref: expected a vector, got 5",
    "(define (f) (make-vector 1 0)) (f)": "a vector cannot outlive the call that made it",
    "(define g 0) (define (f) (set! g (make-vector 1))) (f)": (
        "a vector cannot outlive the call that made it"
    ),
    "(define (f v) (vector-set! v 0 (make-vector 1))) (f (make-vector 1))": (
        "a vector cannot outlive the call that made it"
    ),
}


@pytest.mark.parametrize(("source", "cause"), MISTAKES.items(), ids=lambda text: text[:40])
def test_a_mistake_is_reported_with_its_line(run, source, cause):
    status, output, error = run(f"; a comment (\n\n{source}\n")
    assert (status, output, error.splitlines()[0]) == (1, "", f"p.scm:3: {cause}")


def test_files_as_windows_saves_them(run):
    source = sample("fib").replace("\n", "\r\n").replace("  ", "\t")
    assert run(source.encode("utf-8-sig")) == (0, "55\n", "")
    for encoding in ("utf-16-le", "utf-16-be"):
        assert run(f"\N{BOM}{source}".encode(encoding)) == (0, "55\n", "")
    assert run('(display "café")'.encode("cp1252")) == (
        2,
        "",
        "p.scm: this is not UTF-8 text; save it as UTF-8\n",
    )


def test_a_missing_file_is_a_usage_error(tmp_path, capsys):
    assert cli.main([str(tmp_path / "absent.scm")]) == 2
    assert "absent.scm: No such file" in capsys.readouterr().err


def test_dump_shows_codes_beside_instructions_and_runs_nothing(run):
    status, output, _ = run(sample("fib"), "--dump", "--max-fragment", "48")
    rows = [line.split() for line in output.splitlines()]
    assert status == 0
    assert ["55"] not in rows
    assert any(row[1:3] == ["str", "x30,"] and "save_reg_x" in row for row in rows)
    assert any(row[1:2] == ["bl"] for row in rows)
    assert "fib (cold)" in output
    assert "phantom prolog" in output
