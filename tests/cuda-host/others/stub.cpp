// The toolkit's libcuda.so, which is only for linking: its calls give CUDA_ERROR_STUB_LIBRARY.
extern "C" {

int cuInit(unsigned) { return 34; }
int cuDriverGetVersion(int*) { return 34; }

} // extern "C"
