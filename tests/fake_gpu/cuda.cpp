// libcuda.so.1. It is built against NVIDIA's header, so each function has its true name and prototype.
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "machine.h"

const bool IS_AMD = false;

// A primary context is its device's number, plus one.
static thread_local struct { CUcontext contexts[16]; int top; } stack;
int current_device() { return int(uintptr_t(stack.contexts[stack.top])) - 1; }

#define ANYWHERE(work) { Entered entered(false); return CUresult(entered.status ?: (work)); }
#define IN_CONTEXT(work) { Entered entered; return CUresult(entered.status ?: (work)); }
#define OF_DEVICE(work) ANYWHERE(model_of(device) ? (work) : INVALID_DEVICE)

static int attribute_of(int *value, CUdevice_attribute attribute, const Model &model) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return *value = MOST_THREADS, OK;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return *value = 64, OK;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return *value = 0x7fffffff, OK;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return *value = 65535, OK;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return *value = PLAIN_SHARED, OK;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = model.most_shared, OK;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = model.units, OK;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return *value = CACHE_BYTES, OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = model.machine / 10, OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = model.machine % 10, OK;
    default: return INVALID_VALUE;
    }
}

static int attribute_of(int *value, CUfunction_attribute attribute, const Function &function) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return *value = function.most_threads, OK;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return *value = function.static_shared, OK;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return *value = function.most_dynamic_shared, OK;
    default: return INVALID_VALUE;
    }
}

static int opt_in(Function &function, CUfunction_attribute attribute, int bytes) {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return INVALID_VALUE;
    if (bytes < 0 || bytes + function.static_shared > model_of(function.device)->most_shared) return INVALID_VALUE;
    return function.most_dynamic_shared = bytes, OK;
}

static int retain(CUcontext *context, CUdevice device) {
    const char *owner = getenv("FAKE_GPU_OWNER");
    if (owner && atoi(owner) != getpid()) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    return *context = CUcontext(device + 1L), OK;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t, CUdriverProcAddressQueryResult *) {
    int own;
    if (cuDriverGetVersion(&own), version > own) return *function = nullptr, CUDA_ERROR_INVALID_VALUE;
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char later[256];
    snprintf(later, sizeof later, "%s_v2", symbol);
    *function = dlsym(self, later) ?: dlsym(self, symbol);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { Entered entered(false); return CUresult(initialise()); }
CUresult cuDriverGetVersion(int *version) { return *version = atoi(getenv("FAKE_GPU_DRIVER") ?: "13000"), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult status, const char **name) { return *name = name_of(status), CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) ANYWHERE((*count = device_count(), OK))
CUresult cuDeviceGetName(char *name, int room, CUdevice device) OF_DEVICE((snprintf(name, room, "%s", model_of(device)->name), OK))
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) OF_DEVICE(uuid_of(uuid->bytes, device))
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) OF_DEVICE((*bytes = model_of(device)->memory, OK))
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) OF_DEVICE(attribute_of(value, which, *model_of(device)))
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) OF_DEVICE(retain(context, device))

CUresult cuCtxGetCurrent(CUcontext *context) ANYWHERE((*context = stack.contexts[stack.top], OK))
CUresult cuCtxSetCurrent(CUcontext context) ANYWHERE((stack.contexts[stack.top] = context, OK))
CUresult cuCtxGetDevice(CUdevice *device) ANYWHERE((*device = current_device()) < 0 ? INVALID_CONTEXT : OK)
CUresult cuCtxSynchronize() IN_CONTEXT(synchronise_device())

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address)
    ANYWHERE(which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && (*(int *)value = device_of(address, 1)) >= 0 ? OK : INVALID_VALUE)
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) IN_CONTEXT(allocate((uintptr_t *)address, bytes))
CUresult cuMemFree(CUdeviceptr address) IN_CONTEXT(release(address))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) IN_CONTEXT(upload(to, from, bytes, stream))
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) IN_CONTEXT(download(to, from, bytes, stream))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) IN_CONTEXT(copy(to, from, bytes, stream))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) IN_CONTEXT(fill(to, value, bytes, stream))

CUresult cuStreamCreate(CUstream *stream, unsigned flags) IN_CONTEXT(create_stream((void **)stream, flags))
CUresult cuStreamSynchronize(CUstream stream) IN_CONTEXT(synchronise_stream(stream))
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *state) IN_CONTEXT(is_capturing(stream, (int *)state))
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) ANYWHERE(exchange_capture_mode((int *)mode))
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) IN_CONTEXT(begin_capture(stream))
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) IN_CONTEXT(end_capture(stream, (Graph **)graph))
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) IN_CONTEXT(launch_graph((Graph *)graph, stream))

CUresult cuEventCreate(CUevent *event, unsigned) IN_CONTEXT(create_event((Event **)event))
CUresult cuEventDestroy(CUevent) IN_CONTEXT(OK)
CUresult cuEventRecord(CUevent event, CUstream stream) IN_CONTEXT(record((Event *)event, stream))
#undef cuEventElapsedTime  // The header makes it the second form. Every driver has the first.
extern "C" CUresult cuEventElapsedTime(float *time, CUevent start, CUevent end) IN_CONTEXT(elapsed(time, (Event *)start, (Event *)end))

CUresult cuModuleLoadData(CUmodule *module, const void *image) IN_CONTEXT(load_module((Module **)module, image))
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) IN_CONTEXT(function_of((Function **)function, (Module *)module, name))
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) IN_CONTEXT(global_of((uintptr_t *)address, bytes, (Module *)module, name))
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) IN_CONTEXT(attribute_of(value, which, *(Function *)function))
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) IN_CONTEXT(opt_in(*(Function *)function, which, value))

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **pointers, void **extra)
    IN_CONTEXT(launch((Function *)function, {gx, gy, gz}, {bx, by, bz}, shared, stream, pointers, extra))
