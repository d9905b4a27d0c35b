// NVRTC or cuBLAS of another MAJOR version. It is linked to the emulator's, which has all the other functions.
extern "C" {

int nvrtcVersion(int* major, int* minor) {
    *major = MAJOR;
    *minor = 4;
    return 0;
}

int cublasGetProperty(int property, int* value) {
    *value = property == 0 ? MAJOR : 4;
    return 0;
}

} // extern "C"
