; Pairs move when they are collected, so every frame must say where it keeps them.
(define (range from to)
  (if (= from to) '() (cons from (range (+ from 1) to))))

(define (merge a b)
  (cond ((null? a) b)
        ((null? b) a)
        ((< (car a) (car b)) (cons (car a) (merge (cdr a) b)))
        (else (cons (car b) (merge a (cdr b))))))

(define (say what) (display what) (newline))

(define halves '(0.5 1.5))
(say (merge (range 0 3) halves))

; A vector is on the stack, but what it holds is not.
(define (in-a-vector)
  (let ((v (make-vector 2 (list 'shared))))
    (set-cdr! (vector-ref v 0) (range 1 3))
    (say v)))
(in-a-vector)

; The raised list moves while the clean-up allocates, and so does `kept`.
(define (fail kept)
  (unwind-protect
    (raise (cons 'raised kept))
    (say (cons 'cleaning kept))))

(let ((kept (cons 1 2.5)))
  (say (guard (e ((pair? e) (list e (eq? (cdr e) kept))))
         (fail kept))))
