package app;

import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;

/** Makes tiny calls of each kind for some seconds of CPU time, so that samples fall between frames. */
public final class Calls {
    private static final RuntimeException THROWN = new RuntimeException();
    private static long sink;

    private Calls() {}

    private static long withLocals(long x) {
        long a = x;
        long b = a;
        return b;
    }

    private static synchronized void locked() {}

    private static int callsNative(Object object) {
        return System.identityHashCode(object);
    }

    private static double callsIntrinsic(double x) {
        return Math.sqrt(x);
    }

    private static void throwing() {
        throw THROWN;
    }

    private static void catching() {
        try {
            throwing();
        } catch (RuntimeException expected) {
            sink++;
        }
    }

    private static void caller() {
        for (int i = 0; i < 50; i++) {
            sink += withLocals(i) + callsNative(THROWN) + (long) callsIntrinsic(i);
            locked();
        }
    }

    public static void main(String[] arguments) {
        ThreadMXBean threads = ManagementFactory.getThreadMXBean();
        long end = threads.getCurrentThreadCpuTime() + (long) (Double.parseDouble(arguments[0]) * 1e9);
        while (threads.getCurrentThreadCpuTime() < end) {
            for (int i = 0; i < 100; i++) {
                caller();
                catching();
            }
        }
    }
}
