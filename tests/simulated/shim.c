// Stands between cudnn-frontend and the real cuDNN and CUDA runtime, and replaces only what needs a GPU.
// It links to both, so the frontend finds every other function in them.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_OPERANDS = 1024, PACK_UIDS = 1000, PACK_POINTERS = 1001, PACK_WORKSPACE = 1003, EXECUTION_FAILED = 5000 };

// Python sets these.
int (*execute_plan)(void* stream, int64_t count, int64_t* uids, void** pointers, void* workspace);
int (*write_workspace)(void* target, size_t size, void* stream);

// A handle is only the place where its stream is kept.
int cudnnCreate(void*** handle) { return !(*handle = calloc(1, sizeof(void*))); }
int cudnnDestroy(void** handle) { free(handle); return 0; }
int cudnnSetStream(void** handle, void* stream) { *handle = stream; return 0; }
int cudnnGetStream(void** handle, void** stream) { *stream = *handle; return 0; }

// What the frontend last put into a variant pack. cuDNN offers no way to read that back.
static __thread int64_t operand_count, uids[MOST_OPERANDS];
static __thread void *pointers[MOST_OPERANDS], *workspace;

int cudnnBackendSetAttribute(void* descriptor, int name, int type, int64_t count, void* values) {
  static int (*real)(void*, int, int, int64_t, void*);
  if (!real) real = dlsym(dlopen("libcudnn.so.9", RTLD_NOW), "cudnnBackendSetAttribute");
  if ((name == PACK_UIDS || name == PACK_POINTERS) && count > MOST_OPERANDS) abort();
  if (name == PACK_UIDS) memcpy(uids, values, sizeof *uids * (operand_count = count));
  if (name == PACK_POINTERS) memcpy(pointers, values, sizeof *pointers * count);
  if (name == PACK_WORKSPACE) memcpy(&workspace, values, sizeof workspace);
  return real(descriptor, name, type, count, values);
}

int cudnnBackendExecute(void** handle, void* plan, void* pack) {
  return execute_plan(*handle, operand_count, uids, pointers, workspace) ? EXECUTION_FAILED : 0;
}

// The frontend prepares parts of its workspace itself.
int cudaMemsetAsync(void* target, int byte, size_t size, void* stream) { return write_workspace(target, size, stream); }
int cudaMemcpyAsync(void* target, void* source, size_t size, int kind, void* stream) {
  return write_workspace(target, size, stream);
}

// The frontend never learns of a capture, so graphjson alone must keep a captured plan alive.
int cudaStreamGetCaptureInfo(void* stream, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v2(void* stream, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v3(void* stream, int* status) { return *status = 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaSetDevice(int device) { return 0; }
