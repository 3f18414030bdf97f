package app;

import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.Locale;
import java.util.TreeMap;

/** Spends 60, 30 and 10 ms a round in three methods. Prints what each took. */
public final class Split {
    private static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();
    private static long sink;

    private Split() {}

    private static int fib(int n) {
        return n < 2 ? n : fib(n - 1) + fib(n - 2);
    }

    private static void sixty() {
        sink += fib(22);
    }

    private static void thirty() {
        var map = new TreeMap<String, Integer>();
        for (int i = 0; i < 1000; i++) {
            map.merge(Integer.toString(i * 31 % 97), i, Integer::sum);
        }
        sink += map.size();
    }

    private static void ten() {
        for (int i = 0; i < 1000; i++) {
            sink += new int[100].clone().length + (System.nanoTime() & 1);
        }
    }

    private static double spin(Runnable work, long millis) {
        long start = THREADS.getCurrentThreadCpuTime();
        while (THREADS.getCurrentThreadCpuTime() - start < millis * 1_000_000) {
            work.run();
        }
        return (THREADS.getCurrentThreadCpuTime() - start) / 1e9;
    }

    public static void main(String[] arguments) {
        double[] times = new double[3];
        for (int round = 0; round < Integer.parseInt(arguments[0]); round++) {
            times[0] += spin(Split::sixty, 60);
            times[1] += spin(Split::thirty, 30);
            times[2] += spin(Split::ten, 10);
        }
        String json = "{\"sixty\": %f, \"thirty\": %f, \"ten\": %f}%n";
        System.out.printf(Locale.ROOT, json, times[0], times[1], times[2]);
    }
}
