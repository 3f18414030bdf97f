;;; Each way in which Scheme code can run, for 0.3 seconds.

(define-module (shapes) #:declarative? #f #:use-module (ice-9 threads) #:use-module (system base compile))

(define (spin thunk)
  (let ((end (+ (get-internal-run-time) (* 3/10 internal-time-units-per-second))))
    (while (< (get-internal-run-time) end)
      (do ((round 0 (+ round 1))) ((= round 200))
        (thunk)))))

(define (a2 x) (eq? x 1))
(define (a1) (not (a2 2)))
(define (b2 x) (eq? x 3))
(define (b1) (not (b2 4)))
(define (alternate) (a1) (b1) (a1) (b1) #t)

(define large (expt 7 20000))
(define (square x)
  (even? (* x x)))
(define (multiply) (not (square large)))

(define (less? a b) (< a b))
(define numbers (reverse (iota 200)))
(define (order) (car (sort numbers less?)))

(define (count-up) (let loop ((i 0)) (if (< i 1000) (loop (+ i 1)) i)))
(define (größe) (not (count-up)))
(define (descend depth) (if (= depth 0) (begin (spin count-up) 0) (+ 1 (descend (- depth 1)))))
(define compiled (compile '(letrec ((in-memory (lambda () (not (count-up))))) in-memory) #:env (current-module) #:optimization-level 1))
(define evaluated (primitive-eval '(lambda () (let loop ((i 0)) (when (< i 100) (loop (+ i 1)))))))

(for-each spin (list alternate multiply order compiled evaluated))
(join-thread (call-with-new-thread (lambda () (spin größe))))
(descend 3000)
