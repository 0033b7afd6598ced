// The little of CUDA's driver and runtime that autograd asks for: one device, with no context.
int cudaGetDeviceCount(int* count) { *count = 1; return 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaSetDevice(int device) { return 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { *least = 0; *most = -1; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) { *active = 0; return 0; }
