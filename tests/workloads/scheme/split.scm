;;; Spends 70 and 30 ms a round in two recursions. Prints what each took.

(define (seventy n)
  (if (< n 2) n (+ (seventy (- n 1)) (seventy (- n 2)))))

(define (thirty n)
  (if (< n 2) n (+ (thirty (- n 1)) (thirty (- n 2)))))

(define (now)
  (/ (get-internal-run-time) 1.0 internal-time-units-per-second))

(define (spin procedure seconds)
  (let ((start (now)))
    (while (< (- (now) start) seconds)
      (procedure 20))
    (- (now) start)))

(let loop ((round 0) (first 0) (second 0))
  (if (< round 15)
      (let ((first (+ first (spin seventy 0.07))))
        (loop (+ round 1) first (+ second (spin thirty 0.03))))
      (simple-format #t "{\"seventy\": ~a, \"thirty\": ~a, \"total\": ~a}\n" first second (now))))
