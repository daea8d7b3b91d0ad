/* Stands in for the CUDA driver, so that Triton's real launcher can be timed with no GPU.
   It describes an H100, counts launches and runs nothing. */

enum { WARP_SIZE = 10, PROCESSORS = 16, SHARED_PER_PROCESSOR = 81, SHARED_PER_PROGRAM = 97 };
enum { MAX_THREADS = 0 };

long num_launches;

int cuLaunchKernelEx(void) { return num_launches++, 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case WARP_SIZE: *value = 32; break;
    case PROCESSORS: *value = 132; break;
    case SHARED_PER_PROCESSOR: *value = 228 << 10; break;
    case SHARED_PER_PROGRAM: *value = 227 << 10; break;
    default: *value = 1 << 16;
    }
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
    return *value = attribute == MAX_THREADS ? 1024 : 0, 0;
}

/* Every address passes for a device's. */
int cuPointerGetAttribute(void **value, int attribute, void *address) { return *value = address, 0; }

int cuDeviceGet(int *device) { return *device = 0, 0; }

#define GIVES_HANDLE(name) int name(void **handle) { return *handle = &num_launches, 0; }
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuModuleGetFunction)
GIVES_HANDLE(cuModuleLoadData)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
