; Guards, clean-ups, and raises from inside both.
(define (say what) (display what) (newline))

(define (dive depth)
  (unwind-protect
    (if (= depth 0) (raise 42) (dive (- depth 1)))
    (say depth)))

(define (only-symbols)
  (guard (e ((symbol? e) 'never))
    (dive 2)))

(say (guard (e ((number? e) (+ e 1)))
       (only-symbols)))

(say (guard (outer (else outer))
       (guard (inner (else (raise (* inner 2))))
         (unwind-protect (raise 1) (raise 50)))))

(say (guard (e ((error-object? e) (error-object-message e)))
       (+ 1 #t)))
