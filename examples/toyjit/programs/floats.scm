; Floats stay in d8-d15 across calls, and a raise must bring them back.
(define (clobber x)
  (let ((a (* x 1.0)) (b (* x 2.0)) (c (* x 3.0)) (d (* x 4.0))
        (e (* x 5.0)) (f (* x 6.0)) (g (* x 7.0)) (h (* x 8.0)) (i (* x 9.0)))
    (if (> x 1) (raise i))
    (+ a b c d e f g h i)))

(define (keep x)
  (let ((half (* x 0.5)) (quarter (* x 0.25)))
    (display (+ half (clobber 1) quarter))
    (newline)
    (display (guard (e (#t (+ e half quarter))) (clobber 2)))
    (newline)))

(keep 10)
