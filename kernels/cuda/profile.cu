// Keeps the GPU busy while the host queues a kernel and the events that time it.
extern "C" __global__ void __launch_bounds__(32) delay(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {
    }
}
