(define (fib n)
  (if (< n 2) n (+ (fib (- n 1)) (fib (- n 2)))))

(define (main)
  (exit (= (fib 20) 6765)))

(main)
