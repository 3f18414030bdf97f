// Stops itself. Then calls down a chain, on goroutines, making garbage and asking the time.
package main

import (
	"os"
	"sync"
	"syscall"
	"time"
)

var sink []byte

//go:noinline
func cold() {
	for usage := (syscall.Rusage{}); usage.Utime.Nano() < 1.5e9; syscall.Getrusage(syscall.RUSAGE_SELF, &usage) {
		for end := time.Now().Add(10 * time.Millisecond); time.Now().Before(end); {
			sink = make([]byte, 200)
		}
	}
}

//go:noinline
func descend(depth int) {
	if depth == 1 {
		cold()
		return
	}
	descend(depth - 1)
}

func main() {
	syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	var group sync.WaitGroup
	group.Go(func() { descend(50) })
	descend(50)
	group.Wait()
}
