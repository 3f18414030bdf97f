// Calls down a chain, on goroutines, making garbage and asking the time.
package main

import (
	"sync"
	"time"
)

var sink []byte

//go:noinline
func cold() {
	for end := time.Now().Add(time.Second); time.Now().Before(end); {
		sink = make([]byte, 200)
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
	var group sync.WaitGroup
	group.Go(func() { descend(50) })
	descend(50)
	group.Wait()
}
