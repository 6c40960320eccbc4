"""What to say about a name that Scheme has and the toy lacks, so that it does not seem a typo."""

_ADVICE = {
    "define": "is supported only at top level and at the start of a body; move it, or use `let`",
    "lambda": "is supported only as (define name (lambda ...))",
    "else": "must start the last clause",
    "=>": "is not supported; bind the test's value with `let`",
    "dynamic-wind": "is not supported; use (unwind-protect body clean-up ...)",
    "with-exception-handler": "is not supported; use `guard`",
    "vector": "is not supported; use `make-vector`",
    "case": "is not supported; use `cond`",
    "do": "is not supported; use a named `let`",
    **dict.fromkeys(("letrec", "letrec*"), "is not supported; use `define` at the start of a body"),
}

# The other standard names that a program is likely to use.
_STANDARD = """
    acos append apply asin assoc assq assv atan binary-port? boolean=? boolean? caar cadr
    call-with-current-continuation call-with-port call-with-values call/cc case-lambda cdar cddr
    caddr cdddr cadddr ceiling close-input-port close-output-port close-port complex? cond-expand
    cos current-error-port current-input-port current-output-port define-record-type define-syntax
    define-values delay delay-force denominator eof-object eof-object? equal? error-object-irritants
    eval exact exact->inexact exact-integer-sqrt exact-integer? exact? exit exp expt features
    file-error? finite? floor floor-quotient floor-remainder floor/ flush-output-port for-each force
    gcd import include inexact inexact->exact inexact? infinite? integer->char lcm length
    let*-values let-syntax let-values letrec-syntax list->string list->vector list-copy list-ref
    list-set! list-tail list? log make-bytevector make-list make-parameter make-promise make-string
    map member memq memv nan? negative? number->string numerator open-input-string
    open-output-string parameterize peek-char port? positive? procedure? promise? quasiquote
    raise-continuable rational? rationalize read read-char read-error? read-line read-string real?
    reverse round sin sqrt square substring symbol->string symbol=? syntax-rules tan truncate
    truncate-quotient truncate-remainder truncate/ values write write-char write-string
    bytevector bytevector-length bytevector-u8-ref bytevector-u8-set! bytevector?
    char->integer char<=? char<? char=? char>=? char>? char?
    string string->list string->number string->symbol string->vector string-append string-copy
    string-copy! string-fill! string-for-each string-length string-map string-ref string-set!
    string<=? string<? string=? string>=? string>?
    vector->list vector->string vector-append vector-copy vector-copy! vector-fill! vector-for-each
    vector-map vector?
"""


def complaint(name: str) -> str:
    """The message for a name that has no meaning."""
    plain = "is not supported" if name in _STANDARD.split() else "is not defined"
    return f"`{name}` {_ADVICE.get(name, plain)}"
