; A vector lives on the stack, so the function that makes it needs a frame pointer.
(define (fill-squares v i)
  (when (< i (vector-length v))
    (vector-set! v i (* i i))
    (fill-squares v (+ i 1))))

(define (sum v i total)
  (if (= i (vector-length v))
      total
      (sum v (+ i 1) (+ total (vector-ref v i)))))

(define (sum-of-squares n)
  (let ((v (make-vector n 0)))
    (fill-squares v 0)
    (display v)
    (newline)
    (guard (e (else (display e) (newline)))
      (vector-ref v n))
    (sum v 0 0)))

(display (sum-of-squares 7))
(newline)
