; Tail calls between functions with different numbers of parameters.
(define (ping n total)
  (if (= n 0)
      total
      (pong n total 1 2 3 4 5 6 7 8 9)))

(define (pong n total a b c d e f g h i)
  (ping (- n 1) (+ total a b c d e f g h i)))

(display (ping 10 0))
(newline)

(display (let loop ((n 15) (product 1))
           (if (< n 2) product (loop (- n 1) (* product n)))))
(newline)
