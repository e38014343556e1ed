/* As much of the CUDA driver as Triton's launcher calls, from Triton 3.6 to 3.9. driver.py sets the variables. */
#include <stdint.h>
#include <stdlib.h>

enum { SUCCESS = 0 };
enum { WARP_SIZE = 10, MULTIPROCESSORS = 16, SHARED_A_MULTIPROCESSOR = 81, SHARED_A_BLOCK = 97 };

int mock_multiprocessors, mock_shared_bytes;
int mock_load_error; /* what loading a kernel returns */
int (*mock_on_launch)(const void *config, void *function, void **parameters);

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  return mock_on_launch ? mock_on_launch(config, function, parameters) : SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute == WARP_SIZE)
    *value = 32;
  else if (attribute == MULTIPROCESSORS)
    *value = mock_multiprocessors;
  else if (attribute == SHARED_A_BLOCK || attribute == SHARED_A_MULTIPROCESSOR)
    *value = mock_shared_bytes;
  else
    *value = 65536; /* registers and clock rates, which nothing here depends on */
  return SUCCESS;
}

/* A module and its one function share a handle, which only has to be distinct. */
int cuModuleLoadData(void **module, const void *image) {
  *module = malloc(1);
  return mock_load_error;
}

#define GIVES(name, type, result, ...) \
  int name(type *given, ##__VA_ARGS__) { *given = (result); return SUCCESS; }
GIVES(cuModuleGetFunction, void *, module, void *module)
GIVES(cuFuncGetAttribute, int, attribute == 0 ? 1024 : 0, int attribute) /* 0 is the most threads of a block */
GIVES(cuPointerGetAttribute, uint64_t, address, int attribute, uint64_t address)
GIVES(cuCtxGetCurrent, void *, (void *)1)
GIVES(cuDevicePrimaryCtxRetain, void *, (void *)1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, ordinal, int ordinal)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDriverGetVersion, int, 13000)

int cuGetErrorString(int error, const char **text) {
  *text = "the mock driver was told to fail";
  return SUCCESS;
}

int cuStreamIsCapturing(void *stream, int *status) {
  *status = 0;
  return SUCCESS;
}

#define SUCCEEDS(name) \
  int name() { return SUCCESS; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
