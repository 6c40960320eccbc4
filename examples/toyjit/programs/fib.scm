; Recursion: every branch of `fib` ends in an epilog of its own.
(define (fib n)
  (cond ((= n 0) 0)
        ((= n 1) 1)
        (else (+ (fib (- n 1)) (fib (- n 2))))))

(display (fib 10))
(newline)
