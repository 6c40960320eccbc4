; `huge` compiles to over 1 MiB, which is more than one unwind block can cover. It raises from
; behind the cut, where the only prolog is a phantom.
(define (fail value) (raise value))

(define (huge n slowly)
  (let ((x (* n 0.5)))
    (guard (e ((= e 1) (+ x e)))
      (when slowly
        (unroll 4200 (* x x x x x x x x x x x x x x x x x)))
      (fail n))))

(define (main)
  (let ((kept 7) (also-kept 0.25))
    (display (huge 1 #f))
    (newline)
    (display (guard (e (else (+ e kept also-kept))) (huge 2 #f)))
    (newline)))

(main)
